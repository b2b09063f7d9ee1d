"""Renaming weights through a family's table. A weight that the table leaves out is an error."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.model_io.weight_writer import LazyTensor
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import WeightReader
from pretrainer.models.build import build_on_meta
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.families.mapping import Storage
from pretrainer.nn.positions import sinusoids

OLD_NAMES = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}


@dataclass(frozen=True)
class Link:
    """One of their weights, and the weights of ours that it holds."""

    name: str
    parts: dict[str, Tensor]  # ours, on the meta device
    storage: Storage | None
    heads: int
    offset: int
    form: tuple[int, ...] | None = None

    def theirs(self, read: WeightReader) -> Tensor:
        parts = list(map(read, self.parts))
        if self.form is not None:
            return parts[0].reshape(self.form)
        if self.storage == "by_head":
            return torch.stack([x.unflatten(0, (self.heads, -1)) for x in parts], 1).flatten(0, 2)
        if self.storage == "offset":
            parts = [parts[0].new_zeros(self.offset, parts[0].shape[1]), *parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.storage == "transposed":
            return joined.T
        return joined[None] if self.storage == "row" else joined

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.theirs(self.parts.__getitem__).shape)

    def ours(self, tensor: Tensor) -> dict[str, Tensor]:
        if self.form is not None:
            return {name: tensor.reshape(like.shape) for name, like in self.parts.items()}
        if self.storage == "by_head":
            tensor = tensor.unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        elif self.storage == "transposed":
            tensor = tensor.T
        elif self.storage:
            tensor = tensor[0] if self.storage == "row" else tensor[self.offset :]
        return dict(zip(self.parts, tensor.split(list(map(len, self.parts.values()))), strict=True))


def weight_links(arch: Architecture, config: Mapping[str, Any]) -> Iterator[Link]:
    left, family = build_on_meta(arch).weights(), HF_FAMILIES[arch.family]
    tables = [family.modules, family.more_modules(arch)]
    tables += [family.heads[head].modules for head in arch.head.kinds]
    depth = max(2, arch.layers, arch.decoder_layers, arch.second.layers if arch.second else 0)
    for theirs, ours in (pair for table in tables for pair in table.items()):
        for layer in range(depth if "{}" in theirs else 1):
            for kind in (".weight", ".bias", ""):
                modules = [ours] if isinstance(ours, str) else ours
                names = [module.format(layer) + kind for module in modules]
                if names[0] in left:
                    name = theirs.format(layer) + kind
                    ways = (way for x, way in family.storage.items() if re.search(x, name))
                    parts = {own: left.pop(own) for own in names}
                    size = tuple(parts[names[0]].shape)
                    forms = (of(arch, size) for x, of in family.forms.items() if re.search(x, name))
                    how = (
                        next(ways, None),
                        arch.attention.num_heads,
                        family.offset(config),
                        next(forms, None),
                    )
                    yield Link(name, parts, *how)
    if left:
        raise PretrainerError(f"{arch.family} has no place for the weight {next(iter(left))}.")


def to_hf_weights(
    arch: Architecture, config: Mapping[str, Any], read: WeightReader, dtype: torch.dtype
) -> dict[str, LazyTensor]:
    weights = {
        x.name: LazyTensor(x.shape, dtype, partial(x.theirs, read))
        for x in weight_links(arch, config)
    }
    family = HF_FAMILIES[arch.family]
    for name, twin in family.twins.items():
        if name in weights and name.endswith("bias"):  # only a tied head finds one by the other
            weights[twin] = (
                weights.pop(name) if arch.head.tied and not family.keeps_twins else weights[name]
            )
    if family.sinusoid_tables:
        table = sinusoids(arch, torch.arange(arch.max_positions))
        promise = LazyTensor(tuple(table.shape), table.dtype, lambda: table)  # it stays exact
        weights |= dict.fromkeys(family.sinusoid_tables, promise)
    return weights


def todays_names(arch: Architecture, stored: Iterable[str]) -> dict[str, str]:
    """Map today's name of each stored weight to the name it is stored under."""
    family, keys = HF_FAMILIES[arch.family], list(stored)
    outside = tuple(x.partition(".")[0] for head in family.heads.values() for x in head.modules)
    bare = not any(key.startswith(family.base_prefix) for key in keys)
    names = {}
    for key in keys:
        name = family.base_prefix + key if bare and not key.startswith(outside) else key
        for old, new in OLD_NAMES.items():
            name = re.sub(old, new, name)
        names[name] = key
    return names


def _their_names(arch: Architecture, stored: Iterable[str], expected: set[str]) -> dict[str, str]:
    family, names = HF_FAMILIES[arch.family], todays_names(arch, stored)
    for name, twin in family.twins.items():
        if twin in names and name in expected:
            names.setdefault(name, names.pop(twin))
    return {x: key for x, key in names.items() if x in expected or not re.search(family.unused, x)}


def _tied_head(arch: Architecture, names: dict[str, str]) -> str | None:
    """Take out the copy of the embeddings that a checkpoint may hold under its head's name."""
    heads = HF_FAMILIES[arch.family].heads
    for head in ("lm", "mlm") if arch.head.tied else ():
        for theirs, ours in heads[head].modules.items() if head in heads else ():  # type: ignore[index]
            if ours in (f"heads.{head}", f"heads.{head}.weight"):
                return names.pop(theirs.removesuffix(".weight") + ".weight", None)
    return None


def from_hf_weights(
    arch: Architecture, stored: Mapping[str, Tensor], config: Mapping[str, Any], place: str
) -> WeightReader:
    """Check the names of `stored`, and return a reader that checks each shape as it goes."""
    links = list(weight_links(arch, config))
    names = _their_names(arch, stored, {link.name for link in links})
    head = _tied_head(arch, names)
    expected = {link.name for link in links if link.storage != "row" or link.name in names}
    missing, extra = expected - names.keys(), {names[name] for name in names.keys() - expected}
    if missing or extra:
        faults = [
            f"{what} {', '.join(sorted(found)[:3])}" + (" and more" if len(found) > 3 else "")
            for what, found in (("it lacks", missing), ("it has the unexpected", extra))
            if found
        ]
        raise UserError(
            f"{place} does not match its config.json: {'; '.join(faults)}. Use the config and the "
            "weights of one and the same model, with a head that Pretrainer has."
        )
    homes = {name: number for number, link in enumerate(links) for name in link.parts}

    @lru_cache(maxsize=1)
    def parts(number: int) -> dict[str, Tensor]:
        link = links[number]
        # Their class, too, takes a missing row for zeros.
        tensor = stored[names[link.name]] if link.name in names else torch.zeros(link.shape)
        if tensor.shape != link.shape or not tensor.is_floating_point():
            raise UserError(
                f"{place}: {link.name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but "
                f"config.json implies floats of shape {link.shape}. Use these weights' config."
            )
        return link.ours(tensor)

    def read(name: str) -> Tensor:
        return parts(homes[name])[name]

    table = f"{'target_' * bool(arch.embedding.speech)}embedding.tokens.weight"
    if head and not torch.equal(stored[head].float(), read(table).float()):
        raise UserError(
            f"{place}: config.json ties {head} to the embeddings, but they differ. "
            "Set tie_word_embeddings to false there."
        )
    return read
