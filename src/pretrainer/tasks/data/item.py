"""One record of a task, and the functions that validate its values."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrainer.core.errors import BadRecord
from pretrainer.data.io.text_stream import find_damage
from pretrainer.data.readers.tabular import formula_error, normalize_label


class Item(NamedTuple):
    """One record of a task: the texts to tokenize, and JSON metadata in `facts`.

    `facts["labels"]` holds the classes. Items with the same `facts["group"]` stay in one fold.
    So do those that share the id of a query or of a passage in `facts["pair"]`.
    """

    place: str
    texts: Sequence[str]
    facts: dict[str, Any]
    target: str | None = None  # the text that a decoder should generate

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) + len(self.target or "")


def require_text(value: Any, name: str, *, blank: bool = False) -> str:
    """Return a value as a string, or raise `BadRecord`. `blank` allows a missing or empty value."""
    if value is None:
        if blank:
            return ""
        raise BadRecord("missing field", f"{name} is missing. Add it")
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    if not is_scalar or not (blank or str(value).strip()):
        raise BadRecord("not text", f"expected text in {name}, not {value!r:.40}. Correct it")
    if damage := find_damage(str(value)):
        problem = f"{name} holds {damage[0]!a}, which is not a character. Remove it"
        raise BadRecord("undecodable", problem)
    return str(value)


def require_label(value: Any) -> str:
    """Return a normalized label, or raise `BadRecord` if it is missing or a spreadsheet error."""
    if (normalized := normalize_label(value)) is None:
        raise BadRecord("no label", "the record needs one label. Give it one")
    if problem := formula_error(normalized):
        raise BadRecord("no label", problem)
    return require_text(normalized, "the label")


def parse_list(value: Any, separator: str | None = None) -> list[Any]:
    """Return a list as it is, or split a cell into entries. Brackets around them are optional."""
    if isinstance(value, list):
        return value
    cell = "" if value is None else str(value).strip()
    if separator and (inner := re.fullmatch(r"\[(.*)\]", cell)):
        return [entry.strip(" '\"") for entry in inner[1].split(separator) if entry.strip()]
    return [entry for entry in cell.split(separator) if entry.strip()]
