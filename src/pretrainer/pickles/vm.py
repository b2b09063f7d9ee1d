"""Pickle's stack machine for protocols 0 to 5, which only records imports and calls.

It treats all globals alike. The allowed ones are resolved afterwards, in `allowlist`.
"""

import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

from pretrainer.pickles import limits
from pretrainer.pickles.cursor import (
    Cursor,
    decode_py2_literal,
    decode_py2_string,
    decode_text,
    parse_decimal,
    parse_float,
)
from pretrainer.pickles.limits import Budget, LimitExceeded, Unreadable
from pretrainer.pickles.values import ABSENT, GlobalName, InertCall, PickleDict, PickleSet

EXTENSION = "<extension>"  # the module of a name that is given by its number in copyreg
STOP = b"."
_COSTLY_OPCODES = b"}]dl\x8f\x91R\x81\x92ioQP"  # each allocates an object, and counts as four


class ImportTracker:
    """Tracks the imports and the opcode budget across all the pickles of one file.

    It outlives a parse error, so the imports before the error can still be reported.
    """

    def __init__(self, size: int) -> None:
        """Derive the opcode budget from the file's `size`, as a pickle in it may be compressed."""
        self.imports: dict[GlobalName, GlobalName] = {}
        self.pushed: Counter[GlobalName] = Counter()  # how often each was pushed on the stack
        self.called: Counter[GlobalName] = Counter()
        limit = min(limits.MAX_OPCODES, 10_000 + limits.MAX_GROWTH * size)
        self.opcodes = Budget(limit, "it has over {:,} opcodes")

    def name(self, module: Any, attribute: Any) -> GlobalName:
        if not (isinstance(module, str) and isinstance(attribute, str)):
            raise Unreadable("it computes the name of an import, which pickle never does")
        if len(module) + len(attribute) > limits.MAX_NAME_LENGTH:
            raise LimitExceeded(f"it imports a name of over {limits.MAX_NAME_LENGTH:,} characters")
        name = GlobalName(module, attribute)
        if name not in self.imports and len(self.imports) >= limits.MAX_IMPORTS:
            raise LimitExceeded(f"it imports over {limits.MAX_IMPORTS:,} names")
        return self.imports.setdefault(name, name)


