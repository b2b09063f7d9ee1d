"""Converting a resolved pickle to a tree of JSON values, and its tensors to a flat mapping.

Types that JSON lacks get tags such as {"$tuple": [...]}, which docs/guides/pickles.md describes.
"""

import base64
import math
from collections.abc import Iterable
from typing import Any

from pretrainer.core.safetensors_header import METADATA_KEY
from pretrainer.pickles import limits
from pretrainer.pickles.allowlist import resolved
from pretrainer.pickles.limits import Budget, LimitExceeded, Unreadable, quoted
from pretrainer.pickles.values import (
    ABSENT,
    Device,
    GlobalName,
    InertCall,
    PickleDict,
    PickleSet,
    TensorView,
)

ROOT_KEY = "tensor"  # the key of a tensor that is the whole file
MAX_REPEAT_CHARS = 4 * 2**20  # characters of JSON spent on writing shared values out again
Path = tuple[str, ...]


def _encode_float(value: float) -> Any:
    return value if math.isfinite(value) else {"$float": str(value)}


def _path_part(key: Any, index: int) -> str:
    """Return the path component for a dict key: the key if it is a scalar, or else its index."""
    key = resolved(key)
    return str(key) if key is None or isinstance(key, str | int | float) else f"#{index}"


class Tree:
    """A pickle's content: `value` is its JSON form, and `tensors` holds its tensors by path."""

    def __init__(self, root: Any, size: int) -> None:
        """Convert `root`. The file's `size` in bytes limits how large the result may grow."""
        self.tensors: dict[str, TensorView] = {}
        self.ties: dict[str, str] = {}  # from a tied tensor's key to its first key
        self.renamed: dict[str, str] = {}  # from a key to its path, if that was taken or invalid
        limit = limits.MAX_GROWTH * size
        message = "its {} would grow to over {{:,}} bytes"
        self._json_budget = Budget(limit + limits.VALUE_ALLOWANCE, message.format("values"))
        self._tensor_budget = Budget(limit + limits.TENSOR_ALLOWANCE, message.format("tensors"))
        self._first_keys: dict[tuple[Any, ...], str] = {}
        self._visits: dict[int, tuple[Path, float]] = {}  # the first path, and the cost of a repeat
        self._repeat_budget = float(MAX_REPEAT_CHARS)
        self._references = 0
        self._repeating = False
        self.value = self._encode(root, ())

    def _encode(self, value: Any, path: Path, depth: int = 0) -> Any:
        if depth > limits.MAX_DEPTH:
            raise LimitExceeded(f"it nests values over {limits.MAX_DEPTH} deep")
        value = resolved(value)
        self._json_budget.spend(8 + 2 * depth)  # about its indentation and punctuation
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | int):
            length = len(value) if isinstance(value, str) else value.bit_length() // 3
            self._json_budget.spend(length)
            return value
        if isinstance(value, float):
            return _encode_float(value)
        if isinstance(value, complex):
            return {"$complex": [_encode_float(value.real), _encode_float(value.imag)]}
        if isinstance(value, bytes | bytearray):
            self._json_budget.spend(len(value) * 4 // 3)
            return {f"${type(value).__name__}": base64.b64encode(value).decode()}
        if isinstance(value, GlobalName):
            return {"$name": self._encode(str(value), path)}
        if isinstance(value, Device):
            return {"$device": self._encode(value.name, path)}
        if isinstance(value, TensorView):
            return self._encode_tensor(value, path, depth + 1)
        return self._encode_shared(value, path, depth + 1)

    def _encode_shared(self, value: Any, path: Path, depth: int) -> Any:
        """Encode a container in full, or as a `$ref` if it is cyclic or repeats too much."""
        if self._repeating or (isinstance(value, tuple) and not value):
            return self._encode_container(value, path, depth)
        if id(value) not in self._visits:
            self._visits[id(value)] = path, math.inf
            left = self._json_budget.left
            references = self._references
            tree = self._encode_container(value, path, depth)
            if references == self._references:
                self._visits[id(value)] = path, left - self._json_budget.left
            return tree
        first, cost = self._visits[id(value)]
        if cost > self._repeat_budget:
            self._references += 1
            return {"$ref": self._join_path(first)}
        self._repeat_budget -= cost
        self._repeating = True
        tree = self._encode_container(value, path, depth)
        self._repeating = False
        return tree

    def _join_path(self, path: Path) -> str:
        self._json_budget.spend(len(path) + sum(map(len, path)))
        return "/".join(path)

    def _encode_items(self, values: Iterable[Any], path: Path, depth: int) -> list[Any]:
        return [self._encode(x, (*path, str(index)), depth) for index, x in enumerate(values)]

    def _encode_container(self, value: Any, path: Path, depth: int) -> Any:
        if isinstance(value, list):
            return self._encode_items(value, path, depth)
        if isinstance(value, tuple):
            return {"$tuple": self._encode_items(value, path, depth)}
        if isinstance(value, PickleSet):
            return {f"${value.kind}": self._encode_items(value.members, path, depth)}
        if isinstance(value, PickleDict):
            tree = self._encode_dict(value, path, depth)
            return tree | self._encode_state("$state", value.state, path, depth)
        return self._encode_call(value, path, depth)

    def _encode_dict(self, mapping: PickleDict, path: Path, depth: int) -> dict[str, Any]:
        pairs = []
        seen = set()
        for index, (key, value) in enumerate(mapping.pairs):
            item_path = (*path, _path_part(key, index))
            key = self._encode(key, (*item_path, "key"), depth)
            if isinstance(key, str | int):
                if (type(key), item_path[-1]) in seen:
                    raise Unreadable(f"it sets the key {quoted(self._join_path(item_path))} twice")
                seen.add((type(key), item_path[-1]))
            pairs.append([key, self._encode(value, item_path, depth)])
        plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs)
        return dict(map(tuple, pairs)) if plain else {"$dict": pairs}

    def _encode_state(self, tag: str, state: Any, path: Path, depth: int) -> dict[str, Any]:
        if state is ABSENT:
            return {}
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], PickleDict):
            # The state is (attributes, slots). Both take the object's own path.
            return {tag: {"$tuple": [self._encode(part, path, depth) for part in state]}}
        return {tag: self._encode(state, path, depth)}

    def _encode_call(self, call: InertCall, path: Path, depth: int) -> dict[str, Any]:
        callee = resolved(call.callee)
        callee = str(callee) if isinstance(callee, GlobalName) else callee
        tree = {"$object": self._encode(callee, (*path, "object"), depth)}
        if call.args:
            tree["args"] = self._encode_items(call.args, (*path, "args"), depth)
        if call.keywords and call.keywords.flat:
            tree["keywords"] = self._encode_dict(call.keywords, (*path, "keywords"), depth)
        if call.items:
            tree["items"] = self._encode_items(call.items, path, depth)
        if call.entries:
            tree["entries"] = self._encode_dict(call.entries, path, depth)
        return tree | self._encode_state("state", call.state, path, depth)

    def _unique_key(self, path: Path) -> str:
        path_key = self._join_path(path) if path else ROOT_KEY
        key = path_key.encode(errors="backslashreplace").decode()
        while key in self.tensors or key == METADATA_KEY:
            key += f"~{len(self.tensors)}"
            self._json_budget.spend(len(key))
        if key != path_key:
            self.renamed[key] = path_key
        return key

    def _encode_tensor(self, tensor: TensorView, path: Path, depth: int) -> dict[str, Any]:
        key = self._unique_key(path)
        self._tensor_budget.spend(tensor.size)
        self._json_budget.spend(200 + len(key) + len(tensor.kind) + 24 * len(tensor.shape))
        self.tensors[key] = tensor
        if tensor.size:
            first = self._first_keys.setdefault(tensor.identity, key)
            if first != key:
                self.ties[key] = first
        tree = {"$tensor": key, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
        if tensor.kind != "tensor":
            tree["kind"] = tensor.kind
        if tensor.device != "cpu":
            tree["device"] = tensor.device
        return tree | self._encode_state("state", tensor.state, path, depth)
