"""Defers the large random draws of a model's constructor, so that a part can be drawn alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrainer.models.base import select_box
from pretrainer.models.tiled_random import Fill, draw, is_tiled
from pretrainer.parallel.shard_spec import Slices, whole_box

aten = torch.ops.aten
_DRAWS = (aten.normal_.default, aten.uniform_.default)


def _address(value: Any) -> int | None:
    """Return the address of a real tensor's storage, which its views share."""
    if type(value) in (Tensor, torch.nn.Parameter) and value.is_cpu:
        return value.untyped_storage().data_ptr()
    return None


def _is_whole_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


@dataclass
class _Draw:
    target: Tensor  # its memory is untouched so far, and so is not resident
    fill: Fill
    seed: int
    zero_rows: list[int] = field(default_factory=list)  # such as the padding token's

    def values(self, box: Slices) -> Tensor:
        values = draw(self.fill, self.seed, self.target.shape, box)
        for row in self.zero_rows:
            if row in box[0]:
                values[row - box[0].start] = 0
        return values

    def row_index(self, view: Tensor) -> int | None:
        """Return which row of the target `view` is, or None if it is another part."""
        row, column = divmod(int(view.storage_offset()), self.target.stride(0))
        is_row = view.is_contiguous() and view.numel() == self.target.stride(0) and not column
        return row if is_row else None


class DeferredDraws(TorchDispatchMode):
    """While active, records `normal_` and `uniform_` on large tensors instead of running them.

    A later draw into the same tensor replaces the record. Any other use of the tensor first carries
    out the whole draw, so an initialisation of any kind keeps its meaning.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[int | None, _Draw] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and not kwargs.get("generator") and self._defer(func, *args):
            return args[0]
        zeroes = func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)
        if zeroes and (pending := self._pending.get(_address(args[0]))):
            row = pending.row_index(args[0])
            if row is not None:
                pending.zero_rows.append(row)
                return args[0]
        if self._pending and not func.is_view:
            for value in tree_leaves((args, kwargs)):
                self._carry_out(value)
        return func(*args, **kwargs)

    def _defer(self, func: Any, target: Tensor, *parameters: float) -> bool:
        """Record a draw if it fills a whole large tensor, and return whether it does."""
        address = _address(target)
        is_large = address and target.dtype == torch.float32 and is_tiled(target.shape)
        if not (is_large and _is_whole_storage(target)):
            return False

        def fill(values: Tensor, generator: torch.Generator) -> Tensor:
            return func(values, *parameters, generator=generator)

        self._pending[address] = _Draw(target.detach(), fill, int(torch.randint(2**62, ())))
        return True

    def _carry_out(self, value: Any) -> None:
        if pending := self._pending.pop(_address(value), None):
            pending.target.copy_(pending.values(whole_box(pending.target.shape)))

    def read(self, weight: Tensor, box: Slices | None) -> Tensor:
        """Return the values of a weight that was built in this mode, or those of its part `box`."""
        pending = self._pending.get(_address(weight))
        if pending and weight.shape == pending.target.shape and _is_whole_storage(weight):
            return pending.values(box or whole_box(weight.shape))
        self._carry_out(weight)
        return select_box(weight, box)
