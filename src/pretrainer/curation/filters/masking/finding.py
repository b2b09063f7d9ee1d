"""A value to mask, and the context that decides whether an ambiguous value is one."""

import re
from typing import NamedTuple

CONTEXT_CHARS = 40


class Finding(NamedTuple):
    """A span of a text, and the stand-in that replaces it."""

    start: int
    end: int
    kind: str
    stand_in: str


def text_before(match: re.Match[str]) -> str:
    """Return the few words before a match."""
    return match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]


def text_after(match: re.Match[str]) -> str:
    """Return the few words after a match."""
    return match.string[match.end() : match.end() + CONTEXT_CHARS]
