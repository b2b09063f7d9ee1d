"""Plants near-duplicates of known similarity among texts, in English or Chinese.

The similarity is the exact Jaccard similarity of 5-grams: of words between spaces, or of characters
in Chinese and Japanese. It is computed with plain sets, and shares no code with Pretrainer.
"""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

SHINGLE = 5
EDITS = ("scattered", "passage", "footer", "truncated")
_UNSPACED = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")


class Planted(NamedTuple):
    """An edited copy of `texts[original]`."""

    text: str
    original: int
    similarity: float
    edit: str


def _units(text: str, by_character: bool) -> list[str]:
    """Split `text` into words or characters, each with the white space that follows it."""
    return re.findall(r"\S\s*" if by_character else r"\S+\s*", text)


def _is_unspaced(text: str) -> bool:
    return len(_UNSPACED.findall(text)) > len(text.split())


def shingles(text: str, by_character: bool | None = None) -> set[tuple[str, ...]]:
    if by_character is None:
        by_character = _is_unspaced(text)
    units = list("".join(text.split())) if by_character else text.split()
    return set(zip(*(units[start:] for start in range(SHINGLE)), strict=False))


def jaccard(first: set[tuple[str, ...]], second: set[tuple[str, ...]]) -> float:
    shared = len(first & second)
    return shared / max(len(first) + len(second) - shared, 1)


def _edited(units: list[str], edit: str, amount: int, seed: float) -> str:
    """Return the text with `amount` units changed. A larger amount adds to the same changes."""
    rng = random.Random(seed)
    result = list(units)
    if edit == "truncated":
        return "".join(result[: len(units) - amount])
    if edit == "scattered":
        for _ in range(amount):
            at, other = rng.randrange(len(units)), rng.choice(units)
            result[at] = rng.choice([other, "", other + result[at]])
        return "".join(result)
    at = len(units) if edit == "footer" else rng.randrange(len(units))
    result.insert(at, "".join(rng.choice(units) for _ in range(amount)))
    return "".join(result)


def near_copy(text: str, similarity: float, edit: str, rng: random.Random) -> tuple[str, float]:
    """Edit `text` as far as its similarity stays at `similarity` or more. Return both."""
    by_character = _is_unspaced(text)
    units = _units(text + "\n", by_character)
    original, seed = shingles(text, by_character), rng.random()
    best = (text, 1.0)
    low, high = 0, int(len(units) * (1 / similarity - 1)) + 2
    while units and high - low > 1:
        amount = (low + high) // 2
        copy = _edited(units, edit, amount, seed).rstrip()
        measured = jaccard(original, shingles(copy, by_character))
        if measured >= similarity:
            low, best = amount, (copy, measured)
        else:
            high = amount
    return best


def plant(
    texts: Sequence[str],
    count: int,
    similarities: Sequence[float] = (0.85, 0.9, 0.95),
    seed: int = 0,
) -> list[Planted]:
    """Return edited copies of `count` different texts, or fewer if the texts are too few or short.

    The copies take turns at `similarities` and at `EDITS`. Each is at or just above its target, and
    below 1. Put them after `texts`, so that they are the ones to be removed.
    """
    rng = random.Random(seed)
    planted: list[Planted] = []
    for index in rng.sample(range(len(texts)), len(texts)):
        if len(planted) == count:
            break
        turn, target = divmod(len(planted), len(similarities))
        edit = EDITS[turn % len(EDITS)]
        for attempt in (
            edit,
            "footer",
        ):  # in a short text, only a change at one end is small enough
            copy, similarity = near_copy(texts[index], similarities[target], attempt, rng)
            if similarity < 1:
                planted.append(Planted(copy, index, similarity, attempt))
                break
    return planted
