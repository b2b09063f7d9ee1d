"""Lays a run's stages out in steps, which gives its `Timeline`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.timeline import Phase, Timeline
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.data_stats import ExampleStats, measure_data
from pretrainer.training.stages import Stage, nearest_step, no_steps_error, require_readable_lengths

if TYPE_CHECKING:
    from pretrainer.training.state import TrainerState

ExamplesFor = Callable[[Config], ExampleStats]


class BudgetSpent(UserError):
    """A new budget leaves no step to take."""


@contextmanager
def naming_stage(config: Config, seq_len: int | None) -> Iterator[None]:
    """Reword an error about `data.seq_len`, if it is a stage that asks for this `seq_len`."""
    try:
        yield
    except UserError as error:
        lengths = [stage.seq_len for stage in config.stages or ()]
        if seq_len is None or seq_len not in lengths:
            raise
        key = f"stages[{lengths.index(seq_len)}].seq_len"
        raise UserError(str(error).replace("data.seq_len", key)) from None


class _Layout:
    """Measures each stage of a config whose batch size and length are resolved."""

    def __init__(self, config: Config, examples_for: ExamplesFor) -> None:
        self.config = config
        self.stages = config.stages or (Stage(),)
        self._examples_for = examples_for
        self._examples = cache(self._measure)

    def _measure(self, seq_len: int, weights: tuple[float, ...] | None) -> ExampleStats:
        config = self.config
        data = config.data.replace(seq_len=seq_len)
        with naming_stage(config, seq_len):
            return self._examples_for(config.replace(data=data, stages=(Stage(weights=weights),)))

    def examples(self, index: int) -> ExampleStats:
        stage = self.stages[index]
        return self._examples(stage.seq_len or int(self.config.data.seq_len), stage.weights)

    def phase(self, index: int, start: int, timeline: Timeline) -> Phase:
        examples = self.examples(index)
        weights = dict(zip(timeline.slots(examples.sources), examples.weights, strict=True))
        return Phase(
            start=start,
            stage=index if self.config.stages else None,
            batch_size=self.stages[index].batch_size or int(self.config.train.batch_size),
            seq_len=examples.seq_len,
            weights=tuple(weights.get(slot, 0.0) for slot in range(max(weights) + 1)),
            example_tokens=examples.work.tokens,
        )

    def _epoch_examples(self, seq_len: int) -> int:
        """Count the examples of the sources that any stage draws from."""
        all_weights = [self.examples(index).weights for index in range(len(self.stages))]
        sizes = self._examples(seq_len, self.stages[0].weights).sizes
        return sum(size for size, *weights in zip(sizes, *all_weights, strict=True) if any(weights))

    def step_cost(self, phase: Phase) -> float:
        """Return how much of the budget one step uses, in the budget's unit."""
        if self.config.train.tokens:
            return phase.step_tokens
        if self.config.train.epochs:
            return phase.batch_size / self._epoch_examples(phase.seq_len)
        return 1

    def append(
        self, timeline: Timeline, step: int, first: int, lenient: bool = False
    ) -> tuple[Timeline, int]:
        """Follow `step` with the stages from `first` on. Return the timeline and its last step."""
        (budget,) = self.config.train.budget.values()
        spans = timeline.spans(step)
        spent = sum(steps * self.step_cost(phase) for phase, steps in spans)
        phases = [phase for phase, _ in spans]
        is_under_way = bool(phases) and phases[-1].stage == first
        last, empty = len(self.stages) - 1, []
        for index in range(first, last + 1):
            phase = self.phase(index, step + 1, timeline)
            cost = self.step_cost(phase)
            exact = ((self.stages[index].until or 1) * budget - spent) / cost
            steps = math.ceil(round(exact, 6)) if index == last else nearest_step(exact)
            steps = max(steps, 1 if lenient or not self.config.stages else 0)
            if not steps and (index == last or not (index == first and is_under_way)):
                empty.append(index)
            if steps and not (phases and phases[-1].replace(start=step + 1) == phase):
                phases.append(phase)
            step += steps
            spent += steps * cost
        if empty:
            raise no_steps_error(empty[0], last, step)
        return timeline.replace(phases=tuple(phases)), step


def new_timeline(
    config: Config, examples_for: ExamplesFor, lenient: bool = False
) -> tuple[Timeline, int, list[float]]:
    """Return a new run's timeline, its number of steps, and the cost of a step in each phase.

    The budget must not be in minutes. With `lenient`, a stage that is too short gets one step.
    """
    layout = _Layout(config, examples_for)
    longest = int(config.data.seq_len)
    has_lengths = any(stage.seq_len not in (None, longest) for stage in layout.stages)
    timeline = Timeline(
        sources=layout.examples(0).sources,
        phases=(),
        longest_seq_len=longest if has_lengths else None,
    )
    timeline, steps = layout.append(timeline, 0, 0, lenient)
    return timeline, steps, [layout.step_cost(phase) for phase in timeline.phases]


