"""ALBERT: masked language modelling and sentence order prediction (Lan et al., 2020)."""

from typing import Any

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.bert import SentencePairs
from pretrainer.objectives.common.sentence_pairs import split_single_sentence


class SentenceOrder(SentencePairs):
    family = "albert"

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        parts = split_single_sentence(self.maybe_shorten(source[index], source.length, rng)[0], rng)
        if len(parts) == 1:  # a lone token has no order
            return {**self.masked_pair(parts[0], parts[0][:0], False, rng), "class": IGNORE}
        cut = int(rng.integers(1, len(parts)))
        first, second = concat_ids(*parts[:cut]), concat_ids(*parts[cut:])
        if rng.random() < 0.5:
            return self.masked_pair(second, first, True, rng)
        return self.masked_pair(first, second, False, rng)
