"""The `optim` section of the config."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from pretrainer.core.config import Auto, Section
from pretrainer.core.errors import UserError
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.optim.schedules import SCHEDULES

Beta = Annotated[float, Field(ge=0, lt=1)]
# The weight-decay rules of the `transformers` Trainer's versions, given a weight's name and ndim.
DECAY_RULES: dict[str, Callable[[str, int], bool]] = {
    "matrices_and_tables": lambda name, ndim: ndim > 1,
    "all_but_biases": lambda name, ndim: "bias" not in name,
    "all": lambda name, ndim: True,
}
_CONSTANT = ("constant", "constant_with_warmup")
_WITHOUT_DECAY = (
    *_CONSTANT,
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
)


def _check_fraction(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"expected a fraction from 0 to 1, such as 0.05, not {value:g}.")
    return value


Fraction = Annotated[float, AfterValidator(_check_fraction)]


def _check_schedule(name: str) -> str:
    if name == "cosine_with_min_lr":  # the name in `transformers`
        raise ValueError("use the schedule cosine, and set optim.lr_floor.")
    return name if name == "auto" else SCHEDULES.check(name)


class OptimConfig(Section):
    name: Literal["muon", "adamw", "adafactor"] | Auto = "auto"
    """The optimizer. `muon` trains the blocks' matrices and leaves the rest to AdamW. `adafactor`
    is factored and has no momentum."""
    lr: PositiveFloat | Auto = "auto"
    """The peak learning rate, on AdamW's scale for every optimizer."""
    schedule: Annotated[str, AfterValidator(_check_schedule)] = "auto"
    """The learning-rate schedule: `wsd` (warm-up, stable, linear decay), `linear`, `cosine`,
    `cosine_with_restarts`, `polynomial`, `constant`, `constant_with_warmup`, `inverse_sqrt` or
    `tri_stage`."""
    warmup: Fraction | Auto = "auto"
    """The fraction of the steps in which the learning rate rises from 0 (`warmup_ratio`).
    `tri_stage` rises from 1% of the peak."""
    decay: Fraction | Auto = "auto"
    """The fraction of the steps in which `wsd` (0.7) or `tri_stage` (0.5) lowers the learning rate.
    The key may also be written `lr_decay`."""
    lr_floor: Fraction | Auto = "auto"
    """The final learning rate, as a fraction of the peak. `auto` is 0, but 0.05 for `tri_stage`,
    and `polynomial` ends at 1e-7."""
    cycles: PositiveFloat | None = None
    """The number of cycles of `cosine` (0.5) or `cosine_with_restarts` (1)."""
    power: PositiveFloat | None = None
    """The exponent of the `polynomial` schedule (1)."""
    weight_decay: NonNegativeFloat | Auto = "auto"
    """The decoupled weight decay, as in AdamW."""
    decayed: Literal["matrices", "matrices_and_tables", "all_but_biases", "all"] = "matrices"
    """The weights that decay. `matrices` leaves out embeddings, norm weights and biases, and
    `matrices_and_tables` adds the embeddings."""
    embedding_decay: NonNegativeFloat | Auto = "auto"
    """The weight decay of the embeddings, per unit of `optim.lr` and not of their own, higher
    learning rate. 0 leaves them to `decayed`. `auto` follows `train.regularization`."""
    betas: tuple[Beta, Beta] | Auto = "auto"
    """AdamW's beta1 and beta2."""
    momentum: Beta | Auto = "auto"
    """Muon's momentum."""
    eps: PositiveFloat | Auto = "auto"
    """AdamW's epsilon."""
    correct_bias: bool | None = None
    """Setting this selects BERT's variant of `adamw`, with or without bias correction. Its `auto`
    betas are (0.9, 0.999) and its `eps` is 1e-6. Without correction, early steps are 3 to 6 times
    larger."""
    clip: PositiveFloat | None = 1.0
    """The norm that gradients are clipped to (`max_grad_norm`), or `null` for no clipping."""
    spike_threshold: PositiveFloat | None = 1.0
    """The score above which a step is skipped as a spike of the loss or the gradient norm. 2
    tolerates twice the rise that 1 does, and `null` skips no finite step."""

    @model_validator(mode="before")
    @classmethod
    def _accept_lr_decay(cls, values: Any) -> Any:
        if isinstance(values, dict) and "lr_decay" in values:
            values = dict(values)
            values["decay"] = values.pop("lr_decay")
        return values

    @field_validator("clip", mode="before")
    @classmethod
    def _reject_zero_clip(cls, value: Any) -> Any:
        if value in (0, "0", "0.0"):
            raise ValueError("0 would remove the whole gradient. Use null for no clipping.")
        return value

    @field_validator("spike_threshold", mode="before")
    @classmethod
    def _reject_threshold_as_switch(cls, value: Any) -> Any:
        if str(value).lower() in ("0", "0.0", "false", "off", "true", "on"):
            raise ValueError("expected a number above 0, such as 2, or null to skip no spikes.")
        return value

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.cycles and self.schedule not in ("cosine", "cosine_with_restarts"):
            raise ValueError("cycles goes with the schedules cosine and cosine_with_restarts.")
        if self.power and self.schedule != "polynomial":
            raise ValueError("power goes with the schedule polynomial.")
        if self.schedule == "constant" and self.warmup not in ("auto", 0):
            raise ValueError("the schedule constant has no warmup. Use constant_with_warmup.")
        if self.correct_bias is not None and self.name != "adamw":
            raise ValueError("correct_bias goes with optim.name=adamw.")
        return self

    def fill_in(self, **values: Any) -> Self:
        """Set `values`, except for keys that their optimizer or schedule never reads.

        Those keys stay `auto`, and it is an error if the user has set one.
        """
        name, schedule = values["name"], values["schedule"]
        ignored_by = {}
        if name != "muon":
            ignored_by["momentum"] = name
        if name == "adafactor":
            ignored_by["betas"] = ignored_by["eps"] = name
        if schedule in _WITHOUT_DECAY:
            ignored_by["decay"] = schedule
        if schedule in _CONSTANT:
            ignored_by["lr_floor"] = schedule
        for key, choice in ignored_by.items():
            if getattr(self, key) != "auto":
                raise UserError(f"optim.{key}: {choice} has no use for it. Set it to auto.")
        return self.replace(**{key: x for key, x in values.items() if key not in ignored_by})

    def to_settings(self) -> OptimSettings:
        """Return the typed settings of a section that has been filled in."""
        return OptimSettings(**{key: value for key, value in self if value != "auto"})
