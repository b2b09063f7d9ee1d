"""What the objectives that restore masked tokens have in common."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from pretrainer.core.console import notice
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.masking import Masker
from pretrainer.tokenization.word_boundaries import chinese_words


class Masked(Objective):
    """Its options must be a Selection."""

    special_tokens: ClassVar[tuple[str, ...]] = ("eos", "mask")
    mask = "fully_visible"
    epochs = 20  # new noise makes old text new

    @cached_property
    def masker(self) -> Masker:
        options = self.options
        if options.whole_word_masking and options.span_masking:
            notice("Warning: objective.span_masking is unused, since whole_word_masking wins.")
        return Masker(self.tokenizer, options)

    def completed(self, ready: Example, rng: np.random.Generator) -> Example:
        return ready if "labels" in ready else {**ready, **self.masker.mask(ready["inputs"], rng)}

    def review(self, records: TokenizedDataset) -> list[str]:
        if records.chinese and self.options.unit in ("word", "ngram"):
            chinese_words()  # so that a missing extra does not stop the run half-way
        return super().review(records)
