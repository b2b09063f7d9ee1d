"""A noted call as a builder sees it: arguments that are checked as they are taken."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretrainer.pickles import limits
from pretrainer.pickles.limits import Budget, PastLimit, Unreadable
from pretrainer.pickles.values import ABSENT, Record, Tensor

LARGEST_INDEX = 2**63 - 1


@dataclass(frozen=True)
class Call:
    record: Record
    meaning: Callable[[Any], Any]  # of a value that may be a Record
    copies: Budget  # of bytes and items
    load: Callable[[bytes], Any]  # reads a stream that is nested in this file

    def wrong(self, what: str = "arguments that it does not take") -> Unreadable:
        return Unreadable(f"it gives {self.record.callee or 'a storage'} {what}")

    def expect(self, value: Any, kind: Any) -> Any:
        value = self.meaning(value)
        if kind is not Any and not isinstance(value, kind):
            raise self.wrong()
        return value

    def unpack(self, values: Any, *kinds: Any, optional: int = 0) -> list[Any]:
        """Return a tuple's values, with None for each of the last `optional` that it lacks."""
        missing = len(kinds) - len(self.expect(values, tuple))
        if not 0 <= missing <= optional:
            raise self.wrong()
        pairs = zip(self.meaning(values), kinds, strict=False)
        return [self.expect(value, kind) for value, kind in pairs] + [None] * missing

    def args(self, *kinds: Any, optional: int = 0, then: tuple[str, ...] = ()) -> list[Any]:
        """Return the arguments. Of state and entries, only those in `then` may follow the call."""
        record = self.record
        if (
            (record.state is not ABSENT and "state" not in then)
            or (record.entries and "entries" not in then)
            or record.items is not None
            or record.keywords
        ):
            raise Unreadable(f"it alters the result of {record.callee or 'a storage'}")
        return self.unpack(record.args, *kinds, optional=optional)

    def indexes(self, values: Any) -> tuple[int, ...]:
        values = self.expect(values, tuple)
        if len(values) > limits.DIMENSIONS:
            raise PastLimit(f"it has a tensor of over {limits.DIMENSIONS} dimensions")
        numbers = tuple(int(self.expect(value, int)) for value in values)
        if not all(0 <= number <= LARGEST_INDEX for number in numbers):
            raise self.wrong("a size, stride or offset that is negative or overflows")
        return numbers

    def checked(self, tensor: Tensor, room: int) -> Tensor:
        """Return `tensor` if it lies within the first `room` bytes of its extent."""
        volume = tensor.dtype.size
        for length in tensor.shape:
            volume *= length or 1
        if volume > LARGEST_INDEX or len(tensor.shape) != len(tensor.strides):
            raise self.wrong("a shape that overflows, or that does not match its strides")
        last = sum((n - 1) * x for n, x in zip(tensor.shape, tensor.strides, strict=True))
        if tensor.count and tensor.start + (last + 1) * tensor.dtype.size > room:
            raise Unreadable(f"it has a tensor of shape {tensor.shape} that overruns its storage")
        return tensor


Builder = Callable[[Call], Any]
