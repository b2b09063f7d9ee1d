"""The stage that scores each document, and removes those under a threshold."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from pretrainer.curation.document import Document, Stage


class Scorer(Protocol):
    def scores(self, texts: Sequence[str]) -> list[float]:
        """Return a score for each text, which does not depend on the other texts."""


class StoredClassifier(Protocol):
    """Says where a classifier is. It is small and hashable, and every task gets a copy."""

    @property
    def fingerprint(self) -> str: ...

    def __hash__(self) -> int: ...

    def load(self) -> Scorer: ...


@lru_cache(maxsize=1)
def _load(stored: StoredClassifier) -> Scorer:
    return stored.load()


class QualityFilter(Stage):
    """Gives each document a `quality_score`, and removes it if that is too low."""

    title = "Quality classifier"
    rules = MappingProxyType({"low_quality_score": "The quality classifier scores it too low."})

    def __init__(
        self, stored: StoredClassifier, min_score: float, shared_paths: tuple[Path, ...] = ()
    ) -> None:
        self._stored, self._min_score = stored, min_score
        self.fingerprint, self.shared_paths = stored.fingerprint, shared_paths

    def __call__(self, documents: Sequence[Document]) -> None:
        scores = _load(self._stored).scores([document.text for document in documents])
        for document, score in zip(documents, scores, strict=True):
            document.quality_score = score
            if score < self._min_score:
                detail = f"Its score is {score:.3f}, and {self._min_score:g} is needed"
                document.remove("low_quality_score", detail)
