"""Runs a model that is too large for memory, by loading each block's weights only while it runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.models.hf_wrapper.model import build_hf_on_meta, module_list_members

# Takes a parameter's name and all the names tied to it, and returns its stored name or None.
Find = Callable[[str, list[str]], str | None]


def load_blocks_on_demand(model: Any, find: Find, read: Callable[[str], Tensor]) -> Any:
    """Add hooks that run a meta model on the CPU, and return it in evaluation mode."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    meta_weights = {
        module: dict(module.named_parameters(recurse=False)) for module in model.modules()
    }
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}

    def load(modules: list[nn.Module], *_: object) -> None:
        read_cached = cache(lambda name: read(name).to("cpu", torch.float32))  # for tied weights
        for module in modules:
            weights = meta_weights[module]
            stored_names = {
                key: find(prefixes[module] + key, names[id(weight)])
                for key, weight in weights.items()
            }
            for key, name in stored_names.items():
                values = read_cached(name) if name else torch.zeros(weights[key].shape)
                setattr(module, key, nn.Parameter(values, requires_grad=False))
            if stored_names and not any(stored_names.values()):
                model._init_weights(module)  # as `from_pretrained` does, for sinusoidal positions

    def release(modules: list[nn.Module], *_: object) -> None:
        for module in modules:
            for key, meta_weight in meta_weights[module].items():
                setattr(module, key, meta_weight)

    resident = dict.fromkeys(meta_weights)
    for _, block in module_list_members(model):
        modules = list(block.modules())
        block.register_forward_pre_hook(partial(load, modules))
        block.register_forward_hook(partial(release, modules))
        resident = {module: None for module in resident if module not in modules}
    load(list(resident))
    return model.eval()


def layerwise_hf_model(
    hf_class: Any, config: Any, readers: Mapping[str, Callable[[], Tensor]]
) -> Any:
    """Build an HF class that runs block by block. `readers` return its weights, by their names."""
    model = build_hf_on_meta(hf_class, config)

    def find(own_name: str, names: list[str]) -> str | None:
        """Prefer the parameter's own name, as `from_pretrained` unties weights stored apart."""
        candidates = [own_name, *names, *(f"{model.base_model_prefix}.{name}" for name in names)]
        return next((name for name in candidates if name in readers), None)

    for name, buffer in model.state_dict(keep_vars=True).items():
        if not isinstance(buffer, nn.Parameter) and (key := find(name, [name])):
            buffer.copy_(readers[key]())
    return load_blocks_on_demand(model, find, lambda name: readers[name]())
