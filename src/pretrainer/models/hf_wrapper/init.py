"""Initial weights of a `transformers` model, drawn without ever holding the whole model.

Some classes initialise a weight in their constructor and others in `_init_weights`, so only the
constructor is sure to do it right. It is called once for each group of blocks, while the
parameters of all the other modules go to the meta device.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pretrainer.core.seeds import derive_seed

MAX_GROUP_PARAMETERS = 2**28  # a group holds at least one block, however large


def to_meta(module: nn.Module, name: str, weight: Any) -> Any:
    """Move a parameter to the meta device as it is registered. This is a hook for PyTorch."""
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


class WeightDraws:
    """Draws a model's weights by groups, and keeps only the group that was last asked for."""

    def __init__(
        self, construct: Callable[[], nn.Module], blocks: Sequence[str], seed: int
    ) -> None:
        self._construct, self._blocks, self._seed = construct, blocks, seed
        outline, modules = self._build(lambda number: False, 0)
        sizes = Counter[str]()
        for name, weight in outline.named_parameters():
            sizes[self._block_of(name)] += weight.numel()
        # All that lies outside the blocks is in the first group, since some of it may be tied.
        self._group_of_block, group, filled = {"": 0}, 0, sizes[""]
        for block in blocks:
            if filled + sizes[block] > MAX_GROUP_PARAMETERS:
                group, filled = group + 1, 0
            self._group_of_block[block] = group
            filled += sizes[block]
        names = {id(module): name for name, module in outline.named_modules()}
        self._group_of_module = [self._group_of(names.get(id(x), "")) for x in modules]
        self._group: int | None = None
        self._weights: dict[str, Tensor] = {}

    def _block_of(self, name: str) -> str:
        return next((block for block in self._blocks if f"{name}.".startswith(f"{block}.")), "")

    def _group_of(self, name: str) -> int:
        return self._group_of_block[self._block_of(name)]

    def _build(self, is_real: Callable[[int], bool], group: int) -> tuple[nn.Module, list[Any]]:
        """Construct the model, and list its modules in the order of their first parameters.

        A module has no name yet while it is constructed, so `is_real` gets its place in that list.
        """
        numbers: dict[nn.Module, int] = {}

        def place(module: nn.Module, name: str, weight: Any) -> Any:
            number = numbers.setdefault(module, len(numbers))
            return None if is_real(number) else to_meta(module, name, weight)

        with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(place):
            torch.default_generator.manual_seed(derive_seed(self._seed, "weights", group))
            return self._construct(), list(numbers)

    def weight(self, name: str) -> Tensor:
        group = self._group_of(name)
        if group != self._group:
            self._group, self._weights = group, {}
            model, _ = self._build(lambda number: self._group_of_module[number] == group, group)
            self._weights = model.state_dict()
        if self._weights[name].is_meta:  # the class has copied it from a module of another group
            self._weights = self._build(lambda number: True, group)[0].state_dict()
        return self._weights[name]
