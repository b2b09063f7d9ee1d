"""What the objectives on runs of sentences have in common."""

import numpy as np

from pretrainer.core.console import notice
from pretrainer.data.sampling.chunks import SentenceChunks
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective, Source


class OnSentences(Objective):
    layout = "sentences"

    def source(self, records: TokenizedDataset) -> Source:
        return SentenceChunks(records, self.room)

    def check(self, records: TokenizedDataset) -> None:
        if problem := lone_sentences(records):
            notice(f"Warning: {problem}")


def lone_sentences(records: TokenizedDataset) -> str | None:
    alone = int((records.marks == 1).sum())
    if alone <= 0.8 * len(records.marks):
        return None
    return (
        f"{records.name}: {alone:,} of its {len(records.marks):,} documents have one sentence. "
        "If each line is a sentence, put a blank line between documents."
    )


def parted(sentences: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Cut a lone sentence in two, if it has two tokens."""
    if len(sentences) > 1 or len(sentences[0]) < 2:
        return sentences
    return np.split(sentences[0], [rng.integers(1, len(sentences[0]))])
