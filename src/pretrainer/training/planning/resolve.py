"""Turns a config into a `ResolvedRun`: each `auto` gets a value, and the budget a step count."""

import math
from dataclasses import replace
from typing import Any, cast

from pretrainer.core.config import value_or
from pretrainer.core.console import duration, notice
from pretrainer.core.errors import UserError
from pretrainer.core.hub import is_hub_name, pin_revision
from pretrainer.data.schemas import schema_of
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.base import Objective
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.optim.lr_phases import continue_lr
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.config import ParallelDims
from pretrainer.tasks.base import Task
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning import kernel_choice, sizing, speed
from pretrainer.training.planning.data_stats import DataStats, ExampleStats, measure_data
from pretrainer.training.planning.hardware import (
    Hardware,
    find_hardware,
    seconds_per_example,
)
from pretrainer.training.planning.memory import estimate_footprint
from pretrainer.training.planning.resolved_run import (
    Backends,
    Plan,
    ResolvedRun,
    ValidationSettings,
)
from pretrainer.training.run_dir.previous import PreviousRun
from pretrainer.training.state import TrainerState

VALIDATIONS_PER_RUN = 10
MAX_TASK_VALIDATIONS = 30  # however many epochs the task trains for
MIN_COMPARED_EXAMPLES = 256  # in a validation that the best step or early stopping depends on


def resolve_run(
    config: Config, data: PreparedData, previous: PreviousRun, comm: Comm
) -> tuple[ResolvedRun, BatchSampler]:
    """Resolve the settings of a new or a resumed run, and return them with its batch sampler."""
    manifest = previous.manifest
    same_device_run = None
    if manifest is None:
        hardware = find_hardware(config.train, comm)
        plan = Plan.from_json(
            comm.broadcast_object(lambda: plan_for_data(config, data, hardware).to_json())
        )
        dims = speed.choose_parallel_dims(config, plan.arch, hardware)
    else:
        precision = manifest.config["train"]["precision"]
        hardware = find_hardware(config.train.replace(precision=precision), comm)
        arch = manifest.architecture
        resumed = manifest.resumed_config(config, same_device=False)
        dims = speed.choose_parallel_dims(resumed, arch, hardware, new=False)
        if previous_dims := speed.find_previous_dims(config, arch, hardware, manifest.device):
            dims, same_device_run = previous_dims, manifest
            resumed = manifest.resumed_config(config, same_device=True)
        plan = Plan(sizing.with_absolute_paths(resumed), arch, lr_phases=manifest.lr_phases)
    sampler = data.batch_sampler(plan.config)
    examples = ExampleStats.from_sampler(sampler)

    train = plan.config.train
    if manifest and not manifest.same_budget(config):
        state = TrainerState.read(previous.checkpoint)
        steps = _extended_steps(config.train, sampler.batch_size, examples, state)
        train = train.with_steps(steps)
        optim = plan.config.optim.to_settings()
        plan = replace(plan, lr_phases=continue_lr(manifest.lr_history, state.step, optim, steps))
    train = train.replace(
        deterministic=kernel_choice.is_deterministic(config, hardware.device, manifest)
    )
    stored = _with_best_step_keys(plan.config.replace(train=train), sampler.objective, data)
    if data.base and is_hub_name(data.base.name):  # pin the commit, so a resume runs the same code
        path = pin_revision(data.base.name, data.base.folder)
        stored = stored.replace(model=stored.model.replace(path=path))
    plan = replace(plan, config=stored)
    if not same_device_run:
        dims = speed.choose_pipeline_chunks(plan, hardware, dims, examples)
    plan = replace(plan, config=speed.choose_speed_keys(plan, hardware, dims, examples))
    backends = kernel_choice.choose_backends(hardware, same_device_run)
    return _derive(plan, hardware, dims, examples, backends), sampler


def plan_for_data(config: Config, data: PreparedData, hardware: Hardware) -> Plan:
    config = data.with_options(config)
    return sizing.make_plan(config, measure_data(config, data), hardware)


def resolve_from_stats(config: Config, stats: DataStats, hardware: Hardware) -> ResolvedRun:
    """Resolve a new run from statistics of its data, as `pretrainer plan` does."""
    plan = sizing.make_plan(config, stats, hardware)
    dims = speed.choose_parallel_dims(config, plan.arch, hardware)
    examples = stats.examples_for(plan.config)
    dims = speed.choose_pipeline_chunks(plan, hardware, dims, examples)
    plan = replace(plan, config=speed.choose_speed_keys(plan, hardware, dims, examples))
    return _derive(plan, hardware, dims, examples, Backends())


def with_arch(run: ResolvedRun, arch: Architecture) -> ResolvedRun:
    return _with_plan(run, replace(run.plan, arch=arch))


def with_train_keys(run: ResolvedRun, **changes: Any) -> ResolvedRun:
    """Return the run with other values for some keys of its `train` section."""
    config = run.config.replace(train=run.config.train.replace(**changes))
    return _with_plan(run, replace(run.plan, config=config))


def with_parallel_keys(run: ResolvedRun, **changes: Any) -> ResolvedRun:
    """Return the run with other values for keys of `parallel` that leave its layout as it is."""
    config = run.config.replace(parallel=run.config.parallel.replace(**changes))
    return _with_plan(run, replace(run.plan, config=config))


