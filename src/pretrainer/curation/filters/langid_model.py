"""The default language model: py3langid's naive Bayes classifier of byte n-grams.

Its wheel holds the weights as NumPy arrays, which it loads without pickle. Its own classifier takes
a Python step for every byte, so this module evaluates the same model on many texts at once.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pretrainer.curation.filters.language_codes import language_code

_MAX_NGRAM_BYTES = 6
# Weights and log counts are scaled to integers. Their sums are then exact in any order, so a score
# does not depend on the machine's BLAS library. The float16 weights lose nothing by this.
_WEIGHT_SCALE = 2**9
_COUNT_SCALE = 2**16


class LangidModel:
    """Identifies about 140 languages. It takes about 100 MB of memory."""

    def __init__(self) -> None:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier

        model = LanguageIdentifier.from_model_file(MODEL_FILE)
        self.languages = [language_code(label) for label in model.nb_classes]
        self._priors = model.nb_pc.astype(np.float64)
        self._weights = np.empty(model.nb_ptc.shape, np.int16)
        np.multiply(
            model.nb_ptc, _WEIGHT_SCALE, out=self._weights, dtype=np.float32, casting="unsafe"
        )
        # An automaton finds the n-grams. Each state has a row of transitions and may end a feature.
        self._transitions = np.asarray(model.tk_nextmove)
        self._row_starts = np.asarray(model.tk_row, np.int64) * 256
        self._features = np.asarray(model.tk_output, np.int64)

    def predict(self, texts: Sequence[str]) -> list[dict[str, float]]:
        """Return the probabilities of each text's likely languages."""
        encoded = [text.encode(errors="ignore") for text in texts]
        features, log_counts, bounds = self._count_features(encoded)
        scores = np.empty((len(texts), len(self.languages)))
        for row, (start, stop) in zip(scores, pairwise(bounds), strict=True):
            weights = self._weights.take(features[start:stop], axis=0).astype(np.float64)
            np.dot(log_counts[start:stop], weights, out=row)
        scores = scores / (_WEIGHT_SCALE * _COUNT_SCALE) + self._priors
        scores /= np.sqrt([[len(text) or 1] for text in encoded])  # py3langid's calibration
        probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)

        results: list[dict[str, float]] = [{} for _ in texts]
        rows, columns = np.nonzero(probabilities >= 0.02)
        for index, column, probability in zip(
            rows.tolist(), columns.tolist(), probabilities[rows, columns].tolist(), strict=True
        ):
            language = self.languages[column]
            results[index][language] = results[index].get(language, 0) + probability
        return results

    def _count_features(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return all texts' features, their scaled log counts, and where each text's begin."""
        # UTF-8 never has the byte 0xFF, so no n-gram does, and it resets the automaton.
        data = np.frombuffer(b"\xff" + b"\xff".join(texts), np.uint8)
        owners = np.repeat(np.arange(len(texts)), [len(text) + 1 for text in texts])
        # A state depends only on the last few bytes, so every position can advance at once.
        states = np.zeros(len(data), np.int64)
        for _ in range(_MAX_NGRAM_BYTES):
            states[1:] = self._transitions.take(self._row_starts.take(states[:-1]) + data[1:])
        features = self._features.take(states)
        total = len(self._weights)
        keys, counts = np.unique((owners * total + features)[features >= 0], return_counts=True)
        bounds = keys.searchsorted(np.arange(len(texts) + 1) * total)
        return keys % total, np.rint(np.log1p(counts) * _COUNT_SCALE), bounds.tolist()
