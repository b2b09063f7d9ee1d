"""Comparing a reply with a reference, in any script."""

import re
import unicodedata
from collections import Counter


def normalized(text: str) -> str:
    """Drop case, width, punctuation, white space and English articles."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
    return "".join(re.sub(r"\b(a|an|the)\b", " ", kept).split()) or "".join(text.split())


def character_f1(reply: str, reference: str) -> float:
    ours, theirs = Counter(normalized(reply)), Counter(normalized(reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())
