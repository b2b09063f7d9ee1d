"""The allowlist of globals that build plain data, and the pass that resolves calls of them.

A call of any other global stays an `InertCall`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from pretrainer.pickles import arrays, limits, tensors
from pretrainer.pickles.calls import Builder, Call
from pretrainer.pickles.limits import Budget, LimitExceeded, Unreadable, quoted
from pretrainer.pickles.values import ABSENT, GlobalName, InertCall, PickleDict, PickleSet


def _codecs_encode(call: Call) -> bytes:
    """Build bytes from `_codecs.encode`, which protocol 2 uses since it has no opcode for bytes."""
    text, codec = call.args(str, str)
    if codec not in ("latin1", "latin-1"):
        raise call.error(f"the codec {quoted(codec)}, where pickle uses latin1")
    call.copy_budget.spend(len(text))
    try:
        return text.encode("latin1")
    except UnicodeEncodeError:
        raise call.error() from None


def _bytearray(call: Call) -> bytearray:
    if len(call.inert.args) == 2:
        data = _codecs_encode(call)
    else:
        data = call.args(bytes, optional=1)[0] or b""
    call.copy_budget.spend(len(data))
    return bytearray(data)


def _ordered_dict(call: Call) -> PickleDict:
    (pairs,) = call.args(list, optional=1, allow=("state", "entries"))  # a list in Python 2
    call.copy_budget.spend(16 * len(pairs or ()))
    result = PickleDict(state=call.inert.state)
    for pair in pairs or ():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise call.error()
        result.flat += pair
    result.flat += (call.inert.entries or PickleDict()).flat
    return result


def _set_builder(kind: str) -> Builder:
    return lambda call: PickleSet(kind, call.args(list, optional=1)[0] or [])


_BUILTINS: dict[str, Builder] = {
    "set": _set_builder("set"),
    "frozenset": _set_builder("frozenset"),
    "bytes": lambda call: bytes(*call.args()),
    "bytearray": _bytearray,
    "complex": lambda call: complex(*call.args(float, float)),
}
BUILDERS: dict[str, Builder] = {
    "_codecs.encode": _codecs_encode,
    "collections.OrderedDict": _ordered_dict,
    **{f"builtins.{name}": builder for name, builder in _BUILTINS.items()},
    **{f"__builtin__.{name}": builder for name, builder in _BUILTINS.items()},
    **tensors.BUILDERS,
    **arrays.BUILDERS,
}


def is_allowed(name: GlobalName) -> bool:
    """Return whether a global is on the allowlist.

    A dotted attribute never is, even if it spells an allowed name, since pickle would follow it as
    a chain of attribute lookups.
    """
    full_name = str(name)
    known = full_name in BUILDERS or full_name in tensors.VALUES or full_name in arrays.VALUES
    return known and "." not in name.attribute


class Resolver:
    """Resolves each call of an allowed global to the plain value or tensor that it would build."""

    def __init__(
        self, storages: tensors.StorageLookup, copy_budget: Budget, load: Callable[[bytes], Any]
    ) -> None:
        self._storages = storages
        self._copy_budget = copy_budget
        self._load = load
        self._depth = 0

    def resolve_all(self, calls: Iterable[InertCall]) -> None:
        for inert in calls:
            self.resolve(inert)

    def resolve(self, value: Any) -> Any:
        if not isinstance(value, InertCall):
            return value
        if value.resolved is ABSENT:
            self._depth += 1
            if self._depth > limits.MAX_DEPTH // 2:  # this also stops a value that contains itself
                raise LimitExceeded(
                    "it builds a value from itself, or from values nested too deeply"
                )
            value.resolved = self._build(value)
            self._depth -= 1
        return value.resolved

    def _build(self, inert: InertCall) -> Any:
        call = Call(inert, self.resolve, self._copy_budget, self._load)
        if inert.callee is None:
            return tensors.resolve_persistent_id(call, self._storages)
        callee = self.resolve(inert.callee)
        if not isinstance(callee, GlobalName | InertCall):
            raise Unreadable("its pickle calls a plain value")
        allowed = isinstance(callee, GlobalName) and is_allowed(callee)
        builder = BUILDERS.get(str(callee)) if allowed else None
        return builder(call) if builder else inert


def resolved(value: Any) -> Any:
    """Return the value that an `InertCall` was resolved to, or any other value unchanged."""
    return value.resolved if isinstance(value, InertCall) else value
