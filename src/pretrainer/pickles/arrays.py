"""Builders for NumPy arrays and scalars. Object, string, date and structured dtypes stay inert."""

import struct
from dataclasses import replace
from typing import Any

from pretrainer.pickles.byte_sources import Memory
from pretrainer.pickles.calls import Builder, Call
from pretrainer.pickles.values import (
    DTYPES,
    Dtype,
    Extent,
    GlobalName,
    InertCall,
    TensorView,
    row_major,
)

# Maps NumPy's type code to PyTorch's dtype name and the `struct` format of one element.
_CODES = {
    "b1": ("bool", "?"),
    **{f"i{2**n}": (f"int{8 * 2**n}", code) for n, code in enumerate("bhiq")},
    **{f"u{2**n}": (f"uint{8 * 2**n}", code) for n, code in enumerate("BHIQ")},
    **{f"f{2**n}": (f"float{8 * 2**n}", code) for n, code in enumerate("efd", 1)},
    "c8": ("complex64", "ff"),
    "c16": ("complex128", "dd"),
}
_Bytes = bytes | bytearray | str
VALUES = {"numpy.ndarray", "numpy.dtype"}


def _numeric_dtype(call: Call, dtype: Any) -> tuple[Dtype, str] | None:
    """Return the dtype and `struct` format for a pickled numeric `numpy.dtype`, or else None."""
    if not isinstance(dtype, InertCall) or dtype.callee != GlobalName("numpy", "dtype"):
        return None
    code = call.unpack(dtype.args, Any, Any, Any)[0]
    if not isinstance(code, str) or code not in _CODES:
        return None
    _, order, *structure = call.unpack(dtype.state, int, str, *[Any] * 7, optional=1)
    if order not in ("<", ">", "|") or any(x is not None for x in structure[:3]):
        return None
    name, struct_format = _CODES[code]
    return DTYPES[name], (">" if order == ">" else "<") + struct_format


def _as_bytes(call: Call, data: Any) -> bytes:
    data = call.expect(data, _Bytes)
    if isinstance(data, bytes):
        return data
    call.copy_budget.spend(len(data))
    # A Python 2 byte string was decoded as text if it was valid UTF-8, so undo that.
    return data.encode(errors="surrogatepass") if isinstance(data, str) else bytes(data)


def _array(call: Call, shape: Any, dtype: Any, fortran_order: bool, data: Any) -> Any:
    numeric = _numeric_dtype(call, dtype)
    if numeric is None:
        return call.inert
    data = _as_bytes(call, data)
    shape = call.indexes(shape)
    strides = row_major(shape[::-1])[::-1] if fortran_order else row_major(shape)
    extent = Extent("an array", Memory(data), 0, len(data))
    big_endian = numeric[1][0] == ">"
    array = TensorView(extent, numeric[0], 0, shape, strides, "ndarray", "cpu", big_endian)
    if call.checked(array, len(data)).size != len(data):
        raise call.error("more bytes than its shape holds")
    return array


def _reconstruct(call: Call) -> Any:
    array_class, _, _ = call.args(GlobalName, tuple, _Bytes, allow=("state",))
    if array_class != GlobalName("numpy", "ndarray"):
        return call.inert
    _, shape, dtype, fortran_order, data = call.unpack(call.inert.state, int, tuple, Any, int, Any)
    return _array(call, shape, dtype, bool(fortran_order), data)


def _from_buffer(call: Call) -> Any:
    data, dtype, shape, order, axes = call.args(_Bytes, Any, tuple, str, tuple | None, optional=1)
    if order not in ("C", "F", "K") or (order == "K") != (axes is not None):
        raise call.error()
    array = _array(call, shape, dtype, order == "F", data)
    if axes is None or not isinstance(array, TensorView):
        return array
    axes = call.indexes(axes)
    if sorted(axes) != list(range(len(array.shape))):
        raise call.error()
    shape = tuple(array.shape[axis] for axis in axes)
    strides = tuple(array.strides[axis] for axis in axes)
    return replace(array, shape=shape, strides=strides)


def _scalar(call: Call) -> Any:
    dtype, data = call.args(Any, Any)
    numeric = _numeric_dtype(call, dtype)
    if numeric is None:
        return call.inert
    data = _as_bytes(call, data)
    if len(data) != numeric[0].size:
        raise call.error()
    numbers = struct.unpack(numeric[1], data)
    return complex(*numbers) if len(numbers) == 2 else numbers[0]


BUILDERS: dict[str, Builder] = {
    f"numpy.{core}.{name}": builder
    for core in ("core", "_core")
    for name, builder in (
        ("multiarray._reconstruct", _reconstruct),
        ("multiarray.scalar", _scalar),
        ("numeric._frombuffer", _from_buffer),
    )
}
