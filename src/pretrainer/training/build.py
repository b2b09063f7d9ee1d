"""From a config and its data to a trainer that is ready for its next step."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.allocator import keep_only_below
from pretrainer.core.console import duration
from pretrainer.core.errors import UserError
from pretrainer.core.hub import is_hub_name, pinned
from pretrainer.core.secrets import without_url_secrets
from pretrainer.evaluation.reference_logprobs import measure_references
from pretrainer.model_io.inheritance import BASE_FOLDER, Inheritance
from pretrainer.models.parallelize import Placed
from pretrainer.nn.config import Architecture, Kernels
from pretrainer.objectives.batch_sampler import Batches
from pretrainer.parallel.comm import Team
from pretrainer.parallel.device import autocast
from pretrainer.parallel.mesh import Grid
from pretrainer.training.callbacks.checkpointer import read_state, restore
from pretrainer.training.callbacks.validator import with_rules
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.initial_weights import from_base, from_scratch, require_writable_end
from pretrainer.training.inputs.corpora import Inputs
from pretrainer.training.planning import parallel_checks
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.kernels import backends, choose_kernels, is_deterministic
from pretrainer.training.planning.resolve import (
    Plan,
    budget_steps,
    find_hardware,
    make_plan,
    portable,
)
from pretrainer.training.report.banner import announce, announce_heads
from pretrainer.training.run_dir.directory import RunFolder
from pretrainer.training.run_dir.disk_space import require_disk_space
from pretrainer.training.run_dir.manifest import RunRecord, describe_data
from pretrainer.training.trainer import State, Trainer
from pretrainer.training.trial_step import try_a_step

TO_CONNECT, TO_COMPILE = 120, 1800  # seconds beyond parallel.timeout


@dataclass(frozen=True)
class Ready:
    trainer: Trainer
    record: RunRecord
    hardware: Hardware
    too_long: Counter[str]  # training records, by their fate
    inheritance: Inheritance


def _extended_steps(config: Config, batches: Batches, state: State) -> int:
    """Return the length of a run whose budget has been replaced. A budget counts from step 0."""
    train = config.train
    steps = budget_steps(train, batches.batch_size, batches)
    if train.minutes:
        steps = round(60 * train.minutes * (state.step - state.first_step) / state.seconds)
        steps += state.first_step
    if steps is None or steps <= state.step:
        raise UserError(
            f"train.extend: the run has taken {state.step} steps in {duration(state.seconds)}. "
            "Give a larger budget for the whole run, such as train.steps."
        )
    return steps


def _agreed_plan(
    config: Config, inputs: Inputs, record: RunRecord | None, state: State, team: Team
) -> tuple[Plan, Hardware, Batches]:
    precision = record.config["train"]["precision"] if record else config.train.precision
    hardware = find_hardware(config.replace(train=config.train.replace(precision=precision)), team)
    if record is None:
        plan = Plan.parse(team.from_leader(lambda: make_plan(config, inputs, hardware).plain()))
        return plan, hardware.laid_out(config, plan.shape), inputs.batches(plan.config)
    hardware = hardware.laid_out(config, shape := record.architecture)
    resolved = portable(record.continued(config, hardware.name == record.device))
    parallel_checks.require_shape(shape, hardware.layout)
    parallel_checks.require_batch(int(resolved.train.batch_size), hardware.layout, uneven=True)
    batches = inputs.batches(resolved)
    if not record.same_budget(config):
        steps = _extended_steps(config, batches, state)
        resolved = resolved.replace(train=resolved.train.with_steps(steps))
    return Plan(hardware.choose_speed(resolved, shape, batches), shape), hardware, batches


def _warm_up(
    trainer: Trainer, requested: Config, hardware: Hardware, kernels: Callable[[Config], Kernels]
) -> None:
    """Try a step and compile, off the clock."""
    try_a_step(trainer, requested, hardware, kernels)
    if trainer.model.kernels.compile and hardware.layout.split:  # the trial compiled a stand-in
        trainer.gradient(trainer.step_input(trainer.state.step + 1))
        trainer.placed.zero_grad()


def _time_for_timing(minutes: float) -> float:
    """Return seconds. The first step waits for them, which only a long run can afford."""
    return min(max(0.5, min(3 * minutes, 2.5), minutes / 4), 20)


def _spare_the_heap(shape: Architecture, hardware: Hardware) -> None:
    """Gathered blocks leave holes among the activations, which add half to a rank's memory."""
    block = shape.block_weights // (shape.layers + shape.decoder_layers) // hardware.layout.tensor
    if hardware.layout.sharded and hardware.device.type == "cpu" and block >= 2**21:
        keep_only_below(block)  # in bytes, half of the smallest buffer that holds a block


def _require_no_leak(trainer: Trainer) -> None:
    """Only a trial shows what a class of `transformers` lets a token see."""
    model: Any = trainer.model
    if not model.shape.foreign or model.shape.mask != "causal" or "lm" not in model.shape.targets:
        return
    if model.sees_across(isolated=False):
        raise UserError(
            f"objective: this {model.shape.family} reads both ways, so it would see its own "
            "targets. Set objective=mlm, or use a causal model."
        )
    if trainer.batches.objective.isolates and model.sees_across(isolated=True):
        raise UserError(
            f"{model.shape.family} runs as its own class, which lets the texts in a row see "
            "each other. Remove objective.packing and data.isolate_documents."
        )


