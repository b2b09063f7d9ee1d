"""Classifying a text while restoring its masked tokens."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source
from pretrainer.objectives.cls import Classes, Classification
from pretrainer.objectives.common.masked_lm import Masked
from pretrainer.objectives.common.masking import Masking


class MaskedClassification(Masked, Classification):
    class Options(Masking, Classes):
        pass

    heads = ("mlm", "cls")
    dual_encoder = False
    epochs = 6

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        example = super().example(source, index, rng)
        return {**example, **self.masker.mask(example["inputs"], rng)}
