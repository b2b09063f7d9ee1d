"""The `validation` section."""

from pretrainer.core.config import Auto, Count, Section


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    tokens: Count | Auto = "auto"
