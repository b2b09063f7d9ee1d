"""The view that a builder gets of a pickled call, with its arguments checked as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretrainer.pickles import limits
from pretrainer.pickles.limits import Budget, LimitExceeded, Unreadable
from pretrainer.pickles.values import ABSENT, InertCall, TensorView

MAX_INDEX = 2**63 - 1


@dataclass(frozen=True)
class Call:
    """A call of an allowed global, as it is passed to that global's builder in `BUILDERS`."""

    inert: InertCall
    resolve: Callable[[Any], Any]  # resolves a value that may be an InertCall
    copy_budget: Budget  # the bytes and items that builders may still copy
    load: Callable[[bytes], Any]  # reads a PyTorch stream that is nested in this file

    def error(self, what: str = "arguments that it does not take") -> Unreadable:
        return Unreadable(f"it gives {self.inert.callee or 'a storage'} {what}")

    def expect(self, value: Any, expected_type: Any) -> Any:
        """Resolve `value`, and raise unless it has the expected type."""
        value = self.resolve(value)
        if expected_type is not Any and not isinstance(value, expected_type):
            raise self.error()
        return value

    def unpack(self, values: Any, *types: Any, optional: int = 0) -> list[Any]:
        """Check a tuple's items against `types`. The last `optional` ones default to None."""
        missing = len(types) - len(self.expect(values, tuple))
        if not 0 <= missing <= optional:
            raise self.error()
        pairs = zip(self.resolve(values), types, strict=False)
        return [self.expect(value, expected) for value, expected in pairs] + [None] * missing

    def args(self, *types: Any, optional: int = 0, allow: tuple[str, ...] = ()) -> list[Any]:
        """Return the call's arguments, checked against `types`.

        The pickle may not modify the call's result, except in the ways that `allow` lists: "state"
        (BUILD) and "entries" (SETITEM).
        """
        inert = self.inert
        if (
            (inert.state is not ABSENT and "state" not in allow)
            or (inert.entries and "entries" not in allow)
            or inert.items is not None
            or inert.keywords
        ):
            raise Unreadable(f"it alters the result of {inert.callee or 'a storage'}")
        return self.unpack(inert.args, *types, optional=optional)

    def indexes(self, values: Any) -> tuple[int, ...]:
        """Return a tuple of sizes, strides or offsets, checked to be non-negative int64 values."""
        values = self.expect(values, tuple)
        if len(values) > limits.MAX_DIMENSIONS:
            raise LimitExceeded(f"it has a tensor of over {limits.MAX_DIMENSIONS} dimensions")
        numbers = tuple(int(self.expect(value, int)) for value in values)
        if not all(0 <= number <= MAX_INDEX for number in numbers):
            raise self.error("a size, stride or offset that is negative or overflows")
        return numbers

    def checked(self, tensor: TensorView, limit: int) -> TensorView:
        """Return `tensor`, checked to lie within the first `limit` bytes of its extent."""
        volume = tensor.dtype.size
        for length in tensor.shape:
            volume *= length or 1
        if volume > MAX_INDEX or len(tensor.shape) != len(tensor.strides):
            raise self.error("a shape that overflows, or that does not match its strides")
        last = sum((n - 1) * x for n, x in zip(tensor.shape, tensor.strides, strict=True))
        if tensor.count and tensor.start + (last + 1) * tensor.dtype.size > limit:
            raise Unreadable(f"it has a tensor of shape {tensor.shape} that overruns its storage")
        return tensor


Builder = Callable[[Call], Any]
