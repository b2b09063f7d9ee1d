"""The figures of tasks. The tests compare them with scikit-learn's, SciPy's and seqeval's."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from pretrainer.tokenization.word_boundaries import HAN

MAX_CONFUSED = 100  # classes
_CHUNKED = re.compile(r"([BIMESLU])(?:[-_](.*))?", re.DOTALL)


def _scores(right: int, given: int, true: int) -> dict[str, float]:
    return {
        "precision": right / max(given, 1),
        "recall": right / max(true, 1),
        "f1": 2 * right / max(given + true, 1),
    }


def set_scores(
    given: Iterable[tuple[Hashable, str]], true: Iterable[tuple[Hashable, str]]
) -> dict[str, Any]:
    """Compare two sets of (where, label): over all, as a mean over the labels, and for each."""
    given, true = set(given), set(true)
    counts = [Counter(label for _, label in found) for found in (given & true, given, true)]
    each = {
        label: _scores(*(count[label] for count in counts)) | {"support": counts[2][label]}
        for label in sorted(counts[1] | counts[2])
    }
    macro = float(np.mean([scores["f1"] for scores in each.values()] or [0.0]))
    return _scores(*(count.total() for count in counts)) | {"macro_f1": macro, "by_label": each}


def class_scores(
    given: Sequence[str], true: Sequence[str], labels: Sequence[str]
) -> dict[str, Any]:
    """The confusion matrix has a row for each predicted class, in the order of `labels`."""
    found, count = set_scores(enumerate(given), enumerate(true)), len(true)
    said, had = Counter(given), Counter(true)
    spreads = [count**2 - sum(n**2 for n in counts.values()) for counts in (said, had)]
    excess = round(found["f1"] * count) * count - sum(n * had[label] for label, n in said.items())
    scores = {"acc": found["f1"], "macro_f1": found["macro_f1"]}
    scores["mcc"] = excess / ((spreads[0] * spreads[1]) ** 0.5 or 1.0)
    scores["by_label"] = {x: found["by_label"][x] for x in labels if x in found["by_label"]}
    if len(labels) <= MAX_CONFUSED:
        pairs = Counter(zip(given, true, strict=True))
        scores["confusion"] = [[pairs[row, column] for column in labels] for row in labels]
    return scores


def _ranks(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """It is 0 where one side is constant."""
    first, second = first - first.mean(), second - second.mean()
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / spread) if spread > 1e-20 else 0.0


def correlations(given: Sequence[float], true: Sequence[float]) -> dict[str, float]:
    sides = np.array([given, true], np.float64)
    return {"spearman": _correlation(*map(_ranks, sides)), "pearson": _correlation(*sides)}


def chunked(tags: Sequence[str]) -> bool:
    """Say whether these mark spans. Among parts of speech, a bare M or S does not."""
    marks = [_CHUNKED.fullmatch(tag) for tag in tags if tag != "O"]
    return bool(marks) and (all(marks) or any(x and x[1] in "BI" and x[2] for x in marks))


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each (start, stop, kind) of IOB1, IOB2, IOBES, BILOU or BMES, as conlleval would."""
    found: list[tuple[int, int, str]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        if not (parts := _CHUNKED.fullmatch(tag)):
            open_kind = None
            continue
        kind = parts[2] or "_"
        start = found.pop()[0] if kind == open_kind and parts[1] not in "BSU" else place
        found.append((start, place + 1, kind))
        open_kind = None if parts[1] in "ESLU" else kind
    return found


def _characters(text: str) -> list[str]:
    """CMRC's units: no case, punctuation or blanks."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return [char for char in plain if unicodedata.category(char)[0] not in "PZC"]


def _words(text: str) -> list[str]:
    """SQuAD's units: no case, ASCII punctuation or articles."""
    bare = "".join(char for char in text.lower() if char not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _against(given: str, reference: str) -> tuple[float, float]:
    if re.search(f"[{HAN}]", given + reference):
        ours, theirs = _characters(given), _characters(reference)
        common = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match().size
    else:
        ours, theirs = _words(given), _words(reference)
        common = (Counter(ours) & Counter(theirs)).total()
    return float(ours == theirs), 2 * common / len(ours + theirs) if ours or theirs else 1.0


def answer_scores(given: str, references: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1, each at its best reference."""
    exact, overlap = zip(*(_against(given, reference) for reference in references), strict=True)
    return max(exact), max(overlap)
