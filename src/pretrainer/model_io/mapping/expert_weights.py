"""Converts a mixture's expert weights between the native form and the two of `transformers`."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from pretrainer.model_io.mapping.expert_names import ExpertNames, expert_names
from pretrainer.model_io.weight_writer import LazyTensor
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import WeightReader
from pretrainer.models.build import read_stacked
from pretrainer.parallel.shard_spec import Slices, slices

OpenTensor = Callable[[str, tuple[int, ...]], Tensor]  # takes an HF name and the shape it must have


def separate_experts(
    arch: Architecture, read: WeightReader, dtype: torch.dtype
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield a tensor for each expert's matrix, which is the form that every other tool reads."""
    read_cached = lru_cache(maxsize=3)(read)  # one layer's weights

    def matrix(names: ExpertNames, expert: int) -> Tensor:
        return read_cached(names.native).split(names.shape[0])[expert]

    for names in expert_names(arch):
        for expert, name in enumerate(names.separate):
            yield name, LazyTensor(names.shape, dtype, partial(matrix, names, expert))


def read_experts(
    names: ExpertNames, stored: Collection[str], open_tensor: OpenTensor, box: Slices | None
) -> Tensor:
    """Return a native expert weight or its part `box`, from only the experts that it overlaps."""

    def read_matrix(expert: int, part: Slices) -> Tensor:
        if names.fused in stored:
            matrix = open_tensor(names.fused, names.fused_shape)[expert, names.fused_rows]
        else:
            matrix = open_tensor(names.separate[expert], names.shape)
        return matrix[slices(part)]

    rows, columns = names.shape
    return read_stacked(
        read_matrix, rows, box or (range(len(names.separate) * rows), range(columns))
    )


def fuse_experts(parts: list[ExpertNames], read: Callable[[str], Tensor]) -> Tensor:
    """Build a fused tensor of the HF class from a file's separate matrices."""
    return torch.cat([torch.stack([read(name) for name in x.separate]) for x in parts], dim=1)
