"""The `checkpoint` section."""

from typing import Literal

from pretrainer.core.config import Auto, Count, Section


class CheckpointConfig(Section):
    every: Count | Auto = "auto"
    """Steps between saves. `auto` is a fifth of the run, within about 20 seconds to 10 minutes."""
    keep: Count = 2
    """Checkpoints kept."""
    keep_weights: bool = False
    """Keep the weights of every checkpoint, in `weights/`."""
    keep_best: bool | Auto = "auto"
    """Keep the best one too, and export it. `auto` does so for a task."""
    background: bool | Auto = "auto"
    """Write while training goes on. `auto` does so from 64 MiB, if the host has room for a copy."""
    export_dtype: Literal["fp32", "bf16", "fp16"] | Auto = "auto"
    """The dtype of `model/`. `auto` is that of `model.path`, or else fp32."""
