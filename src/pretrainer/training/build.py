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
from pretrainer.data.schemas import schema_of
from pretrainer.evaluation.reference_logprobs import measure_references
from pretrainer.model_io.inheritance import BASE_FOLDER, Inheritance
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import Kernels
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast
from pretrainer.parallel.mesh import Mesh
from pretrainer.training.callbacks.checkpointer import read_state, restore
from pretrainer.training.callbacks.validator import with_rules
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.initial_weights import from_base, from_scratch, require_writable_end
from pretrainer.training.inputs.corpora import PreparedData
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
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.disk_space import require_disk_space
from pretrainer.training.run_dir.manifest import RunManifest, describe_data
from pretrainer.training.trainer import State, Trainer
from pretrainer.training.trial_step import try_a_step

TO_CONNECT, TO_COMPILE = 120, 1800  # seconds beyond parallel.timeout


@dataclass(frozen=True)
class Ready:
    trainer: Trainer
    record: RunManifest
    hardware: Hardware
    too_long: Counter[str]  # training records, by their fate
    inheritance: Inheritance


def _extended_steps(config: Config, batches: BatchSampler, state: State) -> int:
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
    config: Config, inputs: PreparedData, record: RunManifest | None, state: State, comm: Comm
) -> tuple[Plan, Hardware, BatchSampler]:
    precision = record.config["train"]["precision"] if record else config.train.precision
    hardware = find_hardware(config.replace(train=config.train.replace(precision=precision)), comm)
    if record is None:
        plan = Plan.parse(
            comm.broadcast_object(lambda: make_plan(config, inputs, hardware).plain())
        )
        return plan, hardware.laid_out(config, plan.arch), inputs.batches(plan.config)
    hardware = hardware.laid_out(config, arch := record.architecture)
    resolved = portable(record.continued(config, hardware.name == record.device))
    parallel_checks.require_shape(arch, hardware.dims)
    parallel_checks.require_batch(int(resolved.train.batch_size), hardware.dims, uneven=True)
    batches = inputs.batches(resolved)
    if not record.same_budget(config):
        steps = _extended_steps(config, batches, state)
        resolved = resolved.replace(train=resolved.train.with_steps(steps))
    return Plan(hardware.choose_speed(resolved, arch, batches), arch), hardware, batches


def _warm_up(
    trainer: Trainer, requested: Config, hardware: Hardware, kernels: Callable[[Config], Kernels]
) -> None:
    """Try a step and compile, off the clock."""
    try_a_step(trainer, requested, hardware, kernels)
    if trainer.model.kernels.compile and hardware.dims.split:  # the trial compiled a stand-in
        trainer.forward_backward(trainer.step_input(trainer.state.step + 1))
        trainer.parallel_model.zero_grad()


def _time_for_timing(minutes: float) -> float:
    """Return seconds. The first step waits for them, which only a long run can afford."""
    return min(max(0.5, min(3 * minutes, 2.5), minutes / 4), 20)


def _spare_the_heap(arch: Architecture, hardware: Hardware) -> None:
    """Gathered blocks leave holes among the activations, which add half to a rank's memory."""
    block = count_block_parameters(arch) // (arch.layers + arch.decoder_layers) // hardware.dims.tp
    if hardware.dims.sharded and hardware.device.type == "cpu" and block >= 2**21:
        keep_only_below(block)  # in bytes, half of the smallest buffer that holds a block


def _require_no_leak(trainer: Trainer) -> None:
    """Only a trial shows what a class of `transformers` lets a token see."""
    model: Any = trainer.model
    if not model.arch.hf_model or model.arch.mask != "causal" or "lm" not in model.arch.head.kinds:
        return
    if model.sees_across(isolated=False):
        raise UserError(
            f"objective: this {model.arch.family} reads both ways, so it would see its own "
            "targets. Set objective=mlm, or use a causal model."
        )
    if trainer.batches.objective.isolates and model.sees_across(isolated=True):
        raise UserError(
            f"{model.arch.family} runs as its own class, which lets the texts in a row see "
            "each other. Remove objective.packing and data.isolate_documents."
        )


def _begin(trainer: Trainer, inputs: PreparedData) -> None:
    """Do what a run does once, with its first weights."""
    train, objective = trainer.config.train, trainer.batches.objective
    _require_no_leak(trainer)
    if objective.has_reference:
        parts = [*inputs.records, *inputs.held_out(objective)]
        with autocast(trainer.model.device, train.precision):
            measure_references(
                trainer.parallel_model, objective, parts, train.micro_batch_size, trainer.comm
            )
    if train.take_over and inputs.base:
        from pretrainer.training.hf_trainer.resume import take_over

        take_over(trainer, inputs.base)


