"""The `checkpoint` section."""

from typing import Literal

from pretrainer.core.config import Auto, Count, Section


class CheckpointConfig(Section):
    every: Count | Auto = "auto"
    """The steps between checkpoints. `auto` follows from the measured cost of a save."""
    keep: Count = 2
    """The number of most recent checkpoints to keep."""
    keep_every: Count | None = None
    """Every step that is a multiple of this is saved and never pruned, so that you can
    [branch](branches.md) from it."""
    keep_weights: bool = False
    """Whether to keep the weights of every checkpoint, in `weights/`."""
    keep_best: bool | Auto = "auto"
    """Whether to keep and export the best checkpoint. `auto` does so for a fine-tuning task."""
    background: bool | Auto = "auto"
    """Whether to save asynchronously. `auto` does so from 64 MiB, if host memory fits a copy."""
    export: bool = True
    """Whether the run ends by exporting `model/`. Without that, a large job frees its GPUs at once,
    and you [export on another machine](parallel.md#the-export)."""
    export_dtype: Literal["fp32", "bf16", "fp16"] | Auto = "auto"
    """The dtype of the exported `model/`. `auto` is the dtype of `model.path`, or else fp32."""
