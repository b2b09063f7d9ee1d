"""Telling a file's classes from the slips and the blanks among its labels."""

import re
import unicodedata
from collections.abc import Mapping

from pretrainer.core.errors import UserError

# Not NA or none, which are often classes.
_BLANKS = ("n/a", "nan", "null", "<na>", "\\n")
_HEADERS = ("label", "labels", "gold_label")


def _plain(label: str) -> str:
    return re.sub(r"(?<=[^\W\d]{3})\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _doubt(label: str, among_numbers: bool) -> str | None:
    if re.fullmatch(r"-?\d*\.\d+|\d+(, ?\d+)+", label):
        return "looks like a score or a list, not one class. Name another data.label_field"
    if label.casefold() in _BLANKS:
        return "looks like a missing value. Correct or remove its rows"
    if label.casefold() in _HEADERS:
        return "looks like a header. Remove its row"
    if among_numbers and not _is_number(label):
        return "is no number, as the others are. Correct it"
    return None


def _is_number(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def require_classes(places: Mapping[str, str], key: str) -> None:
    """`places` has each label with the place where it first stands. `key` can list them instead."""
    among_numbers = 2 * sum(map(_is_number, places)) > len(places)
    spellings: dict[str, str] = {}
    for label, place in places.items():
        if (other := spellings.setdefault(_plain(label), label)) != label:
            alike = unicodedata.normalize("NFC", label) == unicodedata.normalize("NFC", other)
            shown = ascii if alike else repr
            raise UserError(
                f"{place}: the label {shown(label)} is {shown(other)} in {places[other]}. Spell "
                f"them alike, or list both in {key}."
            )
        if doubt := _doubt(label, among_numbers):
            raise UserError(
                f"{place}: the label {label!r:.60} {doubt}, or list the classes in {key}."
            )
