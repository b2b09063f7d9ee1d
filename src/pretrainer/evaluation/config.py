"""The `validation` config section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    NonNegativeFloat,
    field_serializer,
    model_validator,
)

from pretrainer.core.config import Auto, Count, Section
from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpora, Label
from pretrainer.evaluation.benchmarks.config import BENCHMARKS, refuse_unused_in_scoring
from pretrainer.evaluation.by_source import split_metric


class TaskEntry(Section):
    """A benchmark that runs during training. The other keys are its options, as in `task.*`."""

    model_config = ConfigDict(extra="allow")

    name: Literal["lines", "topics", "choice", "qa", "lm-eval"]
    """The benchmark, as `eval --task` names it. Its [options](#task), such as `limit`, go beside
    this key."""
    data: Corpora | None = None
    """The benchmark's items, written like `data.valid`."""
    every: Count | Auto | None = "auto"
    """The number of steps between two runs of the benchmark, which begin at step 0, or `null` to
    run it only at the end. `auto` is `validation.every`."""
    label: Label | None = None
    """The name under which the scores are logged. The default is that of the file, or else of the
    benchmark."""

    @field_serializer("data")
    def _given_keys(self, data: Corpora | None) -> list[dict[str, Any]] | None:
        return [x.model_dump(mode="json", exclude_unset=True) for x in data] if data else None

    def options(self, key: str) -> Any:
        """Parse and check the benchmark's options. Errors name this entry by `key`."""
        options = BENCHMARKS[self.name].parse(self.model_extra or {}, f"{key}.")
        refuse_unused_in_scoring(options, bool(self.data), f"{key}.")
        if self.data and self.name == "lm-eval":
            raise UserError(f"{key}.data: a task of lm-eval names its own data. Remove this key.")
        if not self.data and self.name in ("choice", "qa"):
            raise UserError(f"{key}.data: {self.name} needs a file of questions. Name it.")
        return options


def _as_entries(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]


class ValidationConfig(Section):
    every: Count | Auto | None = "auto"
    """The number of steps between validations, which begin at step 0, or `null` to validate only at
    the end. `auto` is a tenth of the run, or one epoch for a task."""
    tokens: Count | Auto = "auto"
    """The number of tokens scored in each validation, shared equally among the
    [sources](evaluation.md#each-source). `auto` covers at least 256 examples if validation chooses
    the best step. The final validation scores all the data."""
    metric: str = "auto"
    """The metric that chooses [the best step](runs.md#the-best-step-and-stopping-early), such as
    `acc` or, for one source, `sources.NAME.loss`. `auto` is `loss`, or a task's first metric."""
    patience: Count | None = None
    """Training stops early after this many validations without improvement."""
    min_delta: NonNegativeFloat = 0.0
    """An improvement must be larger than this to count for `patience`."""
    tasks: Annotated[tuple[TaskEntry, ...], BeforeValidator(_as_entries)] = ()
    """The [benchmarks to run during training](evaluation.md#tasks-during-training), as in
    `[{name: choice, data: arc.jsonl, limit: 200}]`."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.min_delta and self.patience is None:
            raise ValueError("min_delta has no effect without patience. Add that, or remove it.")
        for index, entry in enumerate(self.tasks):
            entry.options(f"validation.tasks.{index}")
        return self


def lower_is_better(metric: str) -> bool:
    _, name = split_metric(metric)
    return name.startswith(("loss", "perplexity", "bits_per_byte", "wer", "cer"))
