"""PEGASUS: mask whole sentences, and let the decoder generate them (Zhang et al., 2020)."""

from collections import Counter
from typing import Literal

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source, concat_ids
from pretrainer.objectives.common.sentence_pairs import SentenceObjective, split_single_sentence
from pretrainer.objectives.config import SmoothingOptions


def rouge_1(sentences: list[np.ndarray]) -> np.ndarray:
    """Return each sentence's ROUGE-1 F1 against the other sentences, over tokens."""
    counts = [Counter(sentence.tolist()) for sentence in sentences]
    total = Counter(concat_ids(*sentences).tolist())
    overlap = [sum(min(n, total[token] - n) for token, n in count.items()) for count in counts]
    return 2 * np.array(overlap) / total.total()


class GapSentences(SentenceObjective):
    class Options(SmoothingOptions):
        gap_rate: float = Field(default=0.3, gt=0, lt=1)
        """The fraction of sentences that is masked."""
        sentence_selection_strategy: Literal["rouge", "lead", "random"] = "rouge"
        """Which sentences to mask: those that overlap most with the rest, the first ones, or random
        ones."""

    decoder = True
    special_tokens = ("eos", "mask")
    family = "pegasus"
    mask = "fully_visible"
    epochs = 8

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        sentences = split_single_sentence(source[index], rng)
        strategy = self.options.sentence_selection_strategy
        ranks = np.arange(len(sentences))
        if strategy == "random":
            ranks = rng.permutation(ranks)
        elif strategy == "rouge":
            # The paper's noise of 20% lets each epoch choose a little differently.
            ranks = np.argsort(-rouge_1(sentences) * rng.uniform(0.8, 1.2, len(ranks)), stable=True)
        count = max(1, min(round(self.options.gap_rate * len(ranks)), len(ranks) - 1))
        gaps = sorted(ranks[:count])
        mask = [self.tokenizer.special_ids["mask"]]
        kept = concat_ids(*(mask if n in gaps else ids for n, ids in enumerate(sentences)))
        return self.source_to_target(kept, concat_ids(*(sentences[n] for n in gaps)))
