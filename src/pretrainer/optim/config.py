"""The `optim` section."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Section
from pretrainer.core.errors import UserError
from pretrainer.optim.schedules import SCHEDULES

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
# Which weights decay under the Trainer's rules, by name and number of axes.
DECAYED: dict[str, Callable[[str, int], bool]] = {
    "matrices_and_tables": lambda name, axes: axes > 1,
    "all_but_biases": lambda name, axes: "bias" not in name,
    "all": lambda name, axes: True,
}
_FLAT = ("constant", "constant_with_warmup")
_WITHOUT_DECAY = (*_FLAT, "linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt")


def _known_schedule(name: str) -> str:
    return name if name == "auto" else SCHEDULES.check(name)


class OptimConfig(Section):
    name: Literal["muon", "adamw", "adafactor"] | Auto = "auto"
    """`muon` takes the blocks' matrices, and leaves the rest to AdamW. `adafactor` is factored,
    with no momentum."""
    lr: PositiveFloat | Auto = "auto"
    """The peak rate, on AdamW's scale for every optimizer."""
    schedule: Annotated[str, AfterValidator(_known_schedule)] = "auto"
    """`wsd` (warm-up, stable, linear decay), `linear`, `cosine`, `cosine_with_restarts`,
    `polynomial`, `constant`, `constant_with_warmup`, `inverse_sqrt` or `tri_stage`."""
    warmup: Share | Auto = "auto"
    """The share of the steps spent rising from 0, as in `transformers` (`tri_stage`: from 1%)."""
    decay: Share | Auto = "auto"
    """The share of the steps that `wsd` (0.7) or `tri_stage` (0.5) spends falling. Also spelt
    `lr_decay`."""
    lr_floor: Share | Auto = "auto"
    """Where the schedule ends, as a share of the peak: 0, but 0.05 for `tri_stage` and a rate of
    1e-7 for `polynomial`."""
    cycles: PositiveFloat | None = None
    """The turns of `cosine` (0.5) or `cosine_with_restarts` (1)."""
    power: PositiveFloat | None = None
    """The power of `polynomial` (1)."""
    weight_decay: NonNegativeFloat | Auto = "auto"
    """Decoupled."""
    decayed: Literal["matrices", "matrices_and_tables", "all_but_biases", "all"] = "matrices"
    """Which weights decay. `matrices` leaves out embeddings, gains and biases."""
    betas: tuple[Beta, Beta] | Auto = "auto"
    """AdamW's."""
    momentum: Beta | Auto = "auto"
    """Muon's."""
    eps: PositiveFloat | Auto = "auto"
    """AdamW's."""
    correct_bias: bool | None = None
    """Selects BERT's form of `adamw`, with or without bias correction, whose `auto` betas are (0.9,
    0.999) and `eps` 1e-6. Uncorrected, its early steps are 3 to 6 times larger."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm, or `null`."""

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

    def resolved(self, **values: Any) -> Self:
        """Fill in `values`, but for the keys that their optimizer and schedule never read."""
        name, schedule = values["name"], values["schedule"]
        unread = {
            "momentum": name != "muon" and name,
            "betas": name == "adafactor" and name,
            "eps": name == "adafactor" and name,
            "decay": schedule in _WITHOUT_DECAY and schedule,
            "lr_floor": schedule in _FLAT and schedule,
        }
        for key, reader in unread.items():
            if reader and getattr(self, key) != "auto":
                raise UserError(f"optim.{key}: {reader} has no use for it. Set it to auto.")
        return self.replace(**{key: x for key, x in values.items() if not unread.get(key)})
