"""Checks a dataset's labels for misspellings, missing values and stray headers."""

import re
import unicodedata
from collections.abc import Mapping

from pretrainer.core.errors import UserError

# "NA" and "none" are not listed, since they are often real classes.
_BLANKS = ("n/a", "nan", "null", "<na>", "\\n")
_HEADERS = ("label", "labels", "gold_label")


def _canonical(label: str) -> str:
    """Fold case, Unicode variants and a trailing period, so that near-duplicates compare equal."""
    return re.sub(r"(?<=[^\W\d]{3})\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _find_problem(label: str, among_numbers: bool) -> str | None:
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
    """Raise an error if a label looks like a mistake.

    `places` maps each label to where it first occurs. `key` is the config key with which the user
    can list the classes instead.
    """
    among_numbers = 2 * sum(map(_is_number, places)) > len(places)
    spellings: dict[str, str] = {}
    for label, place in places.items():
        if (other := spellings.setdefault(_canonical(label), label)) != label:
            alike = unicodedata.normalize("NFC", label) == unicodedata.normalize("NFC", other)
            shown = ascii if alike else repr
            raise UserError(
                f"{place}: the label {shown(label)} is {shown(other)} in {places[other]}. Spell "
                f"them alike, or list both in {key}."
            )
        if problem := _find_problem(label, among_numbers):
            raise UserError(
                f"{place}: the label {label!r:.60} {problem}, or list the classes in {key}."
            )
