"""Gap sentences: whole sentences are masked, and the decoder writes them (Zhang et al., 2020)."""

from collections import Counter
from typing import Literal

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Smoothing, Source, concat_ids
from pretrainer.objectives.common.sentence_pairs import OnSentences, parted


def rouge_1(sentences: list[np.ndarray]) -> np.ndarray:
    """Return each sentence's F1 against the rest, over tokens."""
    counts = [Counter(sentence.tolist()) for sentence in sentences]
    everything = Counter(concat_ids(*sentences).tolist())
    shared = [sum(min(n, everything[token] - n) for token, n in own.items()) for own in counts]
    return 2 * np.array(shared) / everything.total()


class GapSentences(OnSentences):
    class Options(Smoothing):
        gap_rate: float = Field(default=0.3, gt=0, lt=1)
        """The share of the sentences that is masked."""
        sentence_selection_strategy: Literal["rouge", "lead", "random"] = "rouge"
        """Those that share most tokens with the rest, the first, or any."""

    decoder = True
    special_tokens = ("eos", "mask")
    family = "pegasus"
    mask = "fully_visible"
    epochs = 8

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        sentences, strategy = parted(source[index], rng), self.options.sentence_selection_strategy
        ranks = np.arange(len(sentences))
        if strategy == "random":
            ranks = rng.permutation(ranks)
        elif strategy == "rouge":
            # The paper's noise of 20% lets each epoch choose a little differently.
            ranks = np.argsort(-rouge_1(sentences) * rng.uniform(0.8, 1.2, len(ranks)), stable=True)
        count = max(1, min(round(self.options.gap_rate * len(ranks)), len(ranks) - 1))
        gaps, mask = sorted(ranks[:count]), [self.tokenizer.special["mask"]]
        kept = concat_ids(*(mask if n in gaps else ids for n, ids in enumerate(sentences)))
        return self.source_to_target(kept, concat_ids(*(sentences[n] for n in gaps)))
