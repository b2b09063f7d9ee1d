"""Classification and masked language modelling on the same input."""

import numpy as np

from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source
from pretrainer.objectives.cls import Classification, ClassOptions
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import MaskingOptions
from pretrainer.objectives.traits import Requirements


class MaskedClassification(MaskedLMObjective, Classification):
    class Options(MaskingOptions, ClassOptions):
        pass

    heads = ("mlm", "cls")
    requirements = Requirements(dual_encoder=False)
    epochs = 6

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        example = super().example(source, index, rng)
        return {**example, **self.masker.mask(example["inputs"], rng)}
