"""One record of a task, and the checks on its values."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrainer.core.errors import BadRecord
from pretrainer.data.io.text_stream import find_damage
from pretrainer.data.readers.tabular import formula_error, spelt_label

_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,000 could be a thousand


class Item(NamedTuple):
    """`facts` is JSON. Its `labels` are the classes, and its `group` stays in one fold."""

    place: str
    texts: Sequence[str]
    facts: dict[str, Any]
    target: str | None = None  # what a decoder is to write

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) + len(self.target or "")


def text(value: Any, name: str, *, blank: bool = False) -> str:
    if value is None:
        if blank:
            return ""
        raise BadRecord("missing field", f"{name} is missing. Add it")
    plain = isinstance(value, str | int | float) and not isinstance(value, bool)
    if not plain or not (blank or str(value).strip()):
        raise BadRecord("not text", f"expected text in {name}, not {value!r:.40}. Correct it")
    if damage := find_damage(str(value)):
        problem = f"{name} holds {damage[0]!a}, which is not a character. Remove it"
        raise BadRecord("undecodable", problem)
    return str(value)


def label(value: Any) -> str:
    if (spelt := spelt_label(value)) is None:
        raise BadRecord("no label", "the record needs one label. Give it one")
    if problem := formula_error(spelt):
        raise BadRecord("no label", problem)
    return text(spelt, "the label")


def number(value: Any, name: str) -> float:
    """A spreadsheet may have written it with a decimal comma."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and math.isfinite(found := float(value)):
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord("not a number", f"expected a number in {name}, not {value!r:.40}. Correct it")


def listed(value: Any, separator: str | None = None) -> list[Any]:
    """Return a JSON list as it is, and a cell's entries, with or without brackets around them."""
    if isinstance(value, list):
        return value
    cell = "" if value is None else str(value).strip()
    if separator and (inner := re.fullmatch(r"\[(.*)\]", cell)):
        return [entry.strip(" '\"") for entry in inner[1].split(separator) if entry.strip()]
    return [entry for entry in cell.split(separator) if entry.strip()]
