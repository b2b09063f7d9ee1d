"""Masked language modelling without a sentence task, as in RoBERTa (Liu et al., 2019)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import MaskingOptions
from pretrainer.objectives.common.packing import PackingObjective, PackingOptions


class MaskedModeling(MaskedLMObjective, PackingObjective):
    class Options(MaskingOptions, PackingOptions):
        pass

    heads = ("mlm",)
    family = "modernbert"

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        return self.masker.mask(self.framed(source[index]), rng)
