"""Writes a model's weights as safetensors shards, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import require_finite
from pretrainer.core.files import write_json
from pretrainer.core.safetensors_header import header_bytes
from pretrainer.model_io.weight_reader import INDEX
from pretrainer.pickles.values import DTYPES

SHARD_BYTES = 5 * 10**9


class LazyTensor(NamedTuple):
    """A tensor of known shape and dtype, whose values `make` computes when they are written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def size(self) -> int:
        """The size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def _write_file(weights: Mapping[str, LazyTensor], path: Path) -> None:
    # Wider dtypes come first, which keeps every tensor aligned.
    order = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)
    entries = {}
    for name in order:
        weight = weights[name]
        dtype_name = DTYPES[str(weight.dtype).removeprefix("torch.")].stored_as
        entries[name] = (dtype_name, weight.shape, weight.size)
    with path.open("wb") as file:
        file.write(header_bytes(entries))
        for name in order:
            tensor = weights[name].make().to("cpu", weights[name].dtype).contiguous()
            require_finite(name, tensor)
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)


def write_shards(
    weights: Mapping[str, LazyTensor], folder: Path, max_bytes: int | None = None
) -> None:
    """Write model.safetensors, or shards and their index if the weights exceed `max_bytes`."""
    shards: list[dict[str, LazyTensor]] = []
    room = -1
    for name, weight in weights.items():
        if weight.size > room:
            shards.append({})
            room = max_bytes or SHARD_BYTES
        shards[-1][name] = weight
        room -= weight.size
    if len(shards) == 1:
        _write_file(weights, folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    total_size = sum(weight.size for weight in weights.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
