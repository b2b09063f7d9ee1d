"""The `validation` section."""

from typing import Self

from pydantic import NonNegativeFloat, model_validator

from pretrainer.core.config import Auto, Count, Section


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    """Steps between validations, or `null` for the last alone. `auto` is a tenth of the run, or a
    task's epoch."""
    tokens: Count | Auto = "auto"
    """Tokens scored each time. `auto` is 256 examples or more, if the run is judged by them. The
    last validation scores them all."""
    metric: str = "auto"
    """What [the best step](runs.md#the-best-step-and-stopping-early) is judged by. `auto` is
    `loss`, or a task's first."""
    patience: Count | None = None
    """Stop after so many validations without a gain."""
    min_delta: NonNegativeFloat = 0.0
    """The gain that `patience` asks for must be larger than this."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.min_delta and self.patience is None:
            raise ValueError("min_delta has no effect without patience. Add that, or remove it.")
        return self


def better_low(metric: str) -> bool:
    return metric.startswith(("loss", "perplexity", "bits_per_byte", "wer", "cer"))
