"""Trains the linear classifier to tell the user's good examples from a sample of the input.

The input holds good text too, so it is unlabelled rather than bad. A first model finds the part of
the sample that is unlike the examples, and a second one is trained against that part alone.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.curation.filters.classifier.linear import (
    BUCKETS,
    LinearClassifier,
    bucket_columns,
    features,
)
from pretrainer.curation.filters.classifier.passages import (
    MIN_PASSAGE_WORDS,
    PASSAGE_CHARS,
    Passage,
    find_originals,
    shortened_like,
)

MIN_PASSAGES = 20
# Rarer words share one weight, and rarer pairs another. They tell the subject, not the quality.
MIN_FEATURE_PASSAGES, MIN_FEATURE_SHARE = 5, 0.005
FOLDS = 4
STEPS = 30
DAMPING = 0.4
UNLIKE_QUANTILE = 0.1  # a passage is unlike the examples if it scores under this share of them
MAX_EXAMPLES_LOST = 0.05
COST_OF_LOSING_GOOD = 2  # relative to that of keeping a bad text
LOGIT_SCALE = 3  # the logit of a typical example, which spreads the scores from 0 to 1


def _folds(passages: Sequence[Passage]) -> np.ndarray:
    """Assign each passage a fold. Those of one document share it, if there are enough documents."""
    groups = [passage.document for passage in passages]
    if len(set(groups)) < MIN_PASSAGES:
        groups = [passage.digest for passage in passages]
    return np.unique(np.array(groups, np.uint64), return_inverse=True)[1] % FOLDS


class _Matrix:
    """A sparse matrix with a row for each passage, and the share of each feature in it."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        distinct = np.concatenate([np.unique(row, return_counts=True)[0] for row in rows])
        min_passages = max(MIN_FEATURE_PASSAGES, MIN_FEATURE_SHARE * len(rows))
        is_frequent = np.bincount(distinct, minlength=BUCKETS) >= min_passages
        self.buckets = np.flatnonzero(is_frequent)
        self.num_columns = len(self.buckets) + 2
        column_of_bucket = bucket_columns(self.buckets)
        entries = [np.unique(column_of_bucket[row], return_counts=True) for row in rows]
        self._columns = np.concatenate([columns for columns, _ in entries])
        self._values = np.concatenate([counts / counts.sum() for _, counts in entries])
        self._sizes = np.array([len(columns) for columns, _ in entries])
        self._starts = np.cumsum(self._sizes) - self._sizes

    def times(self, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(weights.take(self._columns) * self._values, self._starts)

    def transposed_times(self, vector: np.ndarray) -> np.ndarray:
        products = np.repeat(vector, self._sizes) * self._values
        return np.bincount(self._columns, products, self.num_columns)


def _fit(matrix: _Matrix, is_good: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return the weights of a logistic regression on the used rows, with both sides weighted alike.

    It takes a fixed number of accelerated gradient steps, and stopping there regularizes it. A
    feature's step is divided by its frequency, which bounds the curvature, plus a damping term.
    """
    shares = is_used / np.where(is_good, (is_used & is_good).sum(), (is_used & ~is_good).sum())
    damping = DAMPING / min(is_good.sum(), (~is_good).sum())
    step_sizes = 4 / (matrix.transposed_times(shares) + damping)
    weights = ahead = np.zeros(matrix.num_columns)
    for step in range(STEPS):
        errors = (1 + np.tanh(matrix.times(ahead) / 2)) / 2 - is_good
        previous, weights = weights, ahead - step_sizes * matrix.transposed_times(shares * errors)
        ahead = weights + step / (step + 3) * (weights - previous)
    return weights


def _training_rows(matrix: _Matrix, is_good: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
    """Return which rows each fold's model is trained on: examples, and what is unlike them.

    A fold has no part in choosing the rows for its own model, so its logits stay held out.
    """
    logits = np.zeros((FOLDS, len(folds)))
    for first, second in combinations(range(FOLDS), 2):
        predicted = matrix.times(_fit(matrix, is_good, (folds != first) & (folds != second)))
        logits[first, folds == second] = predicted[folds == second]
        logits[second, folds == first] = predicted[folds == first]
    usable = [folds != fold for fold in range(FOLDS)]
    unlike = [
        rows & ~is_good & (values < np.quantile(values[rows & is_good], UNLIKE_QUANTILE))
        for values, rows in zip(logits, usable, strict=True)
    ]
    # Without bad text, as much of the sample as of the examples would be unlike them.
    share = np.sum(unlike) / (FOLDS - 1) / (~is_good).sum()
    error = (UNLIKE_QUANTILE * (1 / is_good.sum() + 1 / (~is_good).sum())) ** 0.5
    if share < UNLIKE_QUANTILE + 2 * error or not all(map(np.any, unlike)):
        return usable
    return [(rows & is_good) | bad for rows, bad in zip(usable, unlike, strict=True)]


def _threshold(good: np.ndarray, sample: np.ndarray) -> float:
    """Return the logit that best separates the input's bad text from its good text.

    The good text scores like the held-out examples. So its share of the input shows in how much of
    the input scores above their median, and any excess of low scores is bad text.
    """
    good, sample = np.sort(good), np.sort(sample)
    good_share = min(1.0, 2 * float((sample >= np.median(good)).mean()))
    # The candidates are the lowest examples, and a margin below them that loses no good text.
    lowest = good[: int(MAX_EXAMPLES_LOST * len(good))]
    candidates = np.append(good[0] - good.std(), lowest)
    lost = np.arange(len(candidates))
    # Two standard errors are added, so that chance does not pass for bad text.
    good_removed = max(good_share, 0.1) * (lost + 2 * np.sqrt(lost)) / len(good)
    removed = sample.searchsorted(candidates) / len(sample)
    return float(candidates[np.argmax(removed - (1 + COST_OF_LOSING_GOOD) * good_removed)])


def require_enough_examples(good: list[Passage]) -> None:
    if len(good) < MIN_PASSAGES:
        raise UserError(
            f"curate.good_examples: there are only {len(good)} different examples of "
            f"{MIN_PASSAGE_WORDS} or more words. Give at least {MIN_PASSAGES}, and better some "
            f"hundreds. A long document counts once for each {PASSAGE_CHARS:,} characters."
        )


def train_classifier(good: list[Passage], sample: list[Passage]) -> LinearClassifier:
    """Train a classifier, and measure it by cross-validation."""
    known = {passage.digest for passage in good}
    others = [passage for passage in sample if passage.digest not in known]
    if len(others) < MIN_PASSAGES:
        raise UserError(
            f"curate.good_examples: besides the examples, only {len(others)} texts of data.train "
            f"reach the classifier, and it needs {MIN_PASSAGES} to learn from. Give more input, or "
            "name a trained one with curate.classifier."
        )
    good = shortened_like(good, others)
    rows = [buckets for _, buckets in features(passage.text for passage in good + others)]
    originals = find_originals(rows[len(good) :])
    if len(set(originals.tolist())) < MIN_PASSAGES:
        originals = np.arange(len(others))
    used, positions = np.unique(originals, return_inverse=True)
    matrix = _Matrix(rows[: len(good)] + [rows[len(good) + number] for number in used])
    is_good = np.arange(len(good) + len(used)) < len(good)
    sample_folds = _folds([others[number] for number in used])
    folds = np.concatenate([_folds(good), sample_folds])

    fitted = [_fit(matrix, is_good, x) for x in _training_rows(matrix, is_good, folds)]
    logits = np.choose(folds, [matrix.times(weights) for weights in fitted])
    threshold = _threshold(logits[is_good], logits[~is_good])
    examples_kept = float((logits[is_good] >= threshold).mean())
    input_kept = float((logits[~is_good] >= threshold).mean())
    training = {
        "examples": len(good),
        "input_sample": len(used),
        "accuracy": round((examples_kept + 1 - input_kept) / 2, 4),
        "examples_kept": round(examples_kept, 4),
        "input_kept": round(input_kept, 4),
    }
    scale = LOGIT_SCALE / max(float(np.median(logits[is_good])) - threshold, 1e-3)
    weights = scale * (np.stack([*fitted, np.mean(fitted, 0)]) - threshold)
    tensors = {
        "buckets": matrix.buckets.astype(np.int32),
        "weights": weights.astype(np.float32),
        "sampled": np.array([passage.document for passage in others], np.uint64),
        "folds": sample_folds[positions].astype(np.uint8),
    }
    return LinearClassifier(tensors, training)
