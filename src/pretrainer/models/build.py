"""Making the model of an Architecture: as an outline, at random, or from another's weights."""

from functools import cache

import torch
from torch import Tensor, nn

from pretrainer.core.seeds import derive_seed
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader
from pretrainer.models.model import NativeModel
from pretrainer.nn import lora

Device = torch.device | str


def build_on_meta(arch: Architecture) -> ModelBase:
    """Return a model whose weights have only names and shapes, on the meta device."""
    if arch.hf_model:
        from pretrainer.models.hf_wrapper.model import HFModel

        return HFModel(arch)
    with torch.device("meta"):
        return NativeModel(arch)


def build_with_weights(arch: Architecture, read: WeightReader, device: Device = "cpu") -> ModelBase:
    model = build_on_meta(arch)
    model.materialize(device)
    for name, weight in model.weights().items():
        weight.copy_(read(name))
    return model


def random_weights(model: ModelBase, seed: int) -> WeightReader:
    """Return a reader of first weights for the outline `model`."""
    likes, plain = model.weights(), cache(lambda: model.init_weights(seed))

    def read(name: str) -> Tensor:
        if not lora.is_adapter(name):
            return plain()(name)
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        return lora.first_values(name, likes[name], generator)

    return read


def build_initialized(arch: Architecture, seed: int, device: Device = "cpu") -> ModelBase:
    return build_with_weights(arch, random_weights(build_on_meta(arch), seed), device)


def inherited_weights(
    old: ModelBase, read: WeightReader, arch: Architecture, fresh: WeightReader | None = None
) -> WeightReader:
    """Return a reader for `shape` that takes what it can from the weights of `old`.

    Rows for further tokens start as the mean row, so that they take little probability. What
    `old` lacks comes from `fresh`, or else is drawn.
    """
    new = build_on_meta(arch)
    heirs, likes, fresh = old.match_parameters(new), new.weights(), fresh or random_weights(new, 0)

    def read_new(name: str) -> Tensor:
        if name not in heirs:
            return fresh(name)
        values, size = read(heirs[name]), likes[name].shape
        for axis in (axis for axis, count in enumerate(size) if count > values.shape[axis]):
            mean = values.float().mean(axis, keepdim=True)
            more = mean.repeat_interleave(size[axis] - values.shape[axis], axis)
            values = torch.cat([values.float(), more], axis)
        return values

    return read_new


def reconfigured(model: ModelBase, arch: Architecture) -> ModelBase:
    """Return a model with these very weights and other settings, in evaluation mode."""
    new, old = build_on_meta(arch), dict(model.named_parameters(remove_duplicate=False))
    for name, _ in list(new.named_parameters(remove_duplicate=False)):
        owner, _, key = name.rpartition(".")
        setattr(new.get_submodule(owner), key, nn.Parameter(old[name].detach()))
    new.place_buffers(new.buffer_values(), model.device)
    return new.eval()
