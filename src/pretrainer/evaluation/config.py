"""The `validation` section."""

from pydantic import NonNegativeFloat

from pretrainer.core.config import Auto, Count, Section


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    tokens: Count | Auto = "auto"
    metric: str = "auto"
    patience: Count | None = None
    min_delta: NonNegativeFloat = 0.0


def better_low(metric: str) -> bool:
    return metric.startswith(("loss", "perplexity", "bits_per_byte", "wer", "cer"))
