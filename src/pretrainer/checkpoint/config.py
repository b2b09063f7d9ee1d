"""The `checkpoint` section."""

from pretrainer.core.config import Auto, Count, Section


class CheckpointConfig(Section):
    every: Count | Auto = "auto"
    keep: Count = 2
    background: bool | Auto = "auto"
