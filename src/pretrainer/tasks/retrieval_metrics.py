"""Ranks a corpus for each query, and computes nDCG@10, recall@10, MRR and the loss."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

CUTOFF = 10
METRICS = ("ndcg_at_10", "recall_at_10", "mrr", "loss")
BLOCK_SCORES = 2**24  # the similarities that are held at once
TIE = 1e-6  # equal texts in different batches get similarities that differ by rounding
_DISCOUNTS = 1 / np.log2(np.arange(CUTOFF) + 2)


def _query_metrics(scores: np.ndarray, relevant: list[int], temperature: float) -> dict[str, float]:
    """Score one query. A relevant passage ranks after every irrelevant one that it ties with."""
    right, wrong = -np.sort(-scores[relevant]), np.delete(scores, relevant)
    rivals = np.sort(wrong[~(wrong < right[-1] - TIE)])
    ranks = np.arange(1, len(right) + 1) + len(rivals) - np.searchsorted(rivals, right - TIE)
    found = ranks[ranks <= CUTOFF]
    # As in training, the query's other relevant passages are left out of each one's softmax.
    top = scores.max()
    wrong_sum = np.exp((wrong - top) / temperature).sum(dtype=np.float64)
    losses = np.log1p(wrong_sum * np.exp((top - right.astype(np.float64)) / temperature))
    values = (
        _DISCOUNTS[found - 1].sum() / _DISCOUNTS[: len(right)].sum(),
        len(found) / len(right),
        1 / ranks[0],
        losses.mean(),
    )
    return dict(zip(METRICS, map(float, values), strict=True))


def score_queries(
    queries: np.ndarray,
    passages: np.ndarray,
    relevant: Mapping[int, Collection[int]],
    temperature: float,
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each query in `relevant` with its metrics over all the passages.

    `queries` and `passages` are unit vectors. `relevant` maps a row of one to rows of the other.
    """
    rows = list(relevant)
    block_size = max(1, BLOCK_SCORES // len(passages))
    for start in range(0, len(rows), block_size):
        block = rows[start : start + block_size]
        for row, scores in zip(block, queries[block] @ passages.T, strict=True):
            yield row, _query_metrics(scores, sorted(relevant[row]), temperature)
