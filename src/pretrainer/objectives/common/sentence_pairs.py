"""The base class of the objectives that read runs of consecutive sentences."""

import numpy as np

from pretrainer.core.console import warn
from pretrainer.data.sampling.chunks import SentenceChunks
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum
from pretrainer.objectives.base import Objective, Source


class SentenceObjective(Objective):
    layout = "sentences"

    def source(self, records: TokenizedDataset) -> Source:
        return SentenceChunks(records, self.room)

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        if problem := single_sentence_warning(dataset):
            warn(f"{problem}")


def _has_one_sentence(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    return dataset.marks[rows] == 1


def single_sentence_warning(dataset: TokenizedDataset) -> str | None:
    """Return a warning if most documents have one sentence, which suggests a wrong file format."""
    single = record_sum(dataset, _has_one_sentence)
    if single <= 0.8 * len(dataset.marks):
        return None
    return (
        f"{dataset.name}: {single:,} of its {len(dataset.marks):,} documents have one sentence. "
        "If each line is a sentence, put a blank line between documents."
    )


def split_single_sentence(
    sentences: list[np.ndarray], rng: np.random.Generator
) -> list[np.ndarray]:
    """Split a single sentence in two at a random token. Return any other input unchanged."""
    if len(sentences) > 1 or len(sentences[0]) < 2:
        return sentences
    return np.split(sentences[0], [rng.integers(1, len(sentences[0]))])
