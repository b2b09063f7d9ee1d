"""Scores texts with a fastText classifier, such as DCLM's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pretrainer.core.files import file_digest
from pretrainer.curation.filters.classifier.labels import good_label_numbers, min_probability
from pretrainer.curation.filters.classifier.stage import QualityFilter
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.curation.filters.fasttext_model import import_fasttext, read_labels

KEY = "curate.classifier"


@dataclass(frozen=True)
class StoredFastText:
    path: Path
    good_labels: tuple[str, ...]
    fingerprint: str

    def load(self) -> "FastTextScorer":
        return FastTextScorer(self)


class FastTextScorer:
    def __init__(self, stored: StoredFastText) -> None:
        self._model = import_fasttext(KEY).load_model(str(stored.path))
        self._good_labels = stored.good_labels

    def scores(self, texts: Sequence[str]) -> list[float]:
        """Return the probability of the good labels, for each text joined into one line."""
        lines = (" ".join(text.encode(errors="ignore").decode().split()) + "\n" for text in texts)
        # The wrapper around this method fails under NumPy 2 in several of the packages.
        predictions = (self._model.f.predict(line, -1, 0.0, "replace") for line in lines)
        return [
            min(1.0, sum(score for score, label in pairs if label in self._good_labels))
            for pairs in predictions
        ]


def build_fasttext_filter(keys: ContentKeys, path: Path) -> QualityFilter:
    labels = read_labels(path, KEY)
    numbers = good_label_numbers(keys, [label.removeprefix("__label__") for label in labels])
    import_fasttext(KEY)
    stored = StoredFastText(path, tuple(labels[number] for number in numbers), file_digest(path))
    return QualityFilter(stored, min_probability(keys), (path,))
