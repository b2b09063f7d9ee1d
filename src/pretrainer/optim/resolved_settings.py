"""The optimizer's and the schedule's settings, once every `auto` has a value."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimSettings:
    """The resolved `optim` section, whose fields `OptimConfig` describes.

    A field that the chosen optimizer and schedule never read keeps its default.
    """

    name: str
    lr: float
    schedule: str = "constant"
    warmup: float = 0.0
    decay: float = 0.0
    lr_floor: float = 0.0
    cycles: float | None = None
    power: float | None = None
    weight_decay: float = 0.0
    decayed: str = "matrices"
    embedding_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.95
    eps: float = 1e-8
    correct_bias: bool | None = None
    clip: float | None = 1.0
    spike_threshold: float | None = 1.0
