"""Stacks and concatenates memory-mapped tensors without reading them.

`transformers` fuses a layer's experts into one tensor as it loads them. With real tensors, every
rank would read all experts and hold them in memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pretrainer.models.base import select_box
from pretrainer.parallel.shard_spec import Slices, whole_box

aten = torch.ops.aten


class _Piece(NamedTuple):
    values: Tensor
    origin: tuple[int, ...]  # the index of its first value in the whole tensor


class LazyConcatenation(Tensor):
    """A tensor that remembers its pieces through `stack` and `cat`. Other operators assemble it."""

    pieces: Sequence[_Piece]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], pieces: Sequence[_Piece]) -> "LazyConcatenation":
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, shape, dtype=pieces[0].values.dtype, device=torch.device("cpu")
        )
        tensor.pieces = pieces
        return tensor

    def __init__(self, shape: Sequence[int], pieces: Sequence[_Piece]) -> None:
        pass

    @classmethod
    def of(cls, values: Tensor) -> "LazyConcatenation":
        return cls(values.shape, [_Piece(values, (0,) * values.ndim)])

    def read(self, box: Slices | None = None) -> Tensor:
        """Assemble the tensor, or its part `box`, from the pieces that it overlaps."""
        box = box or whole_box(self.shape)
        result = torch.empty(tuple(map(len, box)), dtype=self.dtype)
        for values, origin in self.pieces:
            target = result
            for axis, (span, first) in enumerate(zip(box, origin, strict=True)):
                start = max(span.start, first)
                length = min(span.stop, first + values.shape[axis]) - start
                if length <= 0:
                    break
                values = values.narrow(axis, start - first, length)
                target = target.narrow(axis, start - span.start, length)
            else:
                target.copy_(values)
        return result

    def _with_axis(self, axis: int) -> "LazyConcatenation":
        axis %= self.ndim + 1
        pieces = [_Piece(x.unsqueeze(axis), (*at[:axis], 0, *at[axis:])) for x, at in self.pieces]
        return LazyConcatenation((*self.shape[:axis], 1, *self.shape[axis:]), pieces)

    @classmethod
    def _join(cls, parts: Sequence["LazyConcatenation"], axis: int) -> "LazyConcatenation":
        axis %= parts[0].ndim
        if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
            raise RuntimeError("the tensors to concatenate differ in shape")
        pieces: list[_Piece] = []
        length = 0
        for part in parts:
            for values, at in part.pieces:
                pieces.append(_Piece(values, (*at[:axis], at[axis] + length, *at[axis + 1 :])))
            length += part.shape[axis]
        return cls((*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :]), pieces)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.alias.default, aten.detach.default):
            return cls(args[0].shape, args[0].pieces)
        if func in (aten.stack.default, aten.cat.default):
            parts, axis = args[0], args[1] if len(args) > 1 else 0
            if all(isinstance(part, cls) and part.dtype == parts[0].dtype for part in parts):
                if func is aten.stack.default:
                    parts = [part._with_axis(axis) for part in parts]
                return cls._join(parts, axis)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} would change a stored weight")
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_box(weight: Tensor, box: Slices | None) -> Tensor:
    """Return a weight, or its part `box`, as a plain tensor."""
    return weight.read(box) if isinstance(weight, LazyConcatenation) else select_box(weight, box)
