"""The stage that masks a document's text, fields and detail."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from pretrainer.curation.document import Document, Stage
from pretrainer.curation.filters.masking.account_numbers import (
    find_cards,
    find_ibans,
    find_national_ids,
)
from pretrainer.curation.filters.masking.credentials import find_credentials
from pretrainer.curation.filters.masking.emails import find_emails
from pretrainer.curation.filters.masking.finding import Finding
from pretrainer.curation.filters.masking.ip_addresses import find_ipv4, find_ipv6
from pretrainer.curation.filters.masking.phones import find_phones

MIN_CHARS = 6  # nothing shorter is masked
# Full-width characters, and typographic spaces and hyphens, are searched in their ASCII form.
_FULL_WIDTH = [code for code in range(0xFF01, 0xFF5F) if chr(code) not in "，；？！"]
_ASCII_FORMS = {code: code - 0xFEE0 for code in _FULL_WIDTH}
_ASCII_FORMS |= dict.fromkeys(map(ord, "\xa0\u2009\u202f\u3000"), ord(" "))
_ASCII_FORMS |= dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013"), ord("-"))
_HAS_ASCII_FORM = re.compile(f"[{''.join(map(chr, _ASCII_FORMS))}]")
# Seven digits close together, or four with full stops, and all digits that follow closely.
_DIGITS = re.compile(
    r"[0-9](?:(?:[ ()./-]{0,3}+[0-9]){6}|[0-9]{0,2}+(?:\.[0-9]{1,3}+){3})(?:[^0-9]{0,40}+[0-9])*+"
)
_MAX_LEAD = 24  # the characters of a value before its run of digits, as in `GB82 WEST `
_MAX_TRAIL = 24
_NUMBER_FINDERS = (find_ibans, find_national_ids, find_cards, find_ipv4, find_phones)


def _find_all(text: str) -> Iterator[Finding]:
    yield from find_credentials(text)
    yield from find_emails(text)
    yield from find_ipv6(text)
    for digits in _DIGITS.finditer(text):
        start, end = max(0, digits.start() - _MAX_LEAD), digits.end() + _MAX_TRAIL
        for find in _NUMBER_FINDERS:
            yield from find(text, start, end)


def mask_text(text: str, counts: Counter[str], label: str = "") -> str:
    """Return `text` with stand-ins, and add the number of each kind to `counts`.

    `label` is context, such as the name of the field that holds the text.
    """
    if len(text) < MIN_CHARS:
        return text
    position = len(label)
    text = searched = label + text
    if not text.isascii():
        searched = _HAS_ASCII_FORM.sub(lambda match: match[0].translate(_ASCII_FORMS), text)
    pieces = []
    # Of two findings that overlap, the first wins, and then the longer.
    for start, end, kind, stand_in in sorted(_find_all(searched), key=lambda x: (x.start, -x.end)):
        if start >= position:
            pieces += [text[position:start], stand_in]
            position = end
            if text[start:end] != stand_in:
                counts[kind] += 1
    return "".join([*pieces, text[position:]])


@lru_cache(maxsize=2**12)
def _mask_key(key: str) -> str:
    return mask_text(key, Counter())


def _mask_mapping(mapping: dict[Any, Any], counts: Counter[str]) -> dict[Any, Any]:
    """Mask the values and the keys, which may be data too. Keys that become equal are numbered."""
    masked = {}
    repeats: Counter[str] = Counter()
    for key, item in mapping.items():
        name = key
        if isinstance(key, str) and _mask_key(key) != key:
            name = stand_in = mask_text(key, counts)
            while name in masked or name in mapping:
                repeats[stand_in] += 1
                name = f"{stand_in} ({repeats[stand_in] + 1})"
        masked[name] = _mask_value(item, counts, key)
    return masked


def _mask_value(value: Any, counts: Counter[str], name: object) -> Any:
    if isinstance(value, str):
        return mask_text(value, counts, f"{name}: ")
    if isinstance(value, dict):
        return _mask_mapping(value, counts)
    if isinstance(value, list):
        return [_mask_value(item, counts, name) for item in value]
    if isinstance(value, tuple):  # an entry of an Arrow map
        return tuple(_mask_value(item, counts, name) for item in value)
    return value


class Masking(Stage):
    """Replaces personal data and keys with stand-ins. It removes no document."""

    title = "Masking"

    def __init__(self) -> None:
        self.rules = {}

    def __call__(self, documents: Sequence[Document]) -> None:
        for document in documents:
            counts: Counter[str] = Counter()
            document.text = mask_text(document.text, counts)
            document.fields = _mask_value(document.fields, counts, "")
            if document.detail:
                document.detail = mask_text(document.detail, Counter())
            document.masked = dict(sorted(counts.items())) or None
