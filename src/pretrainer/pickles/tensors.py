"""Builders for PyTorch's storages and tensors, which mirror `torch._utils._rebuild_*`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pretrainer.pickles.calls import Builder, Call
from pretrainer.pickles.limits import Unreadable, quoted
from pretrainer.pickles.values import (
    DTYPES,
    Device,
    Dtype,
    Extent,
    GlobalName,
    InertCall,
    PickleDict,
    TensorView,
)

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
STORAGES = {
    f"{module}.{old}Storage": DTYPES[name]
    for module in ("torch", "torch.cuda")
    for old, name in _STORAGE_DTYPES.items()
} | {f"{module}.UntypedStorage": DTYPES["uint8"] for module in ("torch", "torch.storage")}
_CLASSES = {"torch.Tensor": "tensor", "torch.nn.parameter.Parameter": "parameter"}
VALUES = {*STORAGES, *_CLASSES, *(f"torch.{name}" for name in DTYPES)}  # used as arguments only
LOADER = "torch.storage._load_from_bytes"  # in PyTorch, this unpickles its argument
_MAX_KEY_LENGTH = 100

# Finds a storage by its key and its size in bytes, and says whether it is big-endian.
StorageLookup = Callable[[str, int], tuple[Extent, bool]]


def _unsupported(what: str, remedy: str) -> Unreadable:
    return Unreadable(f"it holds {what}, which safetensors cannot", f"Save it again {remedy}.")


def _quantized() -> Unreadable:
    return _unsupported("a quantized tensor", "after `dequantize()`")


def resolve_persistent_id(call: Call, storages: StorageLookup) -> Any:
    """Resolve a persistent id to a storage, or to the name of a class saved with its source."""
    (saved,) = call.args(Any)
    kind = saved[0] if isinstance(saved, tuple) and saved else None
    if kind == "module":
        return call.unpack(saved, str, GlobalName, Any, Any)[1]
    if kind != "storage":
        raise Unreadable(
            "it refers to data outside itself, in a way that torch.save does not",
            "Save it with torch.save.",
        )
    _, name, key, device, count, view_spec = call.unpack(
        saved, str, GlobalName, str, str, int, tuple | None, optional=1
    )
    if name.attribute.startswith(("QInt", "QUInt")):
        raise _quantized()
    if str(name) not in STORAGES or max(len(key), len(device)) > _MAX_KEY_LENGTH:
        raise Unreadable(f"it has a storage of the unknown kind {quoted(str(name))}")
    dtype = STORAGES[str(name)]
    (count,) = call.indexes((count,))
    extent, big_endian = storages(key, count * dtype.size)
    first = 0
    if view_spec:  # old versions of PyTorch saved views of storages
        first, count = call.indexes(tuple(call.unpack(view_spec, Any, int, int)[1:]))
    start = first * dtype.size
    view = TensorView(extent, dtype, start, (count,), (1,), "storage", device, big_endian)
    return call.checked(view, extent.size)


def _view(
    call: Call, values: list[Any], dtype: Dtype | None, flags: PickleDict | None
) -> TensorView:
    """Build a tensor from (storage, offset, shape, strides), checked to lie within the storage."""
    storage, offset, shape, strides = values
    if storage.kind != "storage":
        raise call.error()
    dtype = dtype or storage.dtype
    signs = {}
    if flags and len(flags.flat) <= 4:
        for key, value in flags.pairs:
            is_set = call.expect(value, bool)
            signs[{"conj": "conjugated", "neg": "negated"}.get(call.expect(key, str), "")] = is_set
    signed = dtype.name.startswith(("float", "bfloat", "complex")) and dtype.size > 1
    if flags and flags.flat and (not signs or "" in signs or not signed):
        raise call.error("flags that it does not know")
    start = storage.start + call.indexes((offset,))[0] * dtype.size
    view = {"start": start, "shape": call.indexes(shape), "strides": call.indexes(strides)}
    tensor = replace(storage, dtype=dtype, kind="tensor", **view, **signs)
    return call.checked(tensor, storage.start + storage.size)


def _tensor(call: Call) -> TensorView:
    return _view(call, call.args(TensorView, int, tuple, tuple), None, None)


def _tensor_v2(call: Call) -> TensorView:
    *view, _, _, flags = call.args(
        TensorView, int, tuple, tuple, Any, Any, PickleDict | None, optional=1
    )
    return _view(call, view, None, flags)


def _tensor_v3(call: Call) -> TensorView:
    types = TensorView, int, tuple, tuple, Any, Any, GlobalName, PickleDict | None
    *view, _, _, name, flags = call.args(*types, optional=1)
    if name.module != "torch" or name.attribute not in DTYPES:
        raise _unsupported(f"a tensor of the dtype {quoted(str(name))}", "in a plain dtype")
    return _view(call, view, DTYPES[name.attribute], flags)


def _with_kind(tensor: TensorView, kind: str, state: Any) -> TensorView:
    bare = state is None or (isinstance(state, PickleDict) and not state.flat)
    return replace(tensor, kind=kind) if bare else replace(tensor, kind=kind, state=state)


def _parameter(call: Call) -> TensorView:
    tensor, _, _, state = call.args(TensorView, Any, Any, Any, optional=1)
    return _with_kind(tensor, "parameter", state)


def _old_parameter(call: Call) -> TensorView:
    return _with_kind(call.args(TensorView, bool, optional=1)[0], "parameter", None)


def _from_type(call: Call) -> TensorView:
    rebuild, tensor_class, args, state = call.args(GlobalName, GlobalName, tuple, Any)
    if str(rebuild) not in BUILDERS:
        raise call.error(f"{quoted(str(rebuild))} to build its tensor with")
    tensor = call.expect(InertCall(rebuild, args), TensorView)
    return _with_kind(tensor, _CLASSES.get(str(tensor_class), str(tensor_class)), state)


def _from_accelerator(call: Call) -> TensorView:
    """Build a tensor that was saved from a device such as a TPU, through a copy on the host."""
    tensor, _, device, _ = call.args(TensorView, GlobalName, str, Any)
    return replace(tensor, kind="tensor", device=device[:_MAX_KEY_LENGTH])


def _nested_stream(call: Call) -> TensorView:
    """Build a storage that plain `pickle.dump` saved as a whole, nested PyTorch stream."""
    return call.expect(call.load(call.args(bytes)[0]), TensorView)


def _device(call: Call) -> Device:
    device_type, index = call.args(str, int, optional=1)
    if len(device_type) > _MAX_KEY_LENGTH:
        raise call.error()
    return Device(device_type if index is None else f"{device_type}:{call.indexes((index,))[0]}")


def _refuse(error: Callable[[], Unreadable]) -> Builder:
    def refuse(_: Call) -> None:
        raise error()

    return refuse


_REFUSED = {
    "sparse_tensor": lambda: _unsupported("a sparse tensor", "after `to_dense()`"),
    "sparse_csr_tensor": lambda: _unsupported("a sparse tensor", "after `to_dense()`"),
    "qtensor": _quantized,
    "nested_tensor": lambda: _unsupported("a nested tensor", "after `unbind()`"),
    "meta_tensor_no_storage": lambda: _unsupported("a meta tensor, without data", "with its data"),
    "wrapper_subclass": lambda: _unsupported(
        "a wrapped tensor, such as a DTensor or a quantized one", "with whole, plain tensors"
    ),
}
BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _old_parameter,
    "torch.tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch._utils._rebuild_xla_tensor": _from_accelerator,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_accelerator,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_accelerator,
    LOADER: _nested_stream,
    "torch.device": _device,
    "torch.Size": lambda call: call.args(tuple)[0],
    **{f"torch._utils._rebuild_{name}": _refuse(error) for name, error in _REFUSED.items()},
}
