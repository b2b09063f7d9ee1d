"""The `optim` section."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Section
from pretrainer.optim.schedules import SCHEDULES

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
# Which weights decay under the Trainer's rules, by name and number of axes.
DECAYED: dict[str, Callable[[str, int], bool]] = {
    "matrices_and_tables": lambda name, axes: axes > 1,
    "all_but_biases": lambda name, axes: "bias" not in name,
    "all": lambda name, axes: True,
}


def _known_schedule(name: str) -> str:
    return name if name == "auto" else SCHEDULES.check(name)


class OptimConfig(Section):
    name: Literal["muon", "adamw", "adafactor"] | Auto = "auto"
    lr: PositiveFloat | Auto = "auto"
    schedule: Annotated[str, AfterValidator(_known_schedule)] = "auto"
    warmup: Share | Auto = "auto"
    decay: Share | Auto = "auto"
    lr_floor: Share | Auto = "auto"
    cycles: PositiveFloat | None = None
    power: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | Auto = "auto"
    decayed: Literal["matrices", "matrices_and_tables", "all_but_biases", "all"] = "matrices"
    betas: tuple[Beta, Beta] | Auto = "auto"
    momentum: Beta | Auto = "auto"
    eps: PositiveFloat | Auto = "auto"
    correct_bias: bool | None = None
    clip: PositiveFloat | None = 1.0

    @model_validator(mode="before")
    @classmethod
    def _other_name_of_decay(cls, values: Any) -> Any:
        if isinstance(values, dict) and "lr_decay" in values:
            return {k: v for k, v in values.items() if k != "lr_decay"} | {
                "decay": values["lr_decay"]
            }
        return values

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.cycles and self.schedule not in ("cosine", "cosine_with_restarts"):
            raise ValueError("cycles goes with the schedules cosine and cosine_with_restarts.")
        if self.power and self.schedule != "polynomial":
            raise ValueError("power goes with the schedule polynomial.")
        if self.schedule == "constant" and self.warmup not in ("auto", 0):
            raise ValueError("the schedule constant has no warmup. Use constant_with_warmup.")
        if self.correct_bias is not None and self.name != "adamw":
            raise ValueError("correct_bias goes with optim.name=adamw.")
        return self