def timed_timeline(
    config: Config, timeline: Timeline, total_seconds: float, seconds_per_step: Sequence[float]
) -> tuple[Timeline, int]:
    """Give each stage of a new run its share of the time. Also return the number of steps."""
    phases, step, spent = [], 0, 0.0
    stages = config.stages or (Stage(),)
    for stage, phase, seconds in zip(stages, timeline.phases, seconds_per_step, strict=True):
        steps = max(1, round(((stage.until or 1) * total_seconds - spent) / seconds))
        phases.append(phase.replace(start=step + 1))
        step += steps
        spent += steps * seconds
    return timeline.replace(phases=tuple(phases)), step


def _with_ends(config: Config, timeline: Timeline, steps: int) -> Config:
    """Give the config a budget in steps, and each stage's `until` as a share of those."""
    config = config.replace(train=config.train.with_steps(steps))
    if not config.stages:
        return config
    ends = {phase.stage: phase.start + count - 1 for phase, count in timeline.spans(steps)}
    *earlier, last = config.stages
    for index, stage in enumerate(earlier):
        if nearest_step((stage.until or 1) * steps) != ends[index]:
            earlier[index] = stage.replace(until=ends[index] / steps)
    return config.replace(stages=(*earlier, last))


def in_steps(config: Config, timeline: Timeline, steps: int, costs: Sequence[float]) -> Config:
    """Restate a new run's shares of its budget as shares of its steps.

    `costs` is what a step of each phase uses of the budget. If they differ, the warm-up and the
    decay move with the stages, so that `until: 0.8` and `optim.decay=0.2` still meet.
    """
    config = _with_ends(config, timeline, steps)
    if len(set(costs)) == 1:
        return config
    counts = np.array([0, *(count for _, count in timeline.spans(steps))])
    spent = np.cumsum(counts * np.array([0, *costs]))

    def share_of_steps(share: float) -> float:
        return float(np.interp(share, spent / spent[-1], np.cumsum(counts) / steps))

    optim = config.optim
    if optim.warmup != "auto":
        optim = optim.replace(warmup=round(share_of_steps(optim.warmup), 6))
    if optim.decay != "auto":
        optim = optim.replace(decay=round(1 - share_of_steps(1 - optim.decay), 6))
    return config.replace(optim=optim)


def replan(
    config: Config, data: PreparedData, timeline: Timeline, step: int, new_stages: bool = False
) -> tuple[Config, Timeline]:
    """Keep a timeline through `step`, and lay out the later steps from `config`.

    The config is a resolved one, except that its budget may be in tokens or epochs too. The budget
    and each `until` count from step 0. Unless the config has `new_stages`, those that end by
    `step` stay as they are. Return the config with its budget in steps, and the new timeline.
    """
    require_readable_lengths(config, timeline)
    layout = _Layout(config, measure_data(config, data).examples_for)
    timeline = timeline.with_sources(layout.examples(0).sources)
    first = 0 if new_stages or not config.stages else timeline.phase(step + 1).stage or 0
    spent = sum(count * layout.step_cost(phase) for phase, count in timeline.spans(step))
    unit, budget = next(iter(config.train.budget.items()), ("steps", 0))
    if round(budget - spent, 6) <= 0:
        raise BudgetSpent(
            f"train.{unit}: the run has used {spent:.6g} {unit} by step {step}. Give a larger "
            "budget for the whole run."
        )
    if new_stages and (until := layout.stages[0].until):
        cost = layout.step_cost(layout.phase(0, step + 1, timeline))
        if nearest_step((until * budget - spent) / cost) < 1:
            raise UserError(
                f"stages[0].until: the run has used {spent / budget:.3g} of its budget by step "
                f"{step}, so a stage until {until:g} is over. Raise it, or remove the stage."
            )
    timeline, steps = layout.append(timeline, step, first)
    return _with_ends(config, timeline, steps), timeline


def with_requested_ends(config: Config, requested: Config) -> Config:
    """Give a resolved config's stages the `until` that the user wrote, for a new budget."""
    if not config.stages or len(requested.stages or ()) != len(config.stages):
        return config
    pairs = zip(config.stages, requested.stages or (), strict=True)
    return config.replace(stages=tuple(stage.replace(until=x.until) for stage, x in pairs))


def with_minutes_as_tokens(config: Config, timeline: Timeline, state: "TrainerState") -> Config:
    """Convert a new budget in minutes to tokens, at the speed that the run has had so far."""
    if not (minutes := config.train.minutes):
        return config
    first, now = (timeline.tokens(step) for step in (state.first_step, state.step))
    tokens = first + (now - first) * 60 * minutes / state.seconds
    return config.replace(train=config.train.replace(minutes=None, tokens=max(1, round(tokens))))
