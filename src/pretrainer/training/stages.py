"""The `stages` of a config, and the checks on them that need no data."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from pretrainer.core.config import Count, Section
from pretrainer.core.console import pluralize
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.sampling.timeline import Timeline
from pretrainer.objectives.config import OBJECTIVES

if TYPE_CHECKING:
    from pretrainer.training.config import Config

EXAMPLE = "'stages=[{until: 0.8, weights: [3, 1]}, {weights: [1, 3]}]'"


class Stage(Section):
    """A part of a run. For a key that it leaves out, it takes the run's own value."""

    until: float | None = None
    """The share of the run's budget at which the stage ends. The last stage has none."""
    weights: tuple[NonNegativeFloat, ...] | None = None
    """The share of the tokens for each entry of `data.train`. An entry with 0 pauses."""
    batch_size: Count | None = None
    """The global batch size. The default is `train.batch_size`."""
    seq_len: Annotated[Count, Field(ge=2)] | None = None
    """The maximum sequence length. The default is `data.seq_len`."""

    @field_validator("until", mode="wrap")
    @classmethod
    def _check_share(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> float | None:
        with suppress(ValidationError):
            if (until := parse(value)) is None or 0 < until <= 1:
                return cast(float | None, until)
        raise ValueError(f"expected a share of the run, such as 0.8, not {value!s:.200}.")

    @field_validator("weights", mode="before")
    @classmethod
    def _require_list(cls, weights: Any) -> Any:
        if isinstance(weights, str | int | float | Mapping):
            raise ValueError("expected a list with a number for each entry of data.train.")
        return weights

    @field_validator("weights")
    @classmethod
    def _check_weights(cls, weights: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if weights is not None and not any(weights):
            raise ValueError("no weight is above 0. Raise one.")
        return weights


def _parse_stages(value: Any) -> Any:
    """Parse each stage, so that a mistake is named as `stages[1].until`. No stages give None."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list of stages, as in {EXAMPLE}.")
    stages = []
    for index, stage in enumerate(value):
        if not isinstance(stage, Mapping | Stage):
            raise UserError(f"stages[{index}]: expected a mapping, as in {EXAMPLE}.")
        for key, setting in dict(stage).items():
            if setting is None and ":" in str(key):  # YAML reads {until:0.8} as one key
                raise UserError(f"stages[{index}]: put a space after the colon in {key}.")
        stages.append(Stage.parse(dict(stage), f"stages[{index}]."))
    return tuple(stages) or None


Stages = Annotated[tuple[Stage, ...] | None, BeforeValidator(_parse_stages)]


def shares_of(stages: Sequence[Stage]) -> list[float]:
    """Return the share of the run that each stage takes."""
    ends = [stage.until or 1.0 for stage in stages]
    return [end - start for start, end in zip([0.0, *ends], ends, strict=False)]


def nearest_step(steps: float) -> int:
    """Round a stage's end to a step. A half goes up, even if it is a hair short of one."""
    return math.floor(round(steps, 6) + 0.5)


def no_steps_error(index: int, last: int, steps: int) -> UserError:
    """Return the error for a stage that is too short. `last` is the index of the last stage."""
    key = f"stages[{min(index, last - 1)}].until"
    return UserError(
        f"{key}: stages[{index}] would get none of the run's {pluralize(steps, 'step')}. "
        "Give it a larger share, raise the budget, or set stages=null."
    )


def _check_ends(stages: Sequence[Stage], steps: int | None) -> None:
    last = len(stages) - 1
    previous = 0.0
    for index, stage in enumerate(stages):
        key, until = f"stages[{index}].until", stage.until
        if index == last and until not in (None, 1):
            raise UserError(
                f"{key}: the last stage runs to the end. Remove its `until`, or add a stage "
                "after it. A stage of {} has the run's own settings."
            )
        if index < last and until is None:
            raise UserError(f"{key}: this key is required in every stage but the last.")
        if index < last and until == 1:
            raise UserError(f"{key}: 1 leaves nothing for the next stage. Lower it.")
        if until and until <= previous:
            raise UserError(
                f"{key}: {until:g} is not after {previous:g}, where the stage before it ends. "
                "Each `until` counts from the start of the run."
            )
        previous = until or 1
    ends = [nearest_step((stage.until or 1) * steps) for stage in stages] if steps else []
    for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end == start:
            raise no_steps_error(index, last, ends[-1])


def check_weight_counts(config: "Config", sources: int | None = None) -> None:
    """Require a weight for each entry of `data.train`, or for each of the `sources` in them.

    The two differ for a saved mixture, so more weights than entries pass while `sources` is None.
    """
    entries = len(config.data.train or ())
    has_unused_entry = len(config.data.corpora("train")) < entries
    for index, stage in enumerate(config.stages or ()):
        count = len(stage.weights) if stage.weights and entries else entries
        if count == entries or (
            count > entries and sources in (None, count) and not has_unused_entry
        ):
            continue
        has = f"data.train has {entries} {'entry' if entries == 1 else 'entries'}"
        if sources and sources > entries:
            has += f" with {sources} corpora"
        raise UserError(
            f"stages[{index}].weights: {has}, and this stage has {pluralize(count, 'weight')}. "
            "Give one for each, in the same order, or set stages=null."
        )


def fixed_length_error(index: int, objective: str) -> UserError:
    return UserError(
        f"stages[{index}].seq_len: the objective {objective} does not cut running text into "
        "examples here, so another length would change or drop records. Set data.seq_len instead."
    )


def check_stages(config: "Config") -> None:
    """Refuse stages that make no sense, as far as the config alone shows it."""
    assert config.stages is not None
    if config.train.take_over:
        raise UserError("stages: train.take_over goes on with a Trainer run's batches. Remove one.")
    _check_ends(config.stages, config.train.steps)
    check_weight_counts(config)
    objective = OBJECTIVES[config.objective.name]
    is_running_text = objective.layout in ("documents", "sentences") and not any(
        corpus.format == "examples" for corpus in config.data.corpora("train")
    )
    for index, stage in enumerate(config.stages):
        if stage.seq_len and not is_running_text:
            raise fixed_length_error(index, config.objective.name)
        if stage.batch_size == 1 and objective.requirements.is_contrastive:
            raise UserError(
                f"stages[{index}].batch_size: one example has none to contrast with. Raise it."
            )


def require_readable_lengths(config: "Config", timeline: Timeline) -> None:
    """Refuse a length at which the sources cannot go on from where they are."""
    lengths = {"data.seq_len": int(config.data.seq_len)}
    for index, stage in enumerate(config.stages or ()):
        lengths[f"stages[{index}].seq_len"] = stage.seq_len or lengths["data.seq_len"]
    longest = timeline.longest_seq_len
    for key, seq_len in lengths.items():
        if longest is None and seq_len != timeline.phases[0].seq_len:
            problem = f"began without stages of length, so it stays at {timeline.phases[0].seq_len}"
        elif longest and seq_len > longest:
            problem = f"was planned for at most {longest} tokens"
        else:
            continue
        raise UserError(
            f"{key}: the run {problem}. To train on at {seq_len}, start a new run with model.path."
        )


def describe_change(now: Any, *known: Any) -> str:
    """Say how a resume's stages, as plain values, differ from the nearest `known` form of them."""
    candidates = []
    for old in known:
        changes = [f"stages had {len(old or ())} entries and has {len(now or ())}"]
        if now and old and len(now) == len(old):
            changes = [
                f"stages[{index}].{key} was {json.dumps(value)} and is {json.dumps(new[key])}"
                for index, (stage, new) in enumerate(zip(old, now, strict=True))
                for key, value in stage.items()
                if value != new[key]
            ]
        candidates.append(changes)
    nearest = min(candidates, key=len)
    return f"{'; '.join(nearest)} (`pretrainer branch` allows other stages)"


def with_used_entries(
    data: DataConfig, stages: tuple[Stage, ...]
) -> tuple[DataConfig, tuple[Stage, ...]]:
    """Keep an entry of `data.train` that has a weight of 0 in the run, if a stage uses it.

    Such an entry would not be read. So the entries' weights move into the stages that have none,
    and each entry gets its share of the whole run instead, which a new tokenizer is trained on.
    """
    entries = data.train or ()
    own = tuple(entry.weight or 0.0 for entry in entries)
    if not any(own) or all(own):
        return data, stages
    rows = [stage.weights or own for stage in stages]
    totals = [
        sum(
            share * row[number] / sum(row)
            for share, row in zip(shares_of(stages), rows, strict=True)
        )
        for number in range(len(entries))
    ]
    if not any(total and not weight for total, weight in zip(totals, own, strict=True)):
        return data, stages
    pairs = zip(entries, totals, strict=True)
    data = data.replace(train=tuple(x.replace(weight=float(f"{total:.6g}")) for x, total in pairs))
    return data, tuple(x.replace(weights=row) for x, row in zip(stages, rows, strict=True))


def source_weights(
    weights: Sequence[float], data: DataConfig, entries: Sequence[int], sizes: Sequence[float]
) -> list[float]:
    """Turn a stage's `weights` into one for each source.

    `entries` says which of the entries that are read each source belongs to. The sources of one
    entry, which is then a saved mixture, share its weight in proportion to their `sizes`.
    """
    if len(weights) != len(data.train or ()):
        return list(weights)
    pairs = zip(weights, data.train or (), strict=True)
    weights = [weight for weight, entry in pairs if entry.weight != 0]
    totals = dict.fromkeys(entries, 0.0)
    for entry, size in zip(entries, sizes, strict=True):
        totals[entry] += size
    return [weights[x] * (size / totals[x]) for x, size in zip(entries, sizes, strict=True)]


def batch_sizes(config: "Config", first_stage: int = 0) -> dict[str, int]:
    """Return the batch sizes that the stages from `first_stage` on use, by key, except `auto`."""
    sizes = {}
    for index, stage in list(enumerate(config.stages or [Stage()]))[first_stage:]:
        if stage.batch_size:
            sizes[f"stages[{index}].batch_size"] = stage.batch_size
        elif config.train.batch_size != "auto":
            sizes["train.batch_size"] = config.train.batch_size
    return sizes
