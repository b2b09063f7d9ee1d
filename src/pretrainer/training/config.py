"""A run's whole config."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from pretrainer.checkpoint.config import CheckpointConfig
from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.data.config import DataConfig
from pretrainer.evaluation.config import ValidationConfig
from pretrainer.media.config import AudioFeatureConfig, ImageConfig, ImageTokenizerConfig
from pretrainer.model_io.config import HubConfig
from pretrainer.models.config import ModelConfig
from pretrainer.objectives.config import ObjectiveConfig
from pretrainer.optim.config import OptimConfig
from pretrainer.parallel.config import ParallelConfig
from pretrainer.tokenization.config import TokenizerConfig

BUDGETS = ("steps", "tokens", "epochs", "minutes")
Precision = Literal["fp32", "bf16", "fp16"]


class Adversarial(Section):
    name: Literal["fgm", "pgd"] = "fgm"
    """One step along the gradient, or several."""
    epsilon: PositiveFloat = 1.0
    """The length of each tensor's perturbation, at most."""
    alpha: PositiveFloat | None = None
    """The length of each of `pgd`'s steps (0.3)."""
    steps: Count | None = None
    """How many `pgd` takes (3)."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.name == "fgm" and (self.alpha or self.steps):
            raise ValueError("alpha and steps go with pgd. Remove them.")
        return self


class TrainConfig(Section):
    steps: Count | None = None
    """The budget in updates."""
    tokens: Count | None = None
    """The budget in unpadded tokens, on both sides of an encoder-decoder."""
    epochs: PositiveFloat | None = None
    """The budget in passes over the data."""
    minutes: PositiveFloat | None = None
    """The budget in time spent on steps, without start-up, compilation, validation and saving."""
    batch_size: Count | Auto = "auto"
    """Examples per update, over all ranks."""
    micro_batch_size: Count | Auto = "auto"
    """Examples per pass. The loss is divided by the whole update's scored tokens."""
    stop_at: Count | None = None
    """Save and leave after this step. The schedule is unchanged."""
    extend: bool = False
    """Let a new budget replace the run's."""
    take_over: bool = False
    """Go on with [the Trainer's run](continuing.md#resuming-a-transformers-trainer-run) at
    `model.path`."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and dropout."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes the first of `cuda`, `mps` and `cpu` that is present."""
    precision: Precision | Auto = "auto"
    """Of the computation. Weights and optimizer state are always fp32."""
    compile: bool | Auto = "auto"
    """`torch.compile` on each block and on the loss. Every example is then padded to
    `data.seq_len`."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute each block in the backward pass."""
    deterministic: bool | Auto = "auto"
    """Use only deterministic kernels. `auto` is off on CUDA, where they are slower, and on
    elsewhere. Without them a resume restores the exact state, but later steps round differently."""
    adversarial: Adversarial | None = None
    """[Adversarial training](tasks.md#adversarial-training). A name alone is short for the
    section."""

    @property
    def budget(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in BUDGETS if getattr(self, key) is not None}

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(self.budget) > 1:
            keys = " and ".join(f"train.{key}" for key in self.budget)
            raise ValueError(f"{keys} each set the length of the run. Keep one.")
        return self

    def with_steps(self, steps: int) -> Self:
        return self.replace(**dict.fromkeys(BUDGETS) | {"steps": steps})


class LogConfig(Section):
    tensorboard: bool = False
    """Write events to `OUT/tensorboard`. Needs the `tensorboard` extra."""
    wandb: str | None = None
    """A Weights & Biases project to send the config and metrics to. Needs the `wandb` extra."""
    profile: tuple[Count, Count] | None = None
    """The first and the last step to [record with the PyTorch profiler](speed.md#profiling), as in
    `[10, 12]`. One number is short for that step alone."""

    @field_validator("profile", mode="before")
    @classmethod
    def _one_step(cls, value: Any) -> Any:
        if value is None or (isinstance(value, list | tuple) and len(value) == 2):
            return value
        if isinstance(value, bool) or not str(value).isdecimal() or not int(value):
            raise ValueError(
                "name a step from 1 on, or the first and the last, as in log.profile=[10,12]."
            )
        return value, value

    @field_validator("profile")
    @classmethod
    def _in_order(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and steps[0] > steps[1]:
            raise ValueError(f"the first step comes first: write [{steps[1]},{steps[0]}].")
        return steps


class Config(Section):
    """Everything about a run. Only `data.train` and `out` have no default."""

    out: Location | None = None
    """The run's folder, or a URL on [an object store](parallel.md#object-stores)."""
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    """[objectives.md](objectives.md) and [tasks.md](tasks.md) describe each one."""
    data: DataConfig = Field(default_factory=DataConfig)
    """See [data.md](data.md). On a resume, the files and the keys for reading them must give the
    same tokens."""
    tokenizer: TokenizerConfig = Field(default_factory=TokenizerConfig)
    """See [tokenizers.md](tokenizers.md)."""
    target_tokenizer: TokenizerConfig | None = None
    """It gives the target side of `mt` a vocabulary of its own."""
    image: ImageConfig = Field(default_factory=ImageConfig)
    """What the model sees. See [images.md](images.md#size-and-preprocessing)."""
    image_tokenizer: ImageTokenizerConfig = Field(default_factory=ImageTokenizerConfig)
    """For `beit` and `dalle`. See [images.md](images.md#the-image-tokenizer)."""
    audio: AudioFeatureConfig | None = None
    """The [frames](speech.md) that a new model hears."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    """See [models.md](models.md). A key whose default is not given here is as the family has it."""
    optim: OptimConfig = Field(default_factory=OptimConfig)
    """[auto.md](auto.md) gives the rule behind each `auto`."""
    train: TrainConfig = Field(default_factory=TrainConfig)
    """Give at most one of the four budgets. It becomes a number of steps once, rounded up, which
    the run records. A step is one update."""
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    """See [evaluation.md](evaluation.md#validation-loss)."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """See [runs.md](runs.md)."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """See [parallel.md](parallel.md)."""
    log: LogConfig = Field(default_factory=LogConfig)
    """Trackers beside the run's own `metrics.jsonl`, and the profiler."""
    hub: HubConfig = Field(default_factory=HubConfig)
    """See [publishing.md](publishing.md)."""

    @model_validator(mode="after")
    def _can_take_over(self) -> Self:
        if self.train.take_over and not self.model.path:
            raise ValueError("train.take_over: name the Trainer's checkpoint with model.path.")
        if self.train.take_over and self.train.minutes:
            raise ValueError(
                "train.take_over goes on with a schedule in steps. Remove train.minutes."
            )
        return self

    @model_validator(mode="after")
    def _weights_stay_local(self) -> Self:
        if self.checkpoint.keep_weights and "://" in (self.out or ""):
            raise ValueError("checkpoint.keep_weights needs a local `out`. Raise checkpoint.keep.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        # Giving every section spares each its own validator, which takes a while to build.
        sections = [name for name, field in cls.model_fields.items() if field.default_factory]
        empty: dict[str, Any] = {name: {} for name in sections if values.get(name) is None}
        return {**values, **empty}

    def plain(self) -> dict[str, Any]:
        """Return JSON-like values that parse back into an equal config."""
        values = self.model_dump(mode="json")
        for part in ("train", "valid"):
            if corpora := getattr(self.data, part):
                given = [corpus.model_dump(mode="json", exclude_unset=True) for corpus in corpora]
                values["data"][part] = given
        return values


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
