"""The `validation` config section."""

from typing import Self

from pydantic import NonNegativeFloat, model_validator

from pretrainer.core.config import Auto, Count, Section
from pretrainer.evaluation.by_source import split_metric


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    """The number of steps between validations, which begin at step 0, or `null` to validate only at
    the end. `auto` is a tenth of the run, or one epoch for a task."""
    tokens: Count | Auto = "auto"
    """The number of tokens scored in each validation, shared equally among the
    [sources](evaluation.md#each-source). `auto` covers at least 256 examples if validation chooses
    the best step. The final validation scores all the data."""
    metric: str = "auto"
    """The metric that chooses [the best step](runs.md#the-best-step-and-stopping-early), such as
    `acc` or, for one source, `sources.NAME.loss`. `auto` is `loss`, or a task's first metric."""
    patience: Count | None = None
    """Training stops early after this many validations without improvement."""
    min_delta: NonNegativeFloat = 0.0
    """An improvement must be larger than this to count for `patience`."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.min_delta and self.patience is None:
            raise ValueError("min_delta has no effect without patience. Add that, or remove it.")
        return self


def lower_is_better(metric: str) -> bool:
    _, name = split_metric(metric)
    return name.startswith(("loss", "perplexity", "bits_per_byte", "wer", "cer"))
