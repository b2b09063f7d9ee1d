"""The `optim` section."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from pretrainer.core.config import Auto, Section
from pretrainer.optim.schedules import SCHEDULES

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _known_schedule(name: str) -> str:
    return name if name == "auto" else SCHEDULES.check(name)


class OptimConfig(Section):
    name: Literal["muon", "adamw"] | Auto = "auto"
    lr: PositiveFloat | Auto = "auto"
    schedule: Annotated[str, AfterValidator(_known_schedule)] = "auto"
    warmup: Share | Auto = "auto"
    decay: Share | Auto = "auto"
    lr_floor: Share = 0.0
    weight_decay: NonNegativeFloat | Auto = "auto"
    betas: tuple[Beta, Beta] | Auto = "auto"
    momentum: Beta | Auto = "auto"
    eps: PositiveFloat | Auto = "auto"
    clip: PositiveFloat | None = 1.0
