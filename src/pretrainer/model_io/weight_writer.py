"""Writing a model's weights as safetensors shards, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import require_finite
from pretrainer.conversion.safetensors import header_bytes
from pretrainer.core.files import write_json
from pretrainer.model_io.weight_reader import INDEX
from pretrainer.pickles.values import DTYPES

SHARD_BYTES = 5 * 10**9


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _write(weights: Mapping[str, LazyTensor], path: Path) -> None:
    order = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)
    codes = {
        x.dtype: DTYPES[str(x.dtype).removeprefix("torch.")].stored_as for x in weights.values()
    }
    with path.open("wb") as file:
        file.write(
            header_bytes({k: (codes[(x := weights[k]).dtype], x.shape, x.size) for k in order})
        )
        for name in order:
            tensor = weights[name].make().to("cpu", weights[name].dtype).contiguous()
            require_finite(name, tensor)
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)


def write_shards(weights: Mapping[str, LazyTensor], folder: Path, most: int | None = None) -> None:
    shards: list[dict[str, LazyTensor]] = []
    room = -1
    for name, weight in weights.items():
        if weight.size > room:
            shards.append({})
            room = most or SHARD_BYTES
        shards[-1][name], room = weight, room - weight.size
    if len(shards) == 1:
        _write(weights, folder / "model.safetensors")
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        _write(shard, folder / (file := f"model-{number:05}-of-{len(shards):05}.safetensors"))
        homes |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(x.size for x in weights.values())}, "weight_map": homes}
    write_json(folder / INDEX, index)
