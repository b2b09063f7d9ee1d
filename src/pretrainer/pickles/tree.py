"""An interpreted pickle as a tree of JSON values, and its tensors by path.

docs/guides/pickles.md describes the tags, such as {"$tuple": [...]}, for whatever JSON lacks.
"""

import base64
import math
from collections.abc import Iterable
from typing import Any

from pretrainer.pickles import limits
from pretrainer.pickles.allowlist import meaning
from pretrainer.pickles.limits import Budget, PastLimit, Unreadable, quoted
from pretrainer.pickles.values import ABSENT, Bag, Device, Name, Record, Table, Tensor

ROOT = "tensor"  # the key of a tensor that is the whole file
REPEATS = 4 * 2**20  # characters of JSON spent on writing shared values out again
_RESERVED = "__metadata__"
Path = tuple[str, ...]


def _number(value: float) -> Any:
    return value if math.isfinite(value) else {"$float": str(value)}


def _step(key: Any, number: int) -> str:
    """Return a dictionary key's part of a path. One that is no text or number gives its place."""
    key = meaning(key)
    return str(key) if key is None or isinstance(key, str | int | float) else f"#{number}"


class Tree:
    def __init__(self, root: Any, size: int) -> None:
        """`size` is that of the file."""
        self.tensors: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}  # to the first key of the same tensor
        self.renamed: dict[str, str] = {}  # keys whose path was taken, or cannot be a key
        grown = "its {} would grow to over {{:,}} bytes"
        self._text = Budget(limits.GROWTH * size + limits.VALUE_ALLOWANCE, grown.format("values"))
        self._data = Budget(limits.GROWTH * size + limits.TENSOR_ALLOWANCE, grown.format("tensors"))
        self._first_keys: dict[tuple[Any, ...], str] = {}
        self._visits: dict[int, tuple[Path, float]] = {}  # the first path, and the cost of a repeat
        self._repeats, self._references, self._repeating = float(REPEATS), 0, False
        self.value = self._encode(root, ())

    def _encode(self, value: Any, path: Path, depth: int = 0) -> Any:
        if depth > limits.DEPTH:
            raise PastLimit(f"it nests values over {limits.DEPTH} deep")
        value = meaning(value)
        self._text.spend(8 + 2 * depth)  # about its indentation and punctuation
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | int):
            self._text.spend(len(value) if isinstance(value, str) else value.bit_length() // 3)
            return value
        if isinstance(value, float):
            return _number(value)
        if isinstance(value, complex):
            return {"$complex": [_number(value.real), _number(value.imag)]}
        if isinstance(value, bytes | bytearray):
            self._text.spend(len(value) * 4 // 3)
            return {f"${type(value).__name__}": base64.b64encode(value).decode()}
        if isinstance(value, Name):
            return {"$name": self._encode(str(value), path)}
        if isinstance(value, Device):
            return {"$device": self._encode(value.name, path)}
        if isinstance(value, Tensor):
            return self._tensor(value, path, depth + 1)
        return self._shared(value, path, depth + 1)

    def _shared(self, value: Any, path: Path, depth: int) -> Any:
        """Write a value out each time it occurs, unless it holds itself or that grows too long."""
        if self._repeating or (isinstance(value, tuple) and not value):
            return self._container(value, path, depth)
        if id(value) not in self._visits:
            self._visits[id(value)] = path, math.inf
            left, references = self._text.left, self._references
            tree = self._container(value, path, depth)
            if references == self._references:
                self._visits[id(value)] = path, left - self._text.left
            return tree
        first, cost = self._visits[id(value)]
        if cost > self._repeats:
            self._references += 1
            return {"$ref": self._joined(first)}
        self._repeats, self._repeating = self._repeats - cost, True
        tree, self._repeating = self._container(value, path, depth), False
        return tree

    def _joined(self, path: Path) -> str:
        self._text.spend(len(path) + sum(map(len, path)))
        return "/".join(path)

    def _each(self, values: Iterable[Any], path: Path, depth: int) -> list[Any]:
        return [self._encode(x, (*path, str(number)), depth) for number, x in enumerate(values)]

    def _container(self, value: Any, path: Path, depth: int) -> Any:
        if isinstance(value, list):
            return self._each(value, path, depth)
        if isinstance(value, tuple):
            return {"$tuple": self._each(value, path, depth)}
        if isinstance(value, Bag):
            return {f"${value.kind}": self._each(value.members, path, depth)}
        if isinstance(value, Table):
            return self._table(value, path, depth) | self._state("$state", value.state, path, depth)
        return self._record(value, path, depth)

    def _table(self, table: Table, path: Path, depth: int) -> dict[str, Any]:
        pairs, seen = [], set()
        for number, (key, value) in enumerate(table.pairs):
            place = (*path, _step(key, number))
            key = self._encode(key, (*place, "key"), depth)
            if isinstance(key, str | int):
                if (type(key), place[-1]) in seen:
                    raise Unreadable(f"it sets the key {quoted(self._joined(place))} twice")
                seen.add((type(key), place[-1]))
            pairs.append([key, self._encode(value, place, depth)])
        plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs)
        return dict(map(tuple, pairs)) if plain else {"$dict": pairs}

    def _state(self, tag: str, state: Any, path: Path, depth: int) -> dict[str, Any]:
        if state is ABSENT:
            return {}
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], Table):
            # Attributes and slots: both sit directly under their object.
            return {tag: {"$tuple": [self._encode(part, path, depth) for part in state]}}
        return {tag: self._encode(state, path, depth)}

    def _record(self, record: Record, path: Path, depth: int) -> dict[str, Any]:
        callee = meaning(record.callee)
        callee = str(callee) if isinstance(callee, Name) else callee
        tree = {"$object": self._encode(callee, (*path, "object"), depth)}
        if record.args:
            tree["args"] = self._each(record.args, (*path, "args"), depth)
        if record.keywords and record.keywords.flat:
            tree["keywords"] = self._table(record.keywords, (*path, "keywords"), depth)
        if record.items:
            tree["items"] = self._each(record.items, path, depth)
        if record.entries:
            tree["entries"] = self._table(record.entries, path, depth)
        return tree | self._state("state", record.state, path, depth)

    def _key(self, path: Path) -> str:
        wanted = self._joined(path) if path else ROOT
        key = wanted.encode(errors="backslashreplace").decode()
        while key in self.tensors or key == _RESERVED:
            key += f"~{len(self.tensors)}"
            self._text.spend(len(key))
        if key != wanted:
            self.renamed[key] = wanted
        return key

    def _tensor(self, tensor: Tensor, path: Path, depth: int) -> dict[str, Any]:
        key = self._key(path)
        self._data.spend(tensor.size)
        self._text.spend(200 + len(key) + len(tensor.kind) + 24 * len(tensor.shape))
        self.tensors[key] = tensor
        if tensor.size and (first := self._first_keys.setdefault(tensor.identity, key)) != key:
            self.ties[key] = first
        tree = {"$tensor": key, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
        tree |= {} if tensor.kind == "tensor" else {"kind": tensor.kind}
        tree |= {} if tensor.device == "cpu" else {"device": tensor.device}
        return tree | self._state("state", tensor.state, path, depth)
