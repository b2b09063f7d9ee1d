"""Planning which files a conversion writes, and under which names. Nothing is written here."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pretrainer.conversion import hf_trainer, shard_index
from pretrainer.conversion.safetensors import file_bytes
from pretrainer.conversion.scan import Scan
from pretrainer.core.errors import UserError
from pretrainer.pickles.data import read_extent
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.tree import Tree
from pretrainer.pickles.values import Extent, TensorView

VERSION = 1
_WEIGHTS = re.compile(r"(^|/)pytorch_model(?=([-_]\d+-of-\d+)?(\.[\w.-]+)?\.(bin|safetensors))")
# `transformers` ties these to the embeddings on loading. Any other tied weight is stored as a
# second copy, since a missing weight would be initialised at random.
_TIED_BY_CONFIG = re.compile(
    r"(lm_head(\.decoder)?|cls\.predictions\.decoder|(model\.)?(en|de)coder\.embed_tokens)\.weight"
)
# These model types tie their embeddings if config.json does not say.
_TIED_TYPES = ("albert", "bart", "bert", "bloom", "gpt2", "opt", "roberta", "t5", "xlm-roberta")
_EMBEDDINGS = re.compile(r"(.*\.)?(shared|wte|embed_tokens|word_embeddings)\.weight")


@dataclass(frozen=True)
class Output:
    """One file to write: the name of its source file, its size, and a function for its bytes."""

    source: str
    size: int
    content: Callable[[], Iterator[bytes]]
    tensors: dict[str, TensorView] | None = None  # set for a newly written safetensors file


@dataclass
class OutputPlan:
    """The files that a conversion writes, by name, and notes for the user."""

    scan: Scan
    outputs: dict[str, Output] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _lowercase_names: set[str] = field(default_factory=set)  # some file systems ignore case

    def is_free(self, *names: str) -> bool:
        return self._lowercase_names.isdisjoint(name.lower() for name in names)

    def add(self, name: str, output: Output) -> None:
        self.outputs[name] = output
        self._lowercase_names.update(x.lower() for x in (name, *_folders(name)))

    def add_json(self, name: str, source: str, content: dict[str, Any]) -> None:
        text = json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"
        self.add(name, Output(source, len(text), lambda: iter([text])))

    def add_tensors(self, name: str, source: str, tensors: dict[str, TensorView]) -> None:
        size = sum(tensor.size for tensor in tensors.values())
        self.add(name, Output(source, size, partial(file_bytes, tensors), tensors))

    def tree(self, name: str) -> Tree:
        pickled = self.scan.file_infos[name].pickled
        assert pickled and pickled.tree
        return pickled.tree

    def name_clash(self, source: str) -> UserError:
        place = self.scan.origin.display_path(source)
        return UserError(f"{place}: other files have the names that it would get. Rename it.")

    def describe(self, names: list[str], value: Any, **extra_fields: Any) -> dict[str, Any]:
        """Return the JSON document that accompanies the tensors of these pickled files."""
        pickles = filter(None, (self.scan.file_infos[name].pickled for name in names))
        return {
            "format": "pretrainer-pickle",
            "version": VERSION,
            "sources": [posixpath.basename(name) for name in names],
            "imports": sorted({name for pickled in pickles for name in pickled.imports}),
            "ties": {key: first for name in names for key, first in self.tree(name).ties.items()},
            **extra_fields,
            "value": value,
        }


def _folders(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _safetensors_name(name: str) -> str:
    if shard_index.INDEX.search(name):
        return shard_index.INDEX.sub(r".safetensors.index\2.json", name)
    return posixpath.splitext(name)[0] + ".safetensors"


def _is_state_dict(tree: Tree) -> bool:
    return isinstance(tree.value, dict) and not tree.tensors.keys().isdisjoint(tree.value)


def _weight_sets(plan: OutputPlan) -> Iterator[tuple[str | None, list[str]]]:
    """Yield each model's pickled weights, as the name of the index (or None) and the file names."""
    scan = plan.scan
    listed = set()
    for name, index in scan.indexes.items():
        pickled = [shard for shard in index.shards if scan.file_infos[shard].pickled]
        if not pickled:
            continue
        if pickled != index.shards or not all(map(_is_state_dict, map(plan.tree, pickled))):
            raise UserError(
                f"{scan.origin.display_path(name)}: its shards are not all pickled dictionaries of "
                "tensors. Leave it out with --exclude, to convert each shard by itself."
            )
        listed.update(pickled)
        yield name, pickled
    if scan.origin.kind == "file":
        return
    for name, info in scan.file_infos.items():
        has_weights_name = _WEIGHTS.search(name) or posixpath.basename(name) == "model.safetensors"
        if info.pickled and has_weights_name and name not in listed:
            if _is_state_dict(plan.tree(name)):
                yield None, [name]
            else:
                plan.notes.append(
                    f"{name} is no dictionary of tensors, so transformers cannot load it."
                )


