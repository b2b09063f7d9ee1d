"""The `checkpoint` section."""

from pretrainer.core.config import Auto, Count, Section


class CheckpointConfig(Section):
    every: Count | Auto = "auto"
    keep: Count = 2
    keep_weights: bool = False
    keep_best: bool | Auto = "auto"
    background: bool | Auto = "auto"
