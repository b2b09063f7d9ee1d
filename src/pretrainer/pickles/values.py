"""What a pickle is read into, beside None, numbers, strings, bytes, lists and tuples.

No value of a file is ever hashed or compared, since either can take exponential time.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pretrainer.pickles.byte_sources import Source

ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class Name:
    """An import, as the file spells it."""

    module: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


@dataclass(eq=False, slots=True)
class Table:
    """A dictionary, as keys and values in turn."""

    flat: list[Any] = field(default_factory=list)
    state: Any = ABSENT

    @property
    def pairs(self) -> zip:
        return zip(self.flat[::2], self.flat[1::2], strict=True)


@dataclass(eq=False, slots=True)
class Bag:
    kind: str  # set or frozenset
    members: list[Any]


@dataclass(eq=False, slots=True)
class Record:
    """A call that the file asks for, which is noted and never made."""

    callee: Any  # a Name, another Record, or None for a persistent id
    args: tuple[Any, ...]
    keywords: Table | None = None
    state: Any = ABSENT
    entries: Table | None = None  # set on the result, as on a dictionary
    items: list[Any] | None = None  # appended to it
    meaning: Any = ABSENT  # the plain value or the tensor that it stands for, or else itself


class Device(NamedTuple):
    name: str


class Dtype(NamedTuple):
    name: str  # PyTorch's
    size: int
    stored_as: str  # in safetensors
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
    """A run of bytes in a source, such as a storage."""

    label: str
    source: Source
    start: int
    size: int
    crc: int | None = None  # None if there is none, or once it has been found right
    deflated: int | None = None  # its size in the source, if it is compressed


@dataclass(eq=False, slots=True)
class Tensor:
    """A view of an extent. Its bytes have not been read."""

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
    state: Any = ABSENT  # its Python attributes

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
        in_pairs = self.dtype.parts == 2 and self.dtype.stored_as != "C64"
        return (*self.shape, 2) if in_pairs else self.shape

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for tied tensors."""
        view = self.dtype, self.start, self.shape, self.contiguous or self.strides
        return self.extent, *view, self.conjugated, self.negated


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
