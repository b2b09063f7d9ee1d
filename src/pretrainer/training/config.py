"""The config of a run, with its `train` and `log` sections."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from pretrainer.checkpoint.config import CheckpointConfig
from pretrainer.core.config import PARSED, Auto, Count, Location, Section, Whole
from pretrainer.core.storage import is_remote
from pretrainer.data.config import DataConfig
from pretrainer.engine.config import EngineConfig
from pretrainer.evaluation.config import ValidationConfig
from pretrainer.media.config import AudioFeatureConfig, ImageConfig, ImageTokenizerConfig
from pretrainer.model_io.config import HubConfig
from pretrainer.models.config import ModelConfig
from pretrainer.nn.config import MAX_REGULARIZATION
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
from pretrainer.optim.config import OptimConfig
from pretrainer.parallel.config import ParallelConfig
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.training.stages import Stages, check_stages, with_used_entries

BUDGETS = ("steps", "tokens", "epochs", "minutes")
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = bool | Literal["selective"]


class AdversarialConfig(Section):
    name: Literal["fgm", "pgd"] = "fgm"
    """The attack: `fgm` takes one step along the gradient, and `pgd` takes several."""
    epsilon: PositiveFloat = 1.0
    """The largest L2 norm of each embedding matrix's perturbation."""
    alpha: PositiveFloat | None = None
    """The step size of `pgd` (0.3)."""
    steps: Count | None = None
    """The number of steps that `pgd` takes (3)."""

    @model_validator(mode="before")
    @classmethod
    def _accept_name_only(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.name == "fgm" and (self.alpha or self.steps):
            raise ValueError("alpha and steps go with pgd. Remove them.")
        return self


class TrainConfig(Section):
    steps: Count | None = None
    """The budget in optimizer steps."""
    tokens: Count | None = None
    """The budget in tokens, without padding. An encoder-decoder counts source and target."""
    epochs: PositiveFloat | None = None
    """The budget in passes over the data."""
    minutes: PositiveFloat | None = None
    """The budget in time spent on steps, without start-up, compilation, validation and saving."""
    batch_size: Count | Auto = "auto"
    """The global batch size: the number of examples per optimizer step, over all ranks."""
    micro_batch_size: Count | Auto = "auto"
    """The number of examples per forward pass on each rank. Gradient accumulation makes up the
    batch, and the loss is divided by the whole batch's scored tokens."""
    stop_at: Count | None = None
    """The step after which to save a checkpoint and exit. The learning-rate schedule is
    unchanged."""
    extend: bool = False
    """Whether a new budget may replace the one that the run began with."""
    take_over: bool = False
    """Whether to resume the [`transformers` Trainer
    run](continuing.md#resuming-a-transformers-trainer-run) at `model.path`."""
    seed: Whole = 0
    """The random seed for the initial weights, the order of the data and dropout."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device to train on. `auto` takes the first of `cuda`, `mps` and `cpu` that is present."""
    precision: Precision | Auto = "auto"
    """The dtype of the forward and backward passes. Trained weights and the optimizer's state
    are always fp32."""
    fp8: bool | Literal["rowwise"] = False
    """Whether the blocks' linear layers [train in float8](speed.md#float8). `true` scales each
    tensor as a whole, and `rowwise` each of its rows. Needs the `fp8` extra."""
    cuda_graphs: bool | Auto = "auto"
    """Whether to replay each micro-batch's forward and backward pass from a [CUDA
    graph](speed.md#cuda-graphs). Every example is then padded to `data.seq_len`. `auto` does so for
    a small `lm` model on one GPU."""
    compile: bool | Auto = "auto"
    """Whether to apply `torch.compile` to each block and to the loss. Every example is then padded
    to `data.seq_len`."""
    activation_checkpointing: Recompute | Auto = "auto"
    """Whether to recompute each block in the backward pass (`gradient_checkpointing`). `selective`
    keeps the results of attention and of the narrow matmuls, and recomputes only the rest."""
    deterministic: bool | Auto = "auto"
    """Whether to use only deterministic kernels. `auto` is off on CUDA, where they are slower, and
    on elsewhere. Without them, a resume restores the exact state, but later steps round
    differently."""
    sampled_softmax: bool | Auto = "auto"
    """Whether an `lm` step computes logits only for its batch's labels and a sample of the other
    tokens. `auto` does so for [a short run on a CPU](auto.md#short-runs)."""
    regularization: Annotated[float, Field(ge=0, le=MAX_REGULARIZATION)] | Auto = "auto"
    """The strength of the dropout and input noise that let a new `lm` model train for [many
    epochs](auto.md#many-epochs), or 0 for none. Weight decay that is `auto` follows it."""
    adversarial: AdversarialConfig | None = None
    """Turns on [adversarial training](tasks.md#adversarial-training). `fgm` or `pgd` alone is
    short for a section with that `name`."""

    @property
    def budget(self) -> dict[str, float]:
        """The budget key that is set, with its value. It is empty for the default budget."""
        return {key: getattr(self, key) for key in BUDGETS if getattr(self, key) is not None}

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        if len(self.budget) > 1:
            keys = " and ".join(f"train.{key}" for key in self.budget)
            raise ValueError(f"{keys} each set the length of the run. Keep one.")
        return self

    def with_steps(self, steps: int) -> Self:
        return self.replace(**dict.fromkeys(BUDGETS) | {"steps": steps})


class LogConfig(Section):
    tensorboard: bool = False
    """Whether to write TensorBoard events to `OUT/tensorboard`. Needs the `tensorboard` extra."""
    wandb: str | None = None
    """The Weights & Biases project to send the config and metrics to. Needs the `wandb` extra."""
    profile: tuple[Count, Count] | None = None
    """The first and the last step to [record with the PyTorch profiler](speed.md#profiling), as in
    `[10, 12]`. One number is short for that step alone."""

    @field_validator("profile", mode="before")
    @classmethod
    def _accept_single_step(cls, value: Any) -> Any:
        if value is None or (isinstance(value, list | tuple) and len(value) == 2):
            return value
        if isinstance(value, bool) or not str(value).isdecimal() or not int(value):
            raise ValueError(
                "name a step from 1 on, or the first and the last, as in log.profile=[10,12]."
            )
        return value, value

    @field_validator("profile")
    @classmethod
    def _check_order(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and steps[0] > steps[1]:
            raise ValueError(f"the first step comes first: write [{steps[1]},{steps[0]}].")
        return steps


class Config(Section):
    """Everything about a run. Only `data.train` and `out` have no default."""

    out: Location | None = None
    """The run's folder, or a URL on [an object store](parallel.md#object-stores)."""
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    """What the model learns. See [objectives.md](objectives.md) and [tasks.md](tasks.md)."""
    data: DataConfig = Field(default_factory=DataConfig)
    """The training and validation data. See [data.md](data.md). On a resume, the files and the
    keys for reading them must give the same tokens."""
    tokenizer: TokenizerConfig = Field(default_factory=TokenizerConfig)
    """The tokenizer to load or to train. See [tokenizers.md](tokenizers.md)."""
    target_tokenizer: TokenizerConfig | None = None
    """A separate tokenizer for the target side of `mt`."""
    image: ImageConfig = Field(default_factory=ImageConfig)
    """How images are resized and cut into patches. See
    [images.md](images.md#size-and-preprocessing)."""
    image_tokenizer: ImageTokenizerConfig = Field(default_factory=ImageTokenizerConfig)
    """The VQGAN that `beit` and `dalle` use. See [images.md](images.md#the-image-tokenizer)."""
    audio: AudioFeatureConfig | None = None
    """The [audio features](speech.md) of a new speech model."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    """The model to build or to load. See [models.md](models.md). A key with no default here takes
    the family's value."""
    optim: OptimConfig = Field(default_factory=OptimConfig)
    """The optimizer and the learning-rate schedule. [auto.md](auto.md) explains each `auto`."""
    train: TrainConfig = Field(default_factory=TrainConfig)
    """The length of the run, the batch and the device. Give at most one of the four budgets. It is
    converted once to a number of optimizer steps, rounded up, which the run records."""
    stages: Stages = None
    """Parts of the run with their own mixture, batch size or sequence length. See
    [stages.md](stages.md)."""
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    """When and how to validate. See [evaluation.md](evaluation.md#during-training)."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When to save, and what to keep. See [runs.md](runs.md)."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """DDP, FSDP, HSDP, tensor, context and pipeline parallelism. See [parallel.md](parallel.md)."""
    engine: EngineConfig = Field(default_factory=EngineConfig)
    """Where the data is curated and tokenized, and where a sweep trains. See
    [cluster.md](cluster.md)."""
    log: LogConfig = Field(default_factory=LogConfig)
    """Experiment trackers and the profiler. A run always writes `metrics.jsonl`."""
    hub: HubConfig = Field(default_factory=HubConfig)
    """Uploads to the Hugging Face Hub. See [publishing.md](publishing.md)."""

    @model_validator(mode="after")
    def _check_take_over(self) -> Self:
        if self.train.take_over and not self.model.path:
            raise ValueError("train.take_over: name the Trainer's checkpoint with model.path.")
        if self.train.take_over and self.train.minutes:
            raise ValueError(
                "train.take_over goes on with a schedule in steps. Remove train.minutes."
            )
        return self

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.stages:
            check_stages(self)
            data, stages = with_used_entries(self.data, self.stages)
            vars(self).update(data=data, stages=stages)  # the instance is frozen
        return self

    @model_validator(mode="after")
    def _check_keep_weights(self) -> Self:
        if self.checkpoint.keep_weights and is_remote(self.out or ""):
            raise ValueError("checkpoint.keep_weights needs a local `out`. Raise checkpoint.keep.")
        return self

    @model_validator(mode="after")
    def _check_export(self) -> Self:
        if self.checkpoint.export:
            return self
        users = {
            "hub.repo": self.hub.repo,
            "checkpoint.keep_best": self.checkpoint.keep_best is True,
            "a fine-tuning task": OBJECTIVES[self.objective.name].is_task,
        }
        for name, applies in users.items():
            if applies:
                raise ValueError(f"{name} needs the export. Remove checkpoint.export=false.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _add_empty_sections(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        # A section's default factory would build a validator of its own, which is slow.
        sections = [name for name, field in cls.model_fields.items() if field.default_factory]
        empty: dict[str, Any] = {name: {} for name in sections if values.get(name) is None}
        return {**values, **empty}

    @model_validator(mode="before")
    @classmethod
    def _store_objects(cls, values: Any, info: ValidationInfo) -> Any:
        """Store the datasets, models and tokenizers that the constructor is called with."""
        if info.context == PARSED or not isinstance(values, Mapping):
            return values
        from pretrainer.training.objects import store_objects

        return store_objects(values, must_exist=False)

    def plain(self) -> dict[str, Any]:
        """Return JSON-like values that parse back into an equal config."""
        values = self.model_dump(mode="json")
        for split in ("train", "valid"):
            if corpora := getattr(self.data, split):
                given = [corpus.model_dump(mode="json", exclude_unset=True) for corpus in corpora]
                values["data"][split] = given
        return values


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
