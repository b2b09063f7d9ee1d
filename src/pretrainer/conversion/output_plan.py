"""Which files a conversion writes, under which names. Nothing is written here."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pretrainer.conversion import hf_trainer, shard_index
from pretrainer.conversion.safetensors import file_bytes
from pretrainer.conversion.scan import Survey
from pretrainer.core.errors import UserError
from pretrainer.pickles.data import whole
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.tree import Tree
from pretrainer.pickles.values import Extent, Tensor

VERSION = 1
_WEIGHTS = re.compile(r"(^|/)pytorch_model(?=([-_]\d+-of-\d+)?(\.[\w.-]+)?\.(bin|safetensors))")
# `transformers` ties these to the embeddings by itself. Any other tie is kept as a second copy,
# since a missing weight would be drawn at random.
_TIED_BY_CONFIG = re.compile(
    r"(lm_head(\.decoder)?|cls\.predictions\.decoder|(model\.)?(en|de)coder\.embed_tokens)\.weight"
)
_TIE_UNASKED = ("albert", "bart", "bert", "bloom", "gpt2", "opt", "roberta", "t5", "xlm-roberta")
_EMBEDDINGS = re.compile(r"(.*\.)?(shared|wte|embed_tokens|word_embeddings)\.weight")


@dataclass(frozen=True)
class Output:
    source: str
    size: int
    content: Callable[[], Iterator[bytes]]
    tensors: dict[str, Tensor] | None = None  # if it is a safetensors file that we write


@dataclass
class Blueprint:
    survey: Survey
    outputs: dict[str, Output] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _folded: set[str] = field(default_factory=set)  # some file systems ignore case

    def is_free(self, *names: str) -> bool:
        return self._folded.isdisjoint(name.lower() for name in names)

    def add(self, name: str, output: Output) -> None:
        self.outputs[name] = output
        self._folded.update(x.lower() for x in (name, *_folders(name)))

    def add_json(self, name: str, source: str, content: dict[str, Any]) -> None:
        text = json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"
        self.add(name, Output(source, len(text), lambda: iter([text])))

    def add_tensors(self, name: str, source: str, tensors: dict[str, Tensor]) -> None:
        size = sum(tensor.size for tensor in tensors.values())
        self.add(name, Output(source, size, partial(file_bytes, tensors), tensors))

    def tree(self, name: str) -> Tree:
        pickled = self.survey.findings[name].pickled
        assert pickled and pickled.tree
        return pickled.tree

    def no_name(self, source: str) -> UserError:
        place = self.survey.origin.place(source)
        return UserError(f"{place}: other files have the names that it would get. Rename it.")

    def record(self, names: list[str], value: Any, **more: Any) -> dict[str, Any]:
        found = [x for name in names if (x := self.survey.findings[name].pickled)]
        return {
            "format": "pretrainer-pickle",
            "version": VERSION,
            "sources": [posixpath.basename(name) for name in names],
            "imports": sorted({name for pickled in found for name in pickled.imports}),
            "ties": {key: x for name in names for key, x in self.tree(name).ties.items()},
            **more,
            "value": value,
        }


def _folders(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _safe_name(name: str) -> str:
    if shard_index.INDEX.search(name):
        return shard_index.INDEX.sub(r".safetensors.index\2.json", name)
    return posixpath.splitext(name)[0] + ".safetensors"


def _is_flat(tree: Tree) -> bool:
    return isinstance(tree.value, dict) and not tree.tensors.keys().isdisjoint(tree.value)


def _weight_sets(blueprint: Blueprint) -> Iterator[tuple[str | None, list[str]]]:
    """Yield the pickled weights of each model: an index or None, and the files."""
    survey, listed = blueprint.survey, set()
    for name, index in survey.indexes.items():
        pickled = [x for x in index.shards if survey.findings[x].pickled]
        if pickled and (
            pickled != index.shards or not all(_is_flat(blueprint.tree(x)) for x in pickled)
        ):
            raise UserError(
                f"{survey.origin.place(name)}: its shards are not all pickled dictionaries of "
                "tensors. Leave it out with --exclude, to convert each shard by itself."
            )
        if pickled:
            listed.update(pickled)
            yield name, pickled
    for name, finding in survey.findings.items() if survey.origin.kind != "file" else ():
        named = _WEIGHTS.search(name) or posixpath.basename(name) == "model.safetensors"
        if finding.pickled and named and name not in listed:
            if _is_flat(blueprint.tree(name)):
                yield None, [name]
            else:
                blueprint.notes.append(
                    f"{name} is no dictionary of tensors, so transformers cannot load it."
                )


def _retied(blueprint: Blueprint, folder: str, ties: dict[str, str]) -> set[str]:
    finding = blueprint.survey.findings.get(posixpath.join(folder, "config.json"))
    try:
        config = shard_index.read_object(finding.source) if finding and finding.source else {}
    except Unreadable:
        config = {}
    if config.get("tie_word_embeddings", config.get("model_type") in _TIE_UNASKED) is not True:
        return set()
    return {x for x in ties if _TIED_BY_CONFIG.fullmatch(x) and _EMBEDDINGS.fullmatch(ties[x])}


def _add_weights(blueprint: Blueprint, index: str | None, names: list[str]) -> None:
    first, every = index or names[0], [*names, *filter(None, [index])]
    folder = posixpath.dirname(first)
    stem = shard_index.INDEX.sub(r"\2", index) if index else posixpath.splitext(first)[0]
    new = {name: _WEIGHTS.sub(r"\1model", _safe_name(name)) for name in every}
    # `transformers` takes a lone file before an index, so either would hide the other.
    lone = _WEIGHTS.sub(r"\1model", f"{stem}.safetensors")
    if not blueprint.is_free(*new.values(), lone, f"{lone}.index.json"):
        new = {name: _safe_name(name) for name in every}
        blueprint.notes.append(
            f"{first} has safetensors beside it already, and became {new[first]}."
        )
    if not blueprint.is_free(*new.values(), f"{stem}.json") or len(set(new.values())) < len(new):
        raise blueprint.no_name(first)
    value = {key: x for name in names for key, x in blueprint.tree(name).value.items()}
    record = blueprint.record(names, value)
    record["stored_once"] = sorted(once := _retied(blueprint, folder, record["ties"]))
    blueprint.add_json(f"{stem}.json", first, record)
    homes: dict[str, str] = {}
    for name in names:
        tensors = {key: x for key, x in blueprint.tree(name).tensors.items() if key not in once}
        # What hangs on a weight or lies deeper is no weight.
        if extra := {key: tensors.pop(key) for key in list(tensors) if key not in value}:
            if not blueprint.is_free(beside := f"{posixpath.splitext(name)[0]}.extra.safetensors"):
                raise blueprint.no_name(name)
            blueprint.add_tensors(beside, name, extra)
        blueprint.add_tensors(new[name], name, tensors)
        homes |= dict.fromkeys(tensors, posixpath.relpath(new[name], folder or "."))
    if index:
        total = sum(blueprint.outputs[new[name]].size for name in names)
        content = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
        blueprint.add_json(new[index], index, content)


def _add_pickle(blueprint: Blueprint, name: str, **more: Any) -> None:
    tree, lone = blueprint.tree(name), blueprint.survey.origin.kind == "file"
    for stem in (posixpath.splitext(name)[0], name):
        if blueprint.is_free(f"{stem}.safetensors", f"{stem}.json"):
            if tree.tensors or lone:
                blueprint.add_tensors(f"{stem}.safetensors", name, tree.tensors)
            blueprint.add_json(f"{stem}.json", name, blueprint.record([name], tree.value, **more))
            return
    raise blueprint.no_name(name)


def _slot_names(blueprint: Blueprint, sets: list[tuple[str | None, list[str]]]) -> dict[str, Any]:
    """Return the names for each Trainer checkpoint's optimizer, and note what its resume lacks."""
    findings, found = blueprint.survey.findings, {}
    for folder, file in map(posixpath.split, findings):
        if file != hf_trainer.STATE:
            continue
        optimizer = posixpath.join(folder, hf_trainer.OPTIMIZER)
        own = [names for _, names in sets if posixpath.dirname(names[0]) == folder]
        if len(own) == 1 and optimizer in findings and findings[optimizer].pickled:
            weights = hf_trainer.float_shapes(map(blueprint.tree, own[0]))
            found[optimizer] = hf_trainer.parameter_names(blueprint.tree(optimizer).value, weights)
        files = [file for home, file in map(posixpath.split, findings) if home == folder]
        lacks = "; ".join(hf_trainer.resume_lacks(files, bool(found.get(optimizer))))
        blueprint.notes.append(f"To be resumed, {folder or 'this checkpoint'} lacks: {lacks}.")
    return found


def draw_up(survey: Survey) -> Blueprint:
    blueprint = Blueprint(survey)
    sets = list(_weight_sets(blueprint))
    weights = {name for index, names in sets for name in (index, *names)}
    for name, finding in survey.findings.items():
        if finding.source and not finding.pickled and name not in weights:
            extent = Extent(name, finding.source, 0, finding.source.size)
            blueprint.add(name, Output(name, extent.size, partial(whole, extent)))
    for index, names in sets:
        _add_weights(blueprint, index, names)
    slots = _slot_names(blueprint, sets)
    for name, finding in survey.findings.items():
        if finding.pickled and name not in weights:
            _add_pickle(blueprint, name, **{"parameters": slots[name]} if slots.get(name) else {})
    return blueprint
