"""Running a model that is too large to hold, by giving each block its weights for its turn."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.models.hf_wrapper.model import listed, weightless

# Given a weight's name here and all its names, the one under which it is stored, if any.
Find = Callable[[str, list[str]], str | None]


def by_blocks(model: Any, find: Find, read: Callable[[str], Tensor]) -> Any:
    """Make a model whose parameters are on the meta device run on the CPU, in evaluation mode."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    outlines = {x: dict(x.named_parameters(recurse=False)) for x in model.modules()}
    prefixes = {module: f"{name}." * bool(name) for name, module in model.named_modules()}

    def load(modules: list[nn.Module], *_: object) -> None:
        once = cache(lambda name: read(name).to("cpu", torch.float32))  # for tied weights
        for module in modules:
            own = outlines[module]
            found = {key: find(prefixes[module] + key, names[id(x)]) for key, x in own.items()}
            for key, name in found.items():
                values = once(name) if name else torch.zeros(own[key].shape)
                setattr(module, key, nn.Parameter(values, requires_grad=False))
            if found and not any(found.values()):
                model._init_weights(module)  # as `from_pretrained` does, for a table of sinusoids

    def release(modules: list[nn.Module], *_: object) -> None:
        for module in modules:
            for key, outline in outlines[module].items():
                setattr(module, key, outline)

    resident = dict.fromkeys(outlines)
    for _, block in listed(model):
        block.register_forward_pre_hook(partial(load, modules := list(block.modules())))
        block.register_forward_hook(partial(release, modules))
        resident = {module: None for module in resident if module not in modules}
    load(list(resident))
    return model.eval()


def their_model(
    kind: Any, config: Any, stored: Mapping[str, Tensor], keys: Mapping[str, str]
) -> Any:
    """Build a class of `transformers` over `stored`. `keys` maps its names to those stored."""
    model = weightless(kind, config)

    def find(own: str, names: list[str]) -> str | None:
        """Its own name comes first, since `from_pretrained` unties what is stored apart."""
        spelt = [own, *names, *(f"{model.base_model_prefix}.{name}" for name in names)]
        return next((keys[name] for name in spelt if name in keys), None)

    for name, buffer in model.state_dict(keep_vars=True).items():
        if not isinstance(buffer, nn.Parameter) and (key := find(name, [name])):
            buffer.copy_(stored[key])
    return by_blocks(model, find, stored.__getitem__)
