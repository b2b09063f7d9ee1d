"""Masked language modelling: restore hidden tokens from both sides (Liu et al., 2019)."""

import numpy as np

from pretrainer.objectives.base import Source
from pretrainer.objectives.collate import Example
from pretrainer.objectives.masked import Masked
from pretrainer.objectives.masking import Masking
from pretrainer.objectives.packing import Packable, Packing


class MaskedModeling(Masked, Packable):
    class Options(Masking, Packing):
        pass

    heads = ("mlm",)
    family = "modernbert"

    @property
    def even(self) -> bool:
        return self.options.full_sentences

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        return self.masker.mask(self.framed(source[index]), rng)