def with_timing(run: ResolvedRun, seconds_per_step: float) -> ResolvedRun:
    """Convert the run's budget in minutes to steps, given the measured time of a step."""
    plan = run.plan
    assert plan.minutes is not None
    steps = max(1, round(60 * plan.minutes / seconds_per_step))
    if steps > plan.max_steps:
        steps = math.ceil(plan.max_steps)
        notice(
            f"The run ends early, after {sizing.max_epochs(plan.config)} epochs: more would only "
            "memorise this little text. Add data, or set train.epochs to insist."
        )
    config = plan.config.replace(train=plan.config.train.with_steps(steps))
    return _with_plan(run, Plan(config, plan.arch))


def _with_plan(run: ResolvedRun, plan: Plan) -> ResolvedRun:
    return _derive(plan, run.hardware, run.dims, run.examples, run.backends)


def _extended_steps(
    train: TrainConfig, batch_size: int, examples: ExampleStats, state: TrainerState
) -> int:
    """Return the length of a run under `train.extend`. The new budget counts from step 0."""
    steps = sizing.budget_steps(train, batch_size, examples)
    if train.minutes:
        steps_timed = state.step - state.first_step
        steps = state.first_step + round(60 * train.minutes * steps_timed / state.seconds)
    if steps is None or steps <= state.step:
        raise UserError(
            f"train.extend: the run has taken {state.step} steps in {duration(state.seconds)}. "
            "Give a larger budget for the whole run, such as train.steps."
        )
    return steps


def _with_best_step_keys(config: Config, objective: Objective, data: PreparedData) -> Config:
    """Fill in `validation.metric` and `checkpoint.keep_best`."""
    validation, checkpoint = config.validation, config.checkpoint
    metric = "loss"
    keep_best = False
    if objective.is_task:
        if validation.tokens != "auto":
            raise UserError("validation.tokens: a task is judged on all of its data. Remove it.")
        held_out = data.held_out(objective)
        metric = cast(Task, objective).reported_metrics(held_out)[0]
        # In cross-validation, choosing a step by a fold's own predictions would bias its score.
        if held_out and validation.every and not config.data.folds:
            keep_best = metric != "loss"
    return config.replace(
        validation=validation.replace(metric=value_or(validation.metric, metric)),
        checkpoint=checkpoint.replace(keep_best=value_or(checkpoint.keep_best, keep_best)),
    )


def _resolve_validation(
    config: Config, steps: int, batch_size: int, examples: ExampleStats
) -> ValidationSettings:
    """Choose how often and how much to validate. `auto` costs about 3% of the training time."""
    validation, objective = config.validation, OBJECTIVES[config.objective.name]
    keep_best = config.checkpoint.keep_best is True
    every = validation.every
    if every == "auto" and objective.is_task:
        every = math.ceil(max(examples.count / batch_size, steps / MAX_TASK_VALIDATIONS))
    elif every == "auto":
        every = max(10, math.ceil(steps / VALIDATIONS_PER_RUN))
    trained_tokens = (every or 0) * int(batch_size * examples.work.tokens)  # between validations
    tokens = max(4096, trained_tokens // 10)
    if keep_best or validation.patience is not None or objective.requirements.is_contrastive:
        tokens = max(tokens, round(MIN_COMPARED_EXAMPLES * examples.work.tokens))
    return ValidationSettings(
        every=every,
        tokens=value_or(validation.tokens, tokens),
        metric=validation.metric,
        patience=validation.patience,
        min_delta=validation.min_delta,
        keep_best=keep_best,
    )


def _auto_checkpoint_every(steps: int, seconds_per_step: float) -> int:
    """Return a fifth of the run, but at least about 20 seconds and at most about 10 minutes."""
    return math.ceil(min(max(steps / 5, 20 / seconds_per_step), 600 / seconds_per_step))


def _derive(
    plan: Plan, hardware: Hardware, dims: ParallelDims, examples: ExampleStats, backends: Backends
) -> ResolvedRun:
    """Decide the settings that are not stored, and that each command therefore decides again."""
    config, train = plan.config, plan.config.train
    assert train.steps is not None
    batch_size = int(train.batch_size)
    seconds_per_step = seconds_per_example(hardware, plan.arch, examples.work) * batch_size + 0.005
    checkpoint_every = _auto_checkpoint_every(train.steps, seconds_per_step)
    footprint = estimate_footprint(config, plan.arch, hardware, dims)
    background_save = speed.auto_background_save(footprint, hardware)
    is_media = schema_of(OBJECTIVES[config.objective.name].layout).is_media
    workers = speed.auto_workers(hardware.device.type, hardware.local_size, is_media)
    return ResolvedRun(
        plan=plan,
        hardware=hardware,
        dims=dims,
        examples=examples,
        backends=backends,
        kernels=kernel_choice.choose_kernels(plan, hardware, backends),
        batch_size=batch_size,
        micro_batch_size=int(train.micro_batch_size),
        steps=train.steps,
        last_step=min(train.steps, train.stop_at or train.steps),
        optim=config.optim.to_settings(),
        validation=_resolve_validation(config, train.steps, batch_size, examples),
        checkpoint_every=value_or(config.checkpoint.every, checkpoint_every),
        background_save=value_or(config.checkpoint.background, background_save),
        workers=value_or(config.data.workers, workers),
        keep_gathered=dims.uses_fsdp and config.parallel.keep_gathered is True,
        defer_reduce=dims.uses_fsdp and config.parallel.defer_reduce is True,
    )
