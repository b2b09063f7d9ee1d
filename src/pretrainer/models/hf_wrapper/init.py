"""Initialises a `transformers` model's weights without holding the whole model in memory.

Some classes initialise a weight in their constructor and others in `_init_weights`, so only calling
the constructor is sure to be right. It is called once for each group of blocks, while the
parameters of all other modules go to the meta device. The constructor's large draws are deferred,
so that a rank makes only its own part of them.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pretrainer.core.seeds import derive_seed
from pretrainer.models.hf_wrapper.deferred_draws import DeferredDraws
from pretrainer.models.tiled_random import is_tiled
from pretrainer.parallel.shard_spec import Slices

MAX_GROUP_PARAMETERS = 2**28  # a group holds at least one block, however large


def to_meta(module: nn.Module, name: str, weight: Any) -> Any:
    """Move a parameter to the meta device. This is a parameter registration hook for PyTorch."""
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


class GroupedInitializer:
    """Initialises a model one group of blocks at a time, and keeps only the latest group."""

    def __init__(
        self, construct: Callable[[], nn.Module], blocks: Sequence[str], seed: int
    ) -> None:
        self._construct, self._blocks, self._seed = construct, blocks, seed
        meta_model, modules = self._build(lambda index: False, 0)
        sizes = Counter[str]()
        for name, weight in meta_model.named_parameters():
            sizes[self._block_of(name)] += weight.numel()
        # The weights outside the blocks are all in the first group, since some may be tied.
        self._group_of_block = {"": 0}
        group = 0
        group_size = sizes[""]
        for block in blocks:
            if group_size + sizes[block] > MAX_GROUP_PARAMETERS:
                group, group_size = group + 1, 0
            self._group_of_block[block] = group
            group_size += sizes[block]
        names = {id(module): name for name, module in meta_model.named_modules()}
        self._group_of_module = [self._group_of(names.get(id(module), "")) for module in modules]
        self._group: int | None = None
        self._weights: dict[str, Tensor] = {}
        self._draws = DeferredDraws()
        self._defers = any(is_tiled(weight.shape) for weight in meta_model.parameters())

    def _block_of(self, name: str) -> str:
        return next((block for block in self._blocks if f"{name}.".startswith(f"{block}.")), "")

    def _group_of(self, name: str) -> int:
        return self._group_of_block[self._block_of(name)]

    def _build(self, is_real: Callable[[int], bool], group: int) -> tuple[nn.Module, list[Any]]:
        """Construct the model, and list its modules in the order that they register parameters.

        Modules for which `is_real` is false go to the meta device. It gets a module's index in that
        list, since a module has no name during construction.
        """
        indices: dict[nn.Module, int] = {}

        def hook(module: nn.Module, name: str, weight: Any) -> Any:
            index = indices.setdefault(module, len(indices))
            return None if is_real(index) else to_meta(module, name, weight)

        with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(hook):
            torch.default_generator.manual_seed(derive_seed(self._seed, "weights", group))
            return self._construct(), list(indices)

    def _load(self, is_real: Callable[[int], bool], group: int) -> None:
        self._group, self._weights, self._draws = group, {}, DeferredDraws()
        with self._draws if self._defers else nullcontext():
            self._weights = self._build(is_real, group)[0].state_dict()

    def weight(self, name: str, box: Slices | None = None) -> Tensor:
        """Return a weight or its part `box`, rebuilding the model if it is in another group."""
        group = self._group_of(name)
        if group != self._group:
            self._load(lambda index: self._group_of_module[index] == group, group)
        if self._weights[name].is_meta:  # the class has copied it from a module of another group
            self._load(lambda index: True, group)
        return self._draws.read(self._weights[name], box)
