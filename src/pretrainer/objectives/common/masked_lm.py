"""The mixin for objectives that predict masked tokens."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from pretrainer.core.console import warn
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.masking import Masker, SelectionOptions
from pretrainer.tokenization.word_boundaries import chinese_segmenter


class MaskedLMObjective(Objective):
    """Adds a `masker`. The subclass's `Options` must derive from `SelectionOptions`."""

    special_tokens: ClassVar[tuple[str, ...]] = ("eos", "mask")
    mask = "fully_visible"
    epochs = 20  # each epoch draws new masks, so text can be repeated more often

    @cached_property
    def masker(self) -> Masker:
        return self._build_masker(self.options)

    def _build_masker(self, options: SelectionOptions) -> Masker:
        if options.whole_word_masking and options.span_masking:
            warn("objective.span_masking is unused, since whole_word_masking wins.")
        return Masker(self.tokenizer, options)

    def complete_pretokenized(self, example: Example, rng: np.random.Generator) -> Example:
        return (
            example
            if "labels" in example
            else {**example, **self.masker.mask(example["inputs"], rng)}
        )

    def data_warnings(self, dataset: TokenizedDataset) -> list[str]:
        if dataset.chinese and self.options.unit in ("word", "ngram"):
            chinese_segmenter()  # fail now, and not mid-run, if the `chinese` extra is missing
        return super().data_warnings(dataset)
