"""Builds a model: on the meta device, with random weights, or from another model's weights."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from pretrainer.core.seeds import derive_seed
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, SliceReader, WeightReader
from pretrainer.models.model import NativeModel
from pretrainer.models.tiled_random import draw
from pretrainer.nn import lora
from pretrainer.parallel.shard_spec import Slices, slices, volume, whole_box

Device = torch.device | str


def build_on_meta(arch: Architecture) -> ModelBase:
    """Build a model whose parameters are on the meta device, and so take no memory.

    Buffers keep their initial values, so a native layer must create them with `device="cpu"`.
    """
    if arch.hf_model:
        from pretrainer.models.hf_wrapper.model import HFModel

        return HFModel(arch)
    with torch.device("meta"):
        return NativeModel(arch)


def build_with_weights(arch: Architecture, read: WeightReader, device: Device = "cpu") -> ModelBase:
    """Build a model on `device`, and copy each parameter from `read`."""
    model = build_on_meta(arch)
    model.materialize(device)
    for name, weight in model.weights().items():
        weight.copy_(read(name))
    return model


def _uniform(bound: float, values: Tensor, generator: torch.Generator) -> Tensor:
    return values.uniform_(-bound, bound, generator=generator)


def random_weights(model: ModelBase, seed: int) -> SliceReader:
    """Return a reader of initial weights for `model`, including its LoRA adapters."""
    meta_weights = model.weights()
    base_reader = cache(lambda: model.init_weights(seed))

    def read(name: str, box: Slices | None = None) -> Tensor:
        if not lora.is_adapter(name):
            return base_reader()(name, box)
        shape = meta_weights[name].shape
        box = box or whole_box(shape)
        if name.endswith(lora.LORA_B):  # as in peft, so that the adapter has no effect yet
            return torch.zeros(tuple(map(len, box)))
        return draw(partial(_uniform, shape[1] ** -0.5), derive_seed(seed, name), shape, box)

    return read


def build_initialized(arch: Architecture, seed: int, device: Device = "cpu") -> ModelBase:
    """Build a model with random initial weights."""
    return build_with_weights(arch, random_weights(build_on_meta(arch), seed), device)


def _read_grown(read: SliceReader, name: str, old_shape: torch.Size, box: Slices) -> Tensor:
    """Return the part `box` of a weight that has grown. Only a part with new rows reads it all."""
    if not volume(box):
        return torch.empty(tuple(map(len, box)))
    if all(span.stop <= size for span, size in zip(box, old_shape, strict=True)):
        return read(name, box).float()
    values = read(name, whole_box(old_shape)).float()
    for axis, (span, size) in enumerate(zip(box, old_shape, strict=True)):
        if span.stop > size:
            added = values.mean(axis, keepdim=True).repeat_interleave(span.stop - size, axis)
            values = torch.cat([values, added], axis)
    return values[slices(box)]


def read_stacked(read_matrix: Callable[[int, Slices], Tensor], rows: int, box: Slices) -> Tensor:
    """Return the part `box` of matrices that lie below each other, and have `rows` rows each.

    `read_matrix` takes a matrix's index and the part of it that is needed.
    """
    wanted, columns = box
    if not wanted:
        return read_matrix(0, (range(0), columns))
    parts = []
    for index in range(wanted.start // rows, -(-wanted.stop // rows)):
        within = range(max(wanted.start - index * rows, 0), min(wanted.stop - index * rows, rows))
        parts.append(read_matrix(index, (within, columns)))
    return torch.cat(parts)


def inherited_weights(
    old: ModelBase, read: SliceReader, arch: Architecture, fresh: SliceReader | None = None
) -> SliceReader:
    """Return a reader of weights for `arch` that reuses those of `old`, which `read` gives.

    The rows of added tokens start as the mean row, so those tokens get little probability.
    Experts that take the place of an MLP start as its copies. Any other parameter that `old` lacks
    comes from `fresh`, or else is random.
    """
    new = build_on_meta(arch)
    matches = old.match_parameters(new)
    old_weights, new_weights = old.weights(), new.weights()
    fresh = fresh or random_weights(new, 0)

    def read_new(name: str, box: Slices | None = None) -> Tensor:
        dense_name = name.replace(".experts.", ".") + ".weight"
        if dense_name in old_weights:
            box = box or whole_box(new_weights[name].shape)
            return read_stacked(
                lambda _, part: read(dense_name, part), len(old_weights[dense_name]), box
            )
        if name not in matches:
            return fresh(name, box)
        old_shape, shape = old_weights[matches[name]].shape, new_weights[name].shape
        if shape == old_shape:
            return read(matches[name], box)
        return _read_grown(read, matches[name], old_shape, box or whole_box(shape))

    return read_new


def rebuild_with_shared_weights(model: ModelBase, arch: Architecture) -> ModelBase:
    """Build a model of `arch` that shares the weights of `model`, in evaluation mode."""
    new = build_on_meta(arch)
    old = dict(model.named_parameters(remove_duplicate=False))
    for name, _ in list(new.named_parameters(remove_duplicate=False)):
        owner, _, key = name.rpartition(".")
        setattr(new.get_submodule(owner), key, nn.Parameter(old[name].detach()))
    new.place_buffers(new.buffer_values(), model.device)
    return new.eval()
