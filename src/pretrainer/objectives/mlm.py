"""Masked language modelling without a sentence task, as in RoBERTa (Liu et al., 2019)."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, value_or
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Source
from pretrainer.objectives.common.masked_lm import MaskedLMObjective
from pretrainer.objectives.common.masking import Masker, MaskingOptions
from pretrainer.objectives.common.packing import PackingObjective, PackingOptions

Rate = Annotated[float, Field(gt=0, lt=1)]
USUAL_MASK_RATE = 0.15
NEW_MODEL_MASK_RATE = 0.3  # as for ModernBERT. Each masked token is a label to learn from


class MaskedModeling(MaskedLMObjective, PackingObjective):
    class Options(MaskingOptions, PackingOptions):
        mask_rate: Rate | tuple[Rate, Rate] | Auto = "auto"  # type: ignore[assignment]
        """The fraction of tokens that is [selected for masking](objectives.md#masking), or a pair
        of them for training and validation. `auto` is `[0.3, 0.15]` for a new model, and 0.15 for a
        pretrained one."""

    heads = ("mlm",)
    family = "modernbert"

    @classmethod
    def options_for_new_model(cls, options: Any) -> Any:
        rates = value_or(options.mask_rate, (NEW_MODEL_MASK_RATE, USUAL_MASK_RATE))
        return options.replace(mask_rate=rates)

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[TokenizedDataset], model_labels: Sequence[str]
    ) -> Any:
        options = options.replace(mask_rate=value_or(options.mask_rate, USUAL_MASK_RATE))
        return super().resolve_options(options, datasets, model_labels)

    @property
    def _mask_rates(self) -> tuple[float, float]:
        """The rates of training and of validation."""
        rate = value_or(self.options.mask_rate, USUAL_MASK_RATE)
        return rate if isinstance(rate, tuple) else (rate, rate)

    @cached_property
    def masker(self) -> Masker:
        return self._build_masker(self.options.replace(mask_rate=self._mask_rates[1]))

    @cached_property
    def in_training(self) -> Self:
        objective, options = copy(self), self.masker.options
        objective.masker = Masker(self.tokenizer, options.replace(mask_rate=self._mask_rates[0]))
        return objective

    def training_note(self) -> str | None:
        training, validation = self._mask_rates
        if training == validation:
            return None
        return (
            f"objective.mask_rate: training masks {training:.0%} of the tokens, and validation "
            f"{validation:.0%}"
        )

    @property
    def fixed_length(self) -> bool:
        return self.options.full_sentences

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        return self.masker.mask(self.framed(source[index]), rng)
