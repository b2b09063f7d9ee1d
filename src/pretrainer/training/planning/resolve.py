"""Turns a config into a `ResolvedRun`: each `auto` gets a value, and the budget a step count."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pretrainer.core.config import value_or
from pretrainer.core.console import duration, notice
from pretrainer.core.errors import UserError
from pretrainer.core.hub import is_hub_name, pin_revision
from pretrainer.data.sampling.timeline import Timeline
from pretrainer.data.schemas import schema_of
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.base import Objective
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.optim.lr_phases import continue_lr
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.config import ParallelDims
from pretrainer.tasks.base import Task
from pretrainer.training.config import BUDGETS, Config, TrainConfig
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning import kernel_choice, lm_recipe, sizing, speed, stages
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
from pretrainer.training.run_dir.manifest import RunManifest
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
    teacher = data.teacher.model.arch if data.teacher else None
    if manifest is None:
        hardware = find_hardware(config.train, comm)
        plan = Plan.from_json(
            comm.broadcast_object(lambda: plan_for_data(config, data, hardware).to_json())
        )
        dims = speed.choose_parallel_dims(config, plan.arch, hardware, teacher=teacher)
        sampler = data.batch_sampler(plan.config)
    else:
        precision = manifest.config["train"]["precision"]
        hardware = find_hardware(config.train.replace(precision=precision), comm)
        arch = manifest.architecture
        resumed = manifest.resumed_config(config, same_device=False)
        stage = manifest.timeline.phase(previous.step + 1).stage if manifest.timeline else None
        dims = speed.choose_parallel_dims(resumed, arch, hardware, False, stage or 0, teacher)
        if previous_dims := speed.find_previous_dims(config, arch, hardware, manifest.device):
            dims, same_device_run = previous_dims, manifest
            resumed = manifest.resumed_config(config, same_device=True)
        resumed = sizing.with_absolute_paths(resumed)
        sampler = data.batch_sampler(resumed)
        timeline = manifest.timeline or sampler.timeline
        plan = Plan(resumed, arch, timeline, lr_phases=manifest.lr_phases)
        if not manifest.same_budget(config):
            state = TrainerState.read(previous.checkpoint)
            plan = _extend(plan, config.train, data, manifest, state)
            lm_recipe.warn_if_extended_too_far(
                Config.parse(manifest.requested),
                arch,
                plan.timeline.tokens(plan.config.train.steps or 0),
                sampler.num_examples * sampler.workload.tokens,
            )
    examples = ExampleStats.from_sampler(sampler)
    sampler.follow(plan.timeline)

    train = plan.config.train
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
    examples = stats.examples_for(plan.config)
    dims = speed.choose_parallel_dims(config, plan.arch, hardware, teacher=examples.work.teacher)
    dims = speed.choose_pipeline_chunks(plan, hardware, dims, examples)
    plan = replace(plan, config=speed.choose_speed_keys(plan, hardware, dims, examples))
    return _derive(plan, hardware, dims, examples, Backends())


def with_auto_cuda_graphs(run: ResolvedRun) -> ResolvedRun:
    if run.config.train.cuda_graphs != "auto" or not speed.cuda_graphs_pay(run):
        return run
    return replace(run, backends=run.backends._replace(cuda_graphs=True))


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


def with_timeline(run: ResolvedRun, timeline: Timeline) -> ResolvedRun:
    return _with_plan(run, replace(run.plan, timeline=timeline))


def with_timing(
    run: ResolvedRun, seconds_per_step: Sequence[float], spent: float = 0
) -> ResolvedRun:
    """Convert the run's budget in minutes to steps, given the time of a step in each phase.

    `spent` is the seconds of the budget that initialising the model has taken.
    """
    plan = run.plan
    assert plan.minutes is not None
    lay_out = partial(stages.timed_timeline, plan.config, plan.timeline)
    timeline, steps = lay_out(max(60 * plan.minutes - spent, 30 * plan.minutes), seconds_per_step)
    if timeline.tokens(steps) > plan.max_tokens:
        share = plan.max_tokens / timeline.tokens(steps)
        spans = zip(timeline.spans(steps), seconds_per_step, strict=True)
        total = sum(count * seconds for (_, count), seconds in spans)
        timeline, steps = lay_out(share * total, seconds_per_step)
        last = timeline.phases[-1]
        missing = math.ceil(round((plan.max_tokens - timeline.tokens(steps)) / last.step_tokens, 6))
        steps += max(0, missing)
        epochs = plan.max_tokens / (run.examples.count * run.examples.work.tokens)
        notice(
            f"The run ends early, after {epochs:.0f} epochs: more would only memorise this little "
            "text. Add data, or set train.epochs to insist."
        )
    config = stages.in_steps(plan.config, timeline, steps, seconds_per_step)
    return _with_plan(run, Plan(config, plan.arch, timeline))


def _with_plan(run: ResolvedRun, plan: Plan) -> ResolvedRun:
    return _derive(plan, run.hardware, run.dims, run.examples, run.backends)


def _extend(
    plan: Plan, budget: TrainConfig, data: PreparedData, manifest: RunManifest, state: TrainerState
) -> Plan:
    """Give a resumed run the new `budget` of `train.extend`, which counts from step 0."""
    keys = {key: getattr(budget, key) for key in BUDGETS}
    config = plan.config.replace(train=plan.config.train.replace(**keys))
    config = stages.with_minutes_as_tokens(config, plan.timeline, state)
    config = stages.with_requested_ends(config, Config.parse(manifest.requested))
    try:
        config, timeline = stages.replan(config, data, plan.timeline, state.step)
    except stages.BudgetSpent:
        raise UserError(
            f"train.extend: the run has taken {state.step} steps in {duration(state.seconds)}. "
            "Give a larger budget for the whole run, such as train.steps."
        ) from None
    assert config.train.steps is not None
    optim = config.optim.to_settings()
    lr_phases = continue_lr(manifest.lr_history, state.step, optim, config.train.steps)
    return replace(plan, config=config, timeline=timeline, lr_phases=lr_phases)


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
    config: Config, steps: int, batch_size: float, examples: ExampleStats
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
    # Validation computes all logits, so beside a sampled softmax each of its tokens costs more.
    tokens = max(4096, trained_tokens // (20 if config.train.sampled_softmax is True else 10))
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
    mean_batch: float = batch_size  # in examples of the longest length
    if config.stages:
        mean_batch = plan.timeline.tokens(train.steps) / (train.steps * examples.work.tokens)
    seconds_per_step = seconds_per_example(hardware, plan.arch, examples.work) * mean_batch + 0.005
    checkpoint_every = _auto_checkpoint_every(train.steps, seconds_per_step)
    footprint = estimate_footprint(config, plan.arch, hardware, dims, examples.work.teacher)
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
        peak_batch_size=speed.peak_batch_size(config, dims),
        micro_batch_size=int(train.micro_batch_size),
        micro_batch_sizes=speed.micro_batch_sizes(plan, dims),
        steps=train.steps,
        last_step=min(train.steps, train.stop_at or train.steps),
        optim=config.optim.to_settings(),
        validation=_resolve_validation(config, train.steps, mean_batch, examples),
        checkpoint_every=value_or(config.checkpoint.every, checkpoint_every),
        background_save=value_or(config.checkpoint.background, background_save),
        workers=value_or(config.data.workers, workers),
        keep_gathered=dims.uses_fsdp and config.parallel.keep_gathered is True,
        defer_reduce=dims.uses_fsdp and config.parallel.defer_reduce is True,
    )
