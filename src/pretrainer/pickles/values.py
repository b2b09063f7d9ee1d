"""The types that a pickle is read into, besides None, numbers, strings, bytes, lists and tuples.

Values from a file are never hashed or compared, since either can take exponential time. That is why
dicts and sets have their own types here.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pretrainer.pickles.byte_sources import Source

ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class GlobalName:
    """A global that the file asks to import, exactly as the file spells it."""

    module: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


@dataclass(eq=False, slots=True)
class PickleDict:
    """A dict, stored as a flat list of alternating keys and values."""

    flat: list[Any] = field(default_factory=list)
    state: Any = ABSENT

    @property
    def pairs(self) -> zip:
        return zip(self.flat[::2], self.flat[1::2], strict=True)


@dataclass(eq=False, slots=True)
class PickleSet:
    """A set or a frozenset, stored as a list of its members."""

    kind: str  # set or frozenset
    members: list[Any]


@dataclass(eq=False, slots=True)
class InertCall:
    """A call that the file asks for. It is recorded, and never made."""

    callee: Any  # a GlobalName, another InertCall, or None for a persistent id
    args: tuple[Any, ...]
    keywords: PickleDict | None = None
    state: Any = ABSENT
    entries: PickleDict | None = None  # what SETITEM stores in the result
    items: list[Any] | None = None  # what APPEND adds to the result
    resolved: Any = ABSENT  # the value or tensor that an allowed call builds, or else this object


class Device(NamedTuple):
    name: str


class Dtype(NamedTuple):
    name: str  # as in PyTorch
    size: int
    stored_as: str  # the safetensors dtype code
    parts: int = 1  # 2 for a complex number


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("bool", 1, "BOOL"),
        *(Dtype(f"int{8 * size}", size, f"I{8 * size}") for size in (1, 2, 4, 8)),
        *(Dtype(f"uint{8 * size}", size, f"U{8 * size}") for size in (1, 2, 4, 8)),
        *(Dtype(f"float{8 * size}", size, f"F{8 * size}") for size in (2, 4, 8)),
        Dtype("bfloat16", 2, "BF16"),
        Dtype("float8_e4m3fn", 1, "F8_E4M3"),
        Dtype("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        Dtype("float8_e5m2", 1, "F8_E5M2"),
        Dtype("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        Dtype("float8_e8m0fnu", 1, "F8_E8M0"),
        Dtype("complex64", 8, "C64", 2),
        # Safetensors lacks the rest. They become pairs of floats, or their raw bits.
        Dtype("complex32", 4, "F16", 2),
        Dtype("complex128", 16, "F64", 2),
        Dtype("bits16", 2, "U16"),
        *(Dtype(x, 1, "U8") for x in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
        Dtype("float4_e2m1fn_x2", 1, "U8"),
    )
}


@dataclass(eq=False, slots=True)
class Extent:
    """A range of bytes in a source, such as one tensor storage."""

    label: str
    source: Source
    start: int
    size: int
    crc: int | None = None  # the expected CRC-32; None if there is none or it has been verified
    deflated: int | None = None  # the compressed size, if the bytes are compressed


@dataclass(eq=False, slots=True)
class TensorView:
    """A tensor described as a strided view of an extent. Its bytes have not been read."""

    extent: Extent
    dtype: Dtype
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    kind: str = "tensor"  # or parameter, storage, ndarray, or the name of a subclass
    device: str = "cpu"
    big_endian: bool = False
    conjugated: bool = False  # PyTorch applies these two lazily, and saves them as flags
    negated: bool = False
    state: Any = ABSENT  # the tensor's Python attributes

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * self.dtype.size

    @property
    def contiguous(self) -> bool:
        triples = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return not self.count or all(length == 1 or a == b for length, a, b in triples)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape in safetensors, where most complex dtypes become pairs of floats."""
        in_pairs = self.dtype.parts == 2 and self.dtype.stored_as != "C64"
        return (*self.shape, 2) if in_pairs else self.shape

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key that is equal for tied tensors, which view the same bytes in the same way."""
        view = self.dtype, self.start, self.shape, self.contiguous or self.strides
        return self.extent, *view, self.conjugated, self.negated


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous tensor of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
