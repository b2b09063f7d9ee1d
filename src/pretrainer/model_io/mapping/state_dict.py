"""Converts weights between native and HF names and forms. An unmapped weight is an error."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.model_io.mapping.expert_names import expert_names, name_in_file
from pretrainer.model_io.mapping.expert_weights import read_experts, separate_experts
from pretrainer.model_io.mapping.weight_names import (
    candidate_names,
    first_match,
    match_names,
    pop_tied_head,
    require_matching_names,
    untied_head_error,
)
from pretrainer.model_io.weight_writer import LazyTensor
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import SliceReader, WeightReader, select_box
from pretrainer.models.build import build_on_meta
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.families.mapping import Storage
from pretrainer.nn.positions import sinusoids
from pretrainer.parallel.shard_spec import Slices, slices, whole_box


@dataclass(frozen=True)
class Link:
    """One HF weight, the native weights that it holds, and the conversion between them."""

    name: str
    parts: dict[str, Tensor]  # the native weights, on the meta device
    storage: Storage | None
    num_heads: int
    offset: int
    reshape: tuple[int, ...] | None = None  # set if the HF weight is a reshape of the native one

    def to_hf(self, read: WeightReader) -> Tensor:
        """Assemble the HF weight from the native weights that `read` returns."""
        parts = list(map(read, self.parts))
        if self.reshape is not None:
            return parts[0].reshape(self.reshape)
        if self.storage == "by_head":
            return torch.stack(
                [part.unflatten(0, (self.num_heads, -1)) for part in parts], 1
            ).flatten(0, 2)
        if self.storage == "offset":
            parts = [parts[0].new_zeros(self.offset, parts[0].shape[1]), *parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.storage == "transposed":
            return joined.T
        return joined[None] if self.storage == "row" else joined

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.to_hf(self.parts.__getitem__).shape)

    def to_native(self, tensor: Tensor, name: str, box: Slices | None = None) -> Tensor:
        """Take the native weight `name`, or its part `box`, without touching the rest."""
        shape, index = self.parts[name].shape, list(self.parts).index(name)
        if self.reshape is not None:
            return select_box(tensor.reshape(shape), box)
        if self.storage == "by_head":
            rows, *columns = box or whole_box(shape)
            heads = tensor.unflatten(0, (self.num_heads, len(self.parts), -1))[:, index]
            first, skipped = divmod(rows.start, heads.shape[1])
            heads = heads[first : -(-rows.stop // heads.shape[1]), :, *slices(tuple(columns))]
            return heads.flatten(0, 1)[skipped : skipped + len(rows)]
        if self.storage == "transposed":
            tensor = tensor.T
        elif self.storage:
            tensor = tensor[0] if self.storage == "row" else tensor[self.offset :]
        return select_box(tensor.split(list(map(len, self.parts.values())))[index], box)


def weight_links(arch: Architecture, config: Mapping[str, Any]) -> Iterator[Link]:
    """Yield a `Link` for each HF weight but the experts, and raise if another is left over."""
    family = HF_FAMILIES[arch.family]
    unmapped = build_on_meta(arch).weights()
    for experts in expert_names(arch):
        del unmapped[experts.native]
    for hf_name, names in candidate_names(arch):
        if names[0] not in unmapped:
            continue
        parts = {name: unmapped.pop(name) for name in names}
        storage = first_match(family.storage, hf_name)
        reshape = first_match(family.reshapes, hf_name)
        shape = reshape(arch, tuple(parts[names[0]].shape)) if reshape else None
        yield Link(hf_name, parts, storage, arch.attention.num_heads, family.offset(config), shape)
    if unmapped:
        raise PretrainerError(f"{arch.family} has no place for the weight {next(iter(unmapped))}.")


def to_hf_weights(
    arch: Architecture, config: Mapping[str, Any], read: WeightReader, dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Return the HF state dict, whose tensors are converted as they are written."""
    weights = {
        link.name: LazyTensor(link.shape, dtype, partial(link.to_hf, read))
        for link in weight_links(arch, config)
    }
    family = HF_FAMILIES[arch.family]
    for name, alias in family.aliases.items():
        if name in weights and name.endswith("bias"):
            weights[alias] = weights[name]
            if arch.head.tied and not family.stores_aliases:  # only a tied head follows the alias
                del weights[name]
    if family.sinusoid_weights:
        positions = torch.arange(arch.max_positions)
        values = sinusoids(positions, arch.embedding_size, arch.positions.sinusoids)
        lazy = LazyTensor(tuple(values.shape), values.dtype, lambda: values)  # never rounded
        weights |= dict.fromkeys(family.sinusoid_weights, lazy)
    weights.update(separate_experts(arch, read, dtype))
    return {name_in_file(arch, name): weight for name, weight in weights.items()}


def from_hf_weights(
    arch: Architecture,
    stored: Mapping[str, Tensor],
    config: Mapping[str, Any],
    place: str,
    check_ties: bool = True,
) -> SliceReader:
    """Return a reader of native weights over the HF state dict `stored`.

    The names are checked now, and each shape when its weight is read. `check_ties` compares a
    tied head that is stored with the embeddings, which reads both of them whole.
    """
    links = list(weight_links(arch, config))
    names = match_names(arch, stored, {link.name for link in links})
    head = pop_tied_head(arch, names)
    expected = {link.name for link in links if link.storage != "row" or link.name in names}
    experts = {x.native: x for x in expert_names(arch)}
    expected |= {name for x in experts.values() for name in x.in_file(names)}
    missing = {name_in_file(arch, name) for name in expected - names.keys()}
    extra = {names[name] for name in names.keys() - expected}
    require_matching_names(missing, extra, place)
    link_of = {name: link for link in links for name in link.parts}

    @lru_cache(maxsize=1)
    def open_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        # The HF class also treats a missing "row" weight (BART's bias) as zeros.
        tensor = stored[names[name]] if name in names else torch.zeros(shape)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise UserError(
                f"{place}: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but "
                f"config.json implies floats of shape {shape}. Use these weights' config."
            )
        return tensor

    def read(name: str, box: Slices | None = None) -> Tensor:
        if name in experts:
            return read_experts(experts[name], names, open_tensor, box)
        link = link_of[name]
        return link.to_native(open_tensor(link.name, link.shape), name, box)

    tokens = f"{'target_embedding' if arch.embedding.speech else 'embedding'}.tokens.weight"
    if head and check_ties and not torch.equal(stored[head].float(), read(tokens).float()):
        raise untied_head_error(head, place)
    return read