def _tied_on_load(plan: OutputPlan, folder: str, ties: dict[str, str]) -> set[str]:
    """Return the tied weights that `transformers` ties again on loading, which need no copy."""
    info = plan.scan.file_infos.get(posixpath.join(folder, "config.json"))
    try:
        config = shard_index.read_json_object(info.source) if info and info.source else {}
    except Unreadable:
        config = {}
    if config.get("tie_word_embeddings", config.get("model_type") in _TIED_TYPES) is not True:
        return set()
    return {k for k in ties if _TIED_BY_CONFIG.fullmatch(k) and _EMBEDDINGS.fullmatch(ties[k])}


def _add_weights(plan: OutputPlan, index: str | None, names: list[str]) -> None:
    """Plan one model's weights as safetensors files with the names that `transformers` loads."""
    first = index or names[0]
    sources = [*names, index] if index else names
    folder = posixpath.dirname(first)
    stem = shard_index.INDEX.sub(r"\2", index) if index else posixpath.splitext(first)[0]
    new = {name: _WEIGHTS.sub(r"\1model", _safetensors_name(name)) for name in sources}
    # `transformers` prefers a single file to an index, so the two must not both exist.
    single = _WEIGHTS.sub(r"\1model", f"{stem}.safetensors")
    if not plan.is_free(*new.values(), single, f"{single}.index.json"):
        new = {name: _safetensors_name(name) for name in sources}
        plan.notes.append(f"{first} has safetensors beside it already, and became {new[first]}.")
    if not plan.is_free(*new.values(), f"{stem}.json") or len(set(new.values())) < len(new):
        raise plan.name_clash(first)
    value = {key: item for name in names for key, item in plan.tree(name).value.items()}
    metadata = plan.describe(names, value)
    stored_once = _tied_on_load(plan, folder, metadata["ties"])
    metadata["stored_once"] = sorted(stored_once)
    plan.add_json(f"{stem}.json", first, metadata)
    weight_map: dict[str, str] = {}
    for name in names:
        tensors = {k: v for k, v in plan.tree(name).tensors.items() if k not in stored_once}
        # Tensors that are nested, or are attributes of a weight, are not weights themselves.
        extra = {key: tensors.pop(key) for key in list(tensors) if key not in value}
        if extra:
            extra_name = f"{posixpath.splitext(name)[0]}.extra.safetensors"
            if not plan.is_free(extra_name):
                raise plan.name_clash(name)
            plan.add_tensors(extra_name, name, extra)
        plan.add_tensors(new[name], name, tensors)
        weight_map |= dict.fromkeys(tensors, posixpath.relpath(new[name], folder or "."))
    if index:
        total = sum(plan.outputs[new[name]].size for name in names)
        weight_map = dict(sorted(weight_map.items()))
        content = {"metadata": {"total_size": total}, "weight_map": weight_map}
        plan.add_json(new[index], index, content)


def _add_pickle(plan: OutputPlan, name: str, **extra_fields: Any) -> None:
    """Plan a pickle that is not a model's weights, as a JSON file and a file of its tensors."""
    tree = plan.tree(name)
    for stem in (posixpath.splitext(name)[0], name):
        if plan.is_free(f"{stem}.safetensors", f"{stem}.json"):
            if tree.tensors or plan.scan.origin.kind == "file":
                plan.add_tensors(f"{stem}.safetensors", name, tree.tensors)
            plan.add_json(f"{stem}.json", name, plan.describe([name], tree.value, **extra_fields))
            return
    raise plan.name_clash(name)


def _optimizer_parameter_names(
    plan: OutputPlan, sets: list[tuple[str | None, list[str]]]
) -> dict[str, Any]:
    """Name the parameters of each Trainer checkpoint's optimizer, and note what a resume lacks."""
    infos = plan.scan.file_infos
    parameters = {}
    for folder, file in map(posixpath.split, infos):
        if file != hf_trainer.STATE:
            continue
        optimizer = posixpath.join(folder, hf_trainer.OPTIMIZER)
        models = [names for _, names in sets if posixpath.dirname(names[0]) == folder]
        if len(models) == 1 and optimizer in infos and infos[optimizer].pickled:
            weights = hf_trainer.float_shapes(map(plan.tree, models[0]))
            parameters[optimizer] = hf_trainer.parameter_names(plan.tree(optimizer).value, weights)
        files = [file for parent, file in map(posixpath.split, infos) if parent == folder]
        missing = "; ".join(hf_trainer.missing_for_resume(files, bool(parameters.get(optimizer))))
        plan.notes.append(f"To be resumed, {folder or 'this checkpoint'} lacks: {missing}.")
    return parameters


def plan_outputs(scan: Scan) -> OutputPlan:
    """Plan a conversion. Copied files get their names first, then weights, then other pickles."""
    plan = OutputPlan(scan)
    sets = list(_weight_sets(plan))
    weights = {name for index, names in sets for name in (index, *names)}
    for name, info in scan.file_infos.items():
        if info.source and not info.pickled and name not in weights:
            extent = Extent(name, info.source, 0, info.source.size)
            plan.add(name, Output(name, extent.size, partial(read_extent, extent)))
    for index, names in sets:
        _add_weights(plan, index, names)
    parameters = _optimizer_parameter_names(plan, sets)
    for name, info in scan.file_infos.items():
        if info.pickled and name not in weights:
            fields = {"parameters": parameters[name]} if parameters.get(name) else {}
            _add_pickle(plan, name, **fields)
    return plan
