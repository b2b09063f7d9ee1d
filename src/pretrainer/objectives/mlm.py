"""Masked language modelling without a sentence task, as in RoBERTa (Liu et al., 2019)."""

from copy import copy
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import Masker, MaskingOptions
from pretrainer.objectives.common.packing import PackingObjective, PackingOptions

NEW_MODEL_MASK_RATE = 0.3  # as for ModernBERT. Each masked token is a label to learn from


class MaskedModeling(MaskedLMObjective, PackingObjective):
    class Options(MaskingOptions, PackingOptions):
        training_mask_rate: Annotated[float, Field(gt=0, lt=1)] | Auto = "auto"
        """The `mask_rate` of training, so that validation can keep its own. `auto` is 0.3 for a new
        model unless you set `mask_rate`, and is otherwise `mask_rate`."""

    heads = ("mlm",)
    family = "modernbert"

    @classmethod
    def options_for_new_model(cls, options: Any) -> Any:
        if "mask_rate" in options.model_fields_set:
            return options
        rate = value_or(options.training_mask_rate, NEW_MODEL_MASK_RATE)
        return options.replace(training_mask_rate=rate)

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        return self.masker.mask(self.framed(source[index]), rng)

    @cached_property
    def in_training(self) -> Self:
        rate = value_or(self.options.training_mask_rate, self.options.mask_rate)
        objective = copy(self)
        objective.masker = Masker(self.tokenizer, self.masker.options.replace(mask_rate=rate))
        return objective
