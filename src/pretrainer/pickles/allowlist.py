"""The fixed table of names that stand for data. A call of any other name stays an inert Record."""

from collections.abc import Callable, Iterable
from typing import Any

from pretrainer.pickles import arrays, limits, tensors
from pretrainer.pickles.calls import Builder, Call
from pretrainer.pickles.limits import Budget, PastLimit, Unreadable, quoted
from pretrainer.pickles.values import ABSENT, Bag, Name, Record, Table


def _encode(call: Call) -> bytes:
    """Protocol 2 has no opcode for bytes."""
    text, codec = call.args(str, str)
    if codec not in ("latin1", "latin-1"):
        raise call.wrong(f"the codec {quoted(codec)}, where pickle uses latin1")
    call.copies.spend(len(text))
    try:
        return text.encode("latin1")
    except UnicodeEncodeError:
        raise call.wrong() from None


def _bytearray(call: Call) -> bytearray:
    data = _encode(call) if len(call.record.args) == 2 else call.args(bytes, optional=1)[0] or b""
    call.copies.spend(len(data))
    return bytearray(data)


def _ordered(call: Call) -> Table:
    (pairs,) = call.args(list, optional=1, then=("state", "entries"))  # a list in Python 2
    call.copies.spend(16 * len(pairs or ()))
    table = Table(state=call.record.state)
    for pair in pairs or ():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise call.wrong()
        table.flat += pair
    table.flat += (call.record.entries or Table()).flat
    return table


def _bag(kind: str) -> Builder:
    return lambda call: Bag(kind, call.args(list, optional=1)[0] or [])


_BUILTINS: dict[str, Builder] = {
    "set": _bag("set"),
    "frozenset": _bag("frozenset"),
    "bytes": lambda call: bytes(*call.args()),
    "bytearray": _bytearray,
    "complex": lambda call: complex(*call.args(float, float)),
}
BUILDERS: dict[str, Builder] = {
    "_codecs.encode": _encode,
    "collections.OrderedDict": _ordered,
    **{f"{module}.{x}": _BUILTINS[x] for module in ("builtins", "__builtin__") for x in _BUILTINS},
    **tensors.BUILDERS,
    **arrays.BUILDERS,
}


def is_plain(name: Name) -> bool:
    """A dotted attribute is a chain of look-ups, whatever it spells."""
    spelt = str(name)
    known = spelt in BUILDERS or spelt in tensors.VALUES or spelt in arrays.VALUES
    return known and "." not in name.attribute


class Interpreter:
    def __init__(
        self, storages: tensors.Storages, copies: Budget, load: Callable[[bytes], Any]
    ) -> None:
        self._storages, self._copies, self._load = storages, copies, load
        self._depth = 0

    def interpret(self, records: Iterable[Record]) -> None:
        for record in records:
            self.meaning(record)

    def meaning(self, value: Any) -> Any:
        if not isinstance(value, Record):
            return value
        if value.meaning is ABSENT:
            self._depth += 1
            if self._depth > limits.DEPTH // 2:  # which also ends an object that holds itself
                raise PastLimit("it builds a value from itself, or from values nested too deeply")
            value.meaning = self._build(value)
            self._depth -= 1
        return value.meaning

    def _build(self, record: Record) -> Any:
        call = Call(record, self.meaning, self._copies, self._load)
        if record.callee is None:
            return tensors.persistent(call, self._storages)
        callee = self.meaning(record.callee)
        if not isinstance(callee, Name | Record):
            raise Unreadable("its pickle calls a plain value")
        builder = isinstance(callee, Name) and is_plain(callee) and BUILDERS.get(str(callee))
        return builder(call) if builder else record


def meaning(value: Any) -> Any:
    """Return what a value of an interpreted pickle stands for."""
    return value.meaning if isinstance(value, Record) else value