def _begin(trainer: Trainer, inputs: Inputs) -> None:
    """Do what a run does once, with its first weights."""
    train, objective = trainer.config.train, trainer.batches.objective
    _require_no_leak(trainer)
    if objective.has_reference:
        parts = [*inputs.records, *inputs.held_out(objective)]
        with autocast(trainer.model.device, train.precision):
            measure_references(
                trainer.placed, objective, parts, train.micro_batch_size, trainer.team
            )
    if train.take_over and inputs.base:
        from pretrainer.training.hf_trainer.resume import take_over

        take_over(trainer, inputs.base)


def _with_pinned_base(config: Config, inputs: Inputs) -> Config:
    """Name a model from the Hub by its commit, so that a resume runs the same code."""
    if not inputs.base or not is_hub_name(inputs.base.name):
        return config
    path = pinned(inputs.base.name, inputs.base.folder)
    return config.replace(model=config.model.replace(path=path))


def _is_branch(config: Config, record: RunRecord, folder: RunFolder) -> bool:
    """Tell a copy of a run, which trackers must keep apart from it, from a run that was moved."""
    before = record.config["out"]
    if storage.is_remote(before) or folder.remote:
        now = without_url_secrets(str(config.out))
        return before.rstrip("/") != now.rstrip("/")
    if os.path.realpath(before) == os.path.realpath(folder.home):
        return False
    with suppress(UserError, OSError):
        if store.stored_run(Path(before))["id"] == record.id:
            return not os.path.samefile(before, folder.home)  # one disk may be mounted twice
    return not record.same_budget(config)  # the original may lie on another machine


def set_up(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    record: RunRecord | None,
    step: int,
    team: Team,
) -> Ready:
    """Build the trainer of a new run, or of the run `record` at its checkpoint `step`."""
    checkpoint = folder.checkpoints.path(step)
    state = read_state(checkpoint) if step else State()
    plan, hardware, batches = _agreed_plan(config, inputs, record, state, team)
    too_long = inputs.check(batches.objective)
    hardware.require_memory(plan.config, plan.shape)
    require_disk_space(plan.config, hardware.footprint(plan.config, plan.shape), folder, team)
    with team.patiently(TO_CONNECT):
        grid, seed = Grid(hardware.device, hardware.layout), config.train.seed
    _spare_the_heap(plan.shape, hardware)
    bias = None if step else batches.objective.first_bias(inputs.records)
    if step:
        placed = Placed.allocate(plan.shape, grid, hardware.precision)
    elif inputs.base:
        if batches.objective.layout in ("conversations", "preferences"):
            require_writable_end(inputs.base, plan.shape, inputs.tokenizer)
        placed = from_base(
            inputs.base, plan.shape, grid, hardware.precision, seed, bias, team.leads
        )
        announce_heads(inputs.base, placed.shape)
    else:
        placed = from_scratch(plan.shape, grid, hardware.precision, seed, bias)
    (matmul, native), shape = backends(hardware, record), placed.shape

    def kernels_for(config: Config) -> Kernels:
        isolated = batches.objective.isolates
        return choose_kernels(config, shape, hardware.device.type, matmul, native, isolated)

    placed.model.use(kernels_for(plan.config))
    resolved = _with_pinned_base(with_rules(plan.config, batches.objective, inputs), inputs)
    deterministic = is_deterministic(config, hardware.device, record)
    resolved = resolved.replace(train=resolved.train.replace(deterministic=deterministic))
    trainer = Trainer(resolved, placed, batches, team, hardware.peak_flops()[0] * team.size)
    if step:
        restore(trainer, checkpoint)
    else:
        _begin(trainer, inputs)
    if step < trainer.config.train.steps:
        with team.patiently(TO_COMPILE):
            _warm_up(trainer, config, hardware, kernels_for)
    if plan.minutes:
        with team.patiently(0):
            seconds = trainer.seconds_per_step(_time_for_timing(plan.minutes))
        trainer.config = replace(plan, config=trainer.config).timed(seconds).config
    announce(trainer, inputs, hardware)
    base_step = record.base_step if record else None
    record = RunRecord(
        id=record.id if record and not _is_branch(config, record, folder) else os.urandom(8).hex(),
        requested=_requested(config, record),
        config={},
        architecture=shape,
        data=describe_data(inputs),
        device=hardware.name,
        matmul=matmul,
        native=native,
        checkpointed=step > 0,
        base_step=inputs.base.training.get("step") if inputs.base else base_step,
    )
    inheritance = inputs.base.inheritance if inputs.base else Inheritance()
    if step and team.leads:  # only rank 0 saves it and exports
        copy = storage.local_copy(checkpoint, lambda name: name.startswith(f"{BASE_FOLDER}/"))
        inheritance = Inheritance.of_checkpoint(copy)
    return Ready(trainer, record.with_config(trainer.config), hardware, too_long, inheritance)


def _requested(config: Config, record: RunRecord | None) -> dict[str, object]:
    """Keep the first command's wording, so that it resumes whichever way the run went on."""
    if record is None:
        return config.plain()
    first = Config.parse(record.requested)
    if not record.same_budget(config):
        first = first.replace(
            train=first.train.replace(**dict.fromkeys(BUDGETS) | config.train.budget)
        )
    return first.plain()
