"""Comparing a model's reply with a reference answer, in any writing system."""

import re
import unicodedata
from collections import Counter


def normalize_answer(text: str) -> str:
    """Remove case, full-width forms, punctuation, white space and English articles."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
    return "".join(re.sub(r"\b(a|an|the)\b", " ", kept).split()) or "".join(text.split())


def character_f1(reply: str, reference: str) -> float:
    predicted, true = Counter(normalize_answer(reply)), Counter(normalize_answer(reference))
    return 2 * (predicted & true).total() / max(1, predicted.total() + true.total())
