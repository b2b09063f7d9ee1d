"""Builds a model: on the meta device, with random weights, or from another model's weights."""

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


def random_weights(model: ModelBase, seed: int) -> WeightReader:
    """Return a reader of initial weights for `model`, including its LoRA adapters."""
    meta_weights = model.weights()
    base_reader = cache(lambda: model.init_weights(seed))

    def read(name: str) -> Tensor:
        if not lora.is_adapter(name):
            return base_reader()(name)
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        return lora.initial_adapter_weight(name, meta_weights[name], generator)

    return read


def build_initialized(arch: Architecture, seed: int, device: Device = "cpu") -> ModelBase:
    """Build a model with random initial weights."""
    return build_with_weights(arch, random_weights(build_on_meta(arch), seed), device)


def inherited_weights(
    old: ModelBase, read: WeightReader, arch: Architecture, fresh: WeightReader | None = None
) -> WeightReader:
    """Return a reader of weights for `arch` that reuses those of `old`, which `read` gives.

    The rows of added tokens start as the mean row, so those tokens get little probability. A
    parameter that `old` lacks comes from `fresh`, or else is random.
    """
    new = build_on_meta(arch)
    matches = old.match_parameters(new)
    meta_weights = new.weights()
    fresh = fresh or random_weights(new, 0)

    def read_new(name: str) -> Tensor:
        if name not in matches:
            return fresh(name)
        values = read(matches[name])
        for axis, size in enumerate(meta_weights[name].shape):
            if size > values.shape[axis]:
                mean = values.float().mean(axis, keepdim=True)
                added = mean.repeat_interleave(size - values.shape[axis], axis)
                values = torch.cat([values.float(), added], axis)
        return values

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
