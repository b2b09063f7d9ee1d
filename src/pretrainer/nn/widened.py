"""Lets code that expects fp32 weights run on frozen weights that are stored in 16 bits.

Casting a weight before the forward pass would make autograd keep the copy for the backward pass.
A `Widened` tensor is instead cast inside each operator, below autograd. The results are exactly
those of an fp32 copy, under autocast too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_VIEWS = {
    *(aten.alias.default, aten.detach.default, aten.expand.default, aten.view.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.select.int, aten.slice.Tensor, aten.unsqueeze.default),
}
_LOOKUPS = {aten.embedding.default, aten.index.Tensor, aten.index_select.default}


class Widened(Tensor):
    """A read-only tensor that has the values of `stored`, but another dtype."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, stored: Tensor, dtype: torch.dtype) -> "Widened":
        tensor: Any = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            strides=stored.stride(),
            storage_offset=stored.storage_offset(),
            dtype=dtype,
            device=stored.device,
        )
        tensor.stored = stored
        return tensor

    def __init__(self, stored: Tensor, dtype: torch.dtype) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r}, {self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:  # for torch.compile
        return ["stored"], self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "Widened":
        return Widened(tensors["stored"], dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(first := args[0], Widened):
            if func in _VIEWS:
                return Widened(func(first.stored, *args[1:], **kwargs), first.dtype)
            if func in _LOOKUPS:
                return func(first.stored, *args[1:], **kwargs).to(first.dtype)
            is_cast = func is aten._to_copy.default and kwargs.keys() == {"dtype"}
            if is_cast and first.dtype == torch.float32 and kwargs["dtype"].is_floating_point:
                if kwargs["dtype"] == first.stored.dtype:  # so autocast needs no copy at all
                    return first.stored.detach()
                return Widened(first.stored, kwargs["dtype"])
            if func._schema.is_mutable:
                raise RuntimeError(f"{func} would change a frozen weight.")
        args, kwargs = tree_map_only(Widened, lambda x: x.stored.to(x.dtype), (args, kwargs))
        return func(*args, **kwargs)


class _Widener:
    """The hooks that replace some modules' 16-bit parameters for the length of one call."""

    def __init__(self, slots: list[tuple[nn.Module, str]]) -> None:
        self._slots = slots
        self._replaced: list[tuple[nn.Module, str, nn.Parameter]] = []

    def widen(self, *_: Any) -> None:
        for module, name in self._slots:
            parameters: dict[str, Any] = module._parameters
            # Otherwise an outer call has replaced it, or FSDP has not yet all-gathered it.
            if type(weight := parameters[name]) is nn.Parameter and weight.itemsize == 2:
                parameters[name] = Widened(weight.detach(), torch.float32)
                self._replaced.append((module, name, weight))

    def restore(self, *_: Any) -> None:
        while self._replaced:
            module, name, weight = self._replaced.pop()
            module._parameters[name] = weight


def widen_during_forward(module: nn.Module) -> None:
    """Make the 16-bit parameters in `module` appear as fp32 whenever it is called.

    Call this before applying FSDP, whose hooks must run around these.
    """
    slots = [
        (owner, name)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.is_floating_point() and weight.itemsize == 2
    ]
    if slots:
        widener = _Widener(slots)
        module.register_forward_pre_hook(widener.widen)
        module.register_forward_hook(widener.restore, always_call=True)
