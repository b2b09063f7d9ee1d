"""The `validation` section."""

from pydantic import NonNegativeFloat

from pretrainer.core.config import Auto, Count, Section


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    tokens: Count | Auto = "auto"
    metric: str = "loss"
    patience: Count | None = None
    min_delta: NonNegativeFloat = 0.0
