"""Task metrics. The tests compare them with those of scikit-learn, SciPy and seqeval."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from pretrainer.tokenization.word_boundaries import HAN

MAX_CONFUSION_CLASSES = 100
_SPAN_TAG = re.compile(r"([BIMESLU])(?:[-_](.*))?", re.DOTALL)


def _scores(correct: int, predicted: int, true: int) -> dict[str, float]:
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "f1": 2 * correct / max(predicted + true, 1),
    }


def set_scores(
    predicted: Iterable[tuple[Hashable, str]], true: Iterable[tuple[Hashable, str]]
) -> dict[str, Any]:
    """Compare two sets of (position, label): micro-averaged, macro-averaged and per label."""
    predicted, true = set(predicted), set(true)
    counts = [Counter(label for _, label in items) for items in (predicted & true, predicted, true)]
    by_label = {
        label: _scores(*(count[label] for count in counts)) | {"support": counts[2][label]}
        for label in sorted(counts[1] | counts[2])
    }
    macro = float(np.mean([scores["f1"] for scores in by_label.values()] or [0.0]))
    return _scores(*(count.total() for count in counts)) | {"macro_f1": macro, "by_label": by_label}


def class_scores(
    predicted: Sequence[str], true: Sequence[str], labels: Sequence[str]
) -> dict[str, Any]:
    """Return the accuracy, macro F1, Matthews correlation and per-label scores.

    The confusion matrix has a row for each predicted class, in the order of `labels`.
    """
    overall = set_scores(enumerate(predicted), enumerate(true))
    accuracy = overall["f1"]  # micro F1 equals accuracy when each record has one label
    count = len(true)
    predicted_counts, true_counts = Counter(predicted), Counter(true)
    variances = [
        count**2 - sum(n**2 for n in counts.values()) for counts in (predicted_counts, true_counts)
    ]
    by_chance = sum(n * true_counts[label] for label, n in predicted_counts.items())
    covariance = round(accuracy * count) * count - by_chance
    by_label = overall["by_label"]
    scores = {
        "acc": accuracy,
        "macro_f1": overall["macro_f1"],
        "mcc": covariance / ((variances[0] * variances[1]) ** 0.5 or 1.0),
        "by_label": {label: by_label[label] for label in labels if label in by_label},
    }
    if len(labels) <= MAX_CONFUSION_CLASSES:
        pairs = Counter(zip(predicted, true, strict=True))
        scores["confusion"] = [[pairs[row, column] for column in labels] for row in labels]
    return scores


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of the values, up to a constant. Ties get their average rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    first, second = first - first.mean(), second - second.mean()
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / spread) if spread > 1e-20 else 0.0


def correlations(predicted: Sequence[float], true: Sequence[float]) -> dict[str, float]:
    sides = np.array([predicted, true], np.float64)
    return {"spearman": _correlation(*map(_ranks, sides)), "pearson": _correlation(*sides)}


def marks_spans(tags: Sequence[str]) -> bool:
    """Return whether the tag set marks spans, as BIO does.

    A bare M or S among part-of-speech tags does not count.
    """
    matches = [_SPAN_TAG.fullmatch(tag) for tag in tags if tag != "O"]
    return bool(matches) and (
        all(matches) or any(match and match[1] in "BI" and match[2] for match in matches)
    )


def find_spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return the (start, stop, label) of each span, as conlleval finds them.

    The tags may be IOB1, IOB2, IOBES, BILOU or BMES.
    """
    spans: list[tuple[int, int, str]] = []
    open_label = None
    for index, tag in enumerate(tags):
        if not (match := _SPAN_TAG.fullmatch(tag)):
            open_label = None
            continue
        label = match[2] or "_"
        start = spans.pop()[0] if label == open_label and match[1] not in "BSU" else index
        spans.append((start, index + 1, label))
        open_label = None if match[1] in "ESLU" else label
    return spans


def _characters(text: str) -> list[str]:
    """Split a text as CMRC does: into characters, without case, punctuation or spaces."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return [char for char in plain if unicodedata.category(char)[0] not in "PZC"]


def _words(text: str) -> list[str]:
    """Split a text as SQuAD does: into words, without case, ASCII punctuation or articles."""
    bare = "".join(char for char in text.lower() if char not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _exact_match_and_f1(predicted: str, reference: str) -> tuple[float, float]:
    if re.search(f"[{HAN}]", predicted + reference):
        predicted_units, reference_units = _characters(predicted), _characters(reference)
        common = (
            SequenceMatcher(None, predicted_units, reference_units, autojunk=False)
            .find_longest_match()
            .size
        )
    else:
        predicted_units, reference_units = _words(predicted), _words(reference)
        common = (Counter(predicted_units) & Counter(reference_units)).total()
    total = len(predicted_units) + len(reference_units)
    return float(predicted_units == reference_units), 2 * common / total if total else 1.0


def answer_scores(predicted: str, references: Sequence[str]) -> tuple[float, float]:
    """Return the best exact match and the best F1 over the references."""
    exact, overlap = zip(
        *(_exact_match_and_f1(predicted, reference) for reference in references), strict=True
    )
    return max(exact), max(overlap)
