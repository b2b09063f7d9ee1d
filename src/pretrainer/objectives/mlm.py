"""Masked language modelling: restore hidden tokens from both sides (Liu et al., 2019)."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Masking
from pretrainer.objectives.common.packing import Packable, Packing


class MaskedModeling(Masked, Packable):
    class Options(Masking, Packing):
        pass

    heads = ("mlm",)
    family = "modernbert"

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        return self.masker.mask(self.framed(source[index]), rng)
