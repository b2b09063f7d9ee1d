"""NumPy's arrays and scalars. Those of objects, text, dates or fields stay inert records."""

import struct
from dataclasses import replace
from typing import Any

from pretrainer.pickles.byte_sources import Memory
from pretrainer.pickles.calls import Builder, Call
from pretrainer.pickles.values import DTYPES, Dtype, Extent, Name, Record, Tensor, row_major

# NumPy's code: PyTorch's name, and the format of one element for `struct`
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


def _numeric(call: Call, dtype: Any) -> tuple[Dtype, str] | None:
    """Return a dtype that holds plain numbers, with its format; otherwise None."""
    if not isinstance(dtype, Record) or dtype.callee != Name("numpy", "dtype"):
        return None
    code = call.unpack(dtype.args, Any, Any, Any)[0]
    if not isinstance(code, str) or code not in _CODES:
        return None
    _, order, *layout = call.unpack(dtype.state, int, str, *[Any] * 7, optional=1)
    if order not in ("<", ">", "|") or any(x is not None for x in layout[:3]):
        return None
    name, letters = _CODES[code]
    return DTYPES[name], (">" if order == ">" else "<") + letters


def _bytes(call: Call, data: Any) -> bytes:
    data = call.expect(data, _Bytes)
    if isinstance(data, bytes):
        return data
    call.copies.spend(len(data))
    # Python 2's bytes have been taken for text wherever they were valid UTF-8.
    return data.encode(errors="surrogatepass") if isinstance(data, str) else bytes(data)


def _array(call: Call, shape: Any, dtype: Any, by_columns: bool, data: Any) -> Any:
    if (numeric := _numeric(call, dtype)) is None:
        return call.record
    data, shape = _bytes(call, data), call.indexes(shape)
    strides = row_major(shape[::-1])[::-1] if by_columns else row_major(shape)
    extent = Extent("an array", Memory(data), 0, len(data))
    array = Tensor(extent, numeric[0], 0, shape, strides, "ndarray", "cpu", numeric[1][0] == ">")
    if call.checked(array, len(data)).size != len(data):
        raise call.wrong("more bytes than its shape holds")
    return array


def _reconstruct(call: Call) -> Any:
    kind, _, _ = call.args(Name, tuple, _Bytes, then=("state",))
    if kind != Name("numpy", "ndarray"):
        return call.record
    _, shape, dtype, by_columns, data = call.unpack(call.record.state, int, tuple, Any, int, Any)
    return _array(call, shape, dtype, bool(by_columns), data)


def _from_buffer(call: Call) -> Any:
    data, dtype, shape, order, axes = call.args(_Bytes, Any, tuple, str, tuple | None, optional=1)
    if order not in ("C", "F", "K") or (order == "K") != (axes is not None):
        raise call.wrong()
    array = _array(call, shape, dtype, order == "F", data)
    if axes is None or not isinstance(array, Tensor):
        return array
    if sorted(axes := call.indexes(axes)) != list(range(len(array.shape))):
        raise call.wrong()
    shape, strides = (tuple(x[axis] for axis in axes) for x in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)


def _scalar(call: Call) -> Any:
    dtype, data = call.args(Any, Any)
    if (numeric := _numeric(call, dtype)) is None:
        return call.record
    if len(data := _bytes(call, data)) != numeric[0].size:
        raise call.wrong()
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