class PickleMachine:
    """Runs the opcodes of one pickle, building inert values in place of objects."""

    def __init__(self, cursor: Cursor, ledger: ImportTracker) -> None:
        self.cursor = cursor
        self.ledger = ledger
        self.calls: list[InertCall] = []  # every call, even those that the result drops
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.frame_end = 0

    def run(self) -> Any:
        """Read one pickle, and leave the cursor after it."""
        cursor, spend = self.cursor, self.ledger.opcodes.spend
        while True:
            start, frame_end = cursor.position, self.frame_end
            opcode = cursor.take(1)
            spend(4 if opcode in _COSTLY_OPCODES else 1)
            if make := _PUSH_OPCODES.get(opcode):
                self.stack.append(value := make(self))
                if isinstance(value, GlobalName):
                    self.ledger.pushed[value] += 1
            elif action := _OTHER_OPCODES.get(opcode):
                action(self)
            elif opcode == STOP:
                if self.marks or len(self.stack) != 1 or cursor.position < frame_end:
                    raise Unreadable(f"its pickle stops unfinished at byte {start:,}")
                return self.stack.pop()
            else:
                raise Unreadable(f"byte {start:,} of its pickle, 0x{opcode.hex()}, is no opcode")
            if start < frame_end < cursor.position:  # unpicklers disagree on what follows
                raise Unreadable(f"the opcode at byte {start:,} runs over the end of its frame")

    def top(self) -> Any:
        if len(self.stack) <= (self.marks[-1] if self.marks else 0):
            raise Unreadable("its pickle takes a value from an empty stack")
        return self.stack[-1]

    def pop(self) -> Any:
        self.top()
        return self.stack.pop()

    def pop_several(self, count: int) -> list[Any]:
        return [self.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        if not self.marks:
            raise Unreadable("its pickle closes a group that it has not opened")
        mark = self.marks.pop()
        values, self.stack[mark:] = self.stack[mark:], ()
        return values

    def discard(self) -> None:
        if self.marks and self.marks[-1] == len(self.stack):
            self.marks.pop()
        else:
            self.pop()

    def put(self, index: int) -> None:
        if not 0 <= index < limits.MAX_OPCODES:
            raise LimitExceeded(f"it has a memo index outside 0 to {limits.MAX_OPCODES:,}")
        self.memo[index] = self.top()

    def get(self, index: int) -> Any:
        if index not in self.memo:
            raise Unreadable("its pickle recalls a value that it has not stored")
        return self.memo[index]

    def protocol(self) -> None:
        if (number := self.cursor.integer(1)) > 5:
            raise Unreadable(f"it uses pickle protocol {number}, and the newest known is 5")

    def frame(self) -> None:
        inside = self.cursor.position <= self.frame_end
        length = self.cursor.integer(8)
        if inside or length > self.cursor.left:
            raise Unreadable("it is cut short, or a frame of its pickle has a wrong length")
        self.frame_end = self.cursor.position + length

    def read_global(self) -> GlobalName:
        return self.ledger.name(decode_text(self.cursor.line()), decode_text(self.cursor.line()))

    def read_instance(self) -> InertCall:
        name = self.read_global()
        self.ledger.pushed[name] += 1
        return self.instance(name, *self.pop_marked())

    def extension(self, size: int) -> GlobalName:
        return self.ledger.name(EXTENSION, str(self.cursor.integer(size)))

    def call(self, callee: Any, args: Any, keywords: Any = ABSENT) -> InertCall:
        if not isinstance(callee, GlobalName | InertCall):
            raise Unreadable("its pickle calls a plain value")
        if isinstance(callee, GlobalName):
            self.ledger.called[callee] += 1
        if not isinstance(args, tuple) or not (
            keywords is ABSENT or isinstance(keywords, PickleDict)
        ):
            raise Unreadable("its pickle makes a call whose arguments are not a tuple")
        return self.log_call(InertCall(callee, args, None if keywords is ABSENT else keywords))

    def instance(self, callee: Any = None, *args: Any) -> InertCall:
        return self.call(callee, args)

    def log_call(self, call: InertCall) -> InertCall:
        self.calls.append(call)
        return call

    def build(self) -> None:
        state = self.pop()
        target = self.top()
        if not isinstance(target, InertCall) or target.state is not ABSENT:
            raise Unreadable("it sets the state of something that is not a new object")
        target.state = state

    def set_items(self, flat: list[Any]) -> None:
        target = self.top()
        if isinstance(target, InertCall):
            target.entries = target.entries or PickleDict()
            target = target.entries
        if not isinstance(target, PickleDict):
            raise Unreadable("it sets an item of something that is not a dictionary")
        target.flat += _check_pairs(flat)

    def append(self, values: list[Any], container_type: type = list) -> None:
        target = self.top()
        if isinstance(target, InertCall):
            target.items = target.items or []
            target = target.items
        elif not isinstance(target, container_type):
            raise Unreadable("it adds an item to something that is not a list or a set")
        (target.members if isinstance(target, PickleSet) else target).extend(values)


def _check_pairs(flat: list[Any]) -> list[Any]:
    if len(flat) % 2:
        raise Unreadable("it has a dictionary with a key but no value")
    return flat


def _parse_int(line: bytes) -> int:
    """Parse the argument of INT, with which protocol 0 also writes False (00) and True (01)."""
    return line == b"01" if line in (b"00", b"01") else parse_decimal(line)


def _out_of_band(_: PickleMachine) -> None:
    raise Unreadable("its buffers were saved apart from it", "Save it without a buffer_callback.")


# Opcodes that push one value. The comments give their names in `pickletools`.
_PUSH_OPCODES: dict[bytes, Callable[[PickleMachine], Any]] = {
    b"N": lambda m: None,
    b"\x88": lambda m: True,
    b"\x89": lambda m: False,
    b"I": lambda m: _parse_int(m.cursor.line()),  # INT
    b"L": lambda m: parse_decimal(m.cursor.line().removesuffix(b"L")),  # LONG
    b"K": lambda m: m.cursor.take(1)[0],  # BININT1
    b"M": lambda m: m.cursor.integer(2),  # BININT2
    b"J": lambda m: m.cursor.integer(4, signed=True),  # BININT
    b"\x8a": lambda m: m.cursor.long(1),  # LONG1
    b"\x8b": lambda m: m.cursor.long(4),  # LONG4
    b"F": lambda m: parse_float(m.cursor.line()),  # FLOAT
    b"G": lambda m: struct.unpack(">d", m.cursor.take(8))[0],  # BINFLOAT
    b"S": lambda m: decode_py2_literal(m.cursor.line()),  # STRING
    b"U": lambda m: decode_py2_string(m.cursor.take_sized(1)),  # SHORT_BINSTRING
    b"T": lambda m: decode_py2_string(m.cursor.take_sized(4, signed=True)),  # BINSTRING
    b"V": lambda m: decode_text(m.cursor.line(), "raw-unicode-escape"),  # UNICODE
    b"\x8c": lambda m: decode_text(m.cursor.take_sized(1)),  # SHORT_BINUNICODE
    b"X": lambda m: decode_text(m.cursor.take_sized(4)),  # BINUNICODE
    b"\x8d": lambda m: decode_text(m.cursor.take_sized(8)),  # BINUNICODE8
    b"C": lambda m: m.cursor.take_sized(1),  # SHORT_BINBYTES
    b"B": lambda m: m.cursor.take_sized(4),  # BINBYTES
    b"\x8e": lambda m: m.cursor.take_sized(8),  # BINBYTES8
    b"\x96": lambda m: bytearray(m.cursor.take_sized(8)),  # BYTEARRAY8
    b")": lambda m: (),
    b"\x85": lambda m: (m.pop(),),  # TUPLE1
    b"\x86": lambda m: tuple(m.pop_several(2)),  # TUPLE2
    b"\x87": lambda m: tuple(m.pop_several(3)),  # TUPLE3
    b"t": lambda m: tuple(m.pop_marked()),  # TUPLE
    b"]": lambda m: [],
    b"l": PickleMachine.pop_marked,  # LIST
    b"}": lambda m: PickleDict(),
    b"d": lambda m: PickleDict(_check_pairs(m.pop_marked())),  # DICT
    b"\x8f": lambda m: PickleSet("set", []),
    b"\x91": lambda m: PickleSet("frozenset", m.pop_marked()),
    b"2": PickleMachine.top,  # DUP
    b"g": lambda m: m.get(parse_decimal(m.cursor.line())),  # GET
    b"h": lambda m: m.get(m.cursor.take(1)[0]),  # BINGET
    b"j": lambda m: m.get(m.cursor.integer(4)),  # LONG_BINGET
    b"c": PickleMachine.read_global,  # GLOBAL
    b"\x93": lambda m: m.ledger.name(*m.pop_several(2)),  # STACK_GLOBAL
    b"\x82": lambda m: m.extension(1),  # EXT1
    b"\x83": lambda m: m.extension(2),  # EXT2
    b"\x84": lambda m: m.extension(4),  # EXT4
    b"R": lambda m: m.call(*m.pop_several(2)),  # REDUCE
    b"\x81": lambda m: m.call(*m.pop_several(2)),  # NEWOBJ
    b"\x92": lambda m: m.call(*m.pop_several(3)),  # NEWOBJ_EX
    b"i": PickleMachine.read_instance,  # INST
    b"o": lambda m: m.instance(*m.pop_marked()),  # OBJ
    b"P": lambda m: m.log_call(InertCall(None, (decode_text(m.cursor.line()),))),  # PERSID
    b"Q": lambda m: m.log_call(InertCall(None, (m.pop(),))),  # BINPERSID
}
_OTHER_OPCODES: dict[bytes, Callable[[PickleMachine], object]] = {
    b"\x80": PickleMachine.protocol,
    b"\x95": PickleMachine.frame,
    b"(": lambda m: m.marks.append(len(m.stack)),  # MARK
    b"0": PickleMachine.discard,  # POP
    b"1": PickleMachine.pop_marked,  # POP_MARK
    b"p": lambda m: m.put(parse_decimal(m.cursor.line())),  # PUT
    b"q": lambda m: m.put(m.cursor.take(1)[0]),  # BINPUT
    b"r": lambda m: m.put(m.cursor.integer(4)),  # LONG_BINPUT
    b"\x94": lambda m: m.put(len(m.memo)),  # MEMOIZE
    b"a": lambda m: m.append([m.pop()]),  # APPEND
    b"e": lambda m: m.append(m.pop_marked()),  # APPENDS
    b"\x90": lambda m: m.append(m.pop_marked(), PickleSet),  # ADDITEMS
    b"s": lambda m: m.set_items(m.pop_several(2)),  # SETITEM
    b"u": lambda m: m.set_items(m.pop_marked()),  # SETITEMS
    b"b": PickleMachine.build,
    b"\x97": _out_of_band,  # NEXT_BUFFER
    b"\x98": PickleMachine.top,  # READONLY_BUFFER
}