def _with_pinned_base(config: Config, inputs: PreparedData) -> Config:
    """Name a model from the Hub by its commit, so that a resume runs the same code."""
    if not inputs.base or not is_hub_name(inputs.base.name):
        return config
    path = pinned(inputs.base.name, inputs.base.folder)
    return config.replace(model=config.model.replace(path=path))


def _is_branch(config: Config, record: RunManifest, folder: RunDir) -> bool:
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
    inputs: PreparedData,
    folder: RunDir,
    record: RunManifest | None,
    step: int,
    comm: Comm,
) -> Ready:
    """Build the trainer of a new run, or of the run `record` at its checkpoint `step`."""
    checkpoint = folder.checkpoints.path(step)
    state = read_state(checkpoint) if step else State()
    plan, hardware, batches = _agreed_plan(config, inputs, record, state, comm)
    too_long = inputs.check(batches.objective)
    hardware.require_memory(plan.config, plan.arch)
    require_disk_space(plan.config, hardware.footprint(plan.config, plan.arch), folder, comm)
    with comm.extend_timeout(TO_CONNECT):
        mesh, seed = Mesh(hardware.device, hardware.dims), config.train.seed
    _spare_the_heap(plan.arch, hardware)
    bias = None if step else batches.objective.first_bias(inputs.records)
    if step:
        parallel_model = ParallelModel.allocate(plan.arch, mesh, hardware.precision)
    elif inputs.base:
        if schema_of(batches.objective.layout).is_chat:
            require_writable_end(inputs.base, plan.arch, inputs.tokenizer)
        parallel_model = from_base(
            inputs.base, plan.arch, mesh, hardware.precision, seed, bias, comm.is_main
        )
        announce_heads(inputs.base, parallel_model.arch)
    else:
        parallel_model = from_scratch(plan.arch, mesh, hardware.precision, seed, bias)
    (matmul, native), arch = backends(hardware, record), parallel_model.arch

    def kernels_for(config: Config) -> Kernels:
        isolated = batches.objective.isolates
        return choose_kernels(config, arch, hardware.device.type, matmul, native, isolated)

    parallel_model.model.set_kernels(kernels_for(plan.config))
    resolved = _with_pinned_base(with_rules(plan.config, batches.objective, inputs), inputs)
    deterministic = is_deterministic(config, hardware.device, record)
    resolved = resolved.replace(train=resolved.train.replace(deterministic=deterministic))
    trainer = Trainer(resolved, parallel_model, batches, comm, hardware.peak_flops()[0] * comm.size)
    if step:
        restore(trainer, checkpoint)
    else:
        _begin(trainer, inputs)
    if step < trainer.config.train.steps:
        with comm.extend_timeout(TO_COMPILE):
            _warm_up(trainer, config, hardware, kernels_for)
    if plan.minutes:
        with comm.extend_timeout(0):
            seconds = trainer.seconds_per_step(_time_for_timing(plan.minutes))
        trainer.config = replace(plan, config=trainer.config).timed(seconds).config
    announce(trainer, inputs, hardware)
    base_step = record.base_step if record else None
    record = RunManifest(
        id=record.id if record and not _is_branch(config, record, folder) else os.urandom(8).hex(),
        requested=_requested(config, record),
        config={},
        architecture=arch,
        data=describe_data(inputs),
        device=hardware.name,
        matmul=matmul,
        native=native,
        checkpointed=step > 0,
        base_step=inputs.base.training.get("step") if inputs.base else base_step,
    )
    inheritance = inputs.base.inheritance if inputs.base else Inheritance()
    if step and comm.is_main:  # only rank 0 saves it and exports
        copy = storage.local_copy(checkpoint, lambda name: name.startswith(f"{BASE_FOLDER}/"))
        inheritance = Inheritance.of_checkpoint(copy)
    return Ready(trainer, record.with_config(trainer.config), hardware, too_long, inheritance)


def _requested(config: Config, record: RunManifest | None) -> dict[str, object]:
    """Keep the first command's wording, so that it resumes whichever way the run went on."""
    if record is None:
        return config.plain()
    first = Config.parse(record.requested)
    if not record.same_budget(config):
        first = first.replace(
            train=first.train.replace(**dict.fromkeys(BUDGETS) | config.train.budget)
        )
    return first.plain()
