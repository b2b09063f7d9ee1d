"""What happens before the training clock starts: compiling, a trial step, and timing a budget.

The trial step finds a compiler that fails, or a micro-batch that does not fit in memory. A rank
that fails in the middle of a collective cannot rejoin the others, so the trial uses no
collectives: each rank tries alone, and then all agree on what to change.
"""

import gc
from typing import NamedTuple

import torch

from pretrainer.core.console import notice
from pretrainer.core.errors import first_line
from pretrainer.models.base import ModelBase
from pretrainer.parallel.device import autocast, release_cached_memory, synchronize, to_device
from pretrainer.training.build import Components, assemble_trainer
from pretrainer.training.config import Config
from pretrainer.training.planning.resolve import (
    with_arch,
    with_parallel_keys,
    with_timeline,
    with_timing,
    with_train_keys,
)
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.planning.speed import (
    choose_micro_batch_size,
    full_micro_batch_size,
    recompute_levels,
)
from pretrainer.training.proxy_model import build_proxy_model
from pretrainer.training.step.cuda_graphs import uses_cuda_graphs

COMPILE_TIMEOUT = 1800  # seconds beyond parallel.timeout
MAX_RECOMPILES = 32  # a block is compiled for each stack, kind of layer and micro-batch size
SAFETY_MARGIN = 0.03  # the fraction of a GPU's memory that is left for fragmentation and NCCL


class _Failure(NamedTuple):
    out_of_memory: bool  # otherwise the compiler has failed
    message: str


def _bytes_to_reserve(run: ResolvedRun, components: Components, model: ModelBase) -> int:
    """Return the GPU memory that real steps will hold, beyond what the trial of `model` takes."""
    if run.hardware.device.type == "cpu":
        return 0
    footprint = run.footprint
    needed = SAFETY_MARGIN * run.hardware.memory
    if not run.dims.offload:
        loaded = sum(tensor.nbytes for tensor in components.optimizer.tensors().values())
        needed += footprint.optimizer_state - loaded
    if run.dims.splits_model:  # `model` is the proxy, whose weights and gradients a real step lacks
        needed += footprint.beyond_proxy(run.step)
        needed += 0 if run.dims.offload else footprint.gradients
        needed -= sum(x.nbytes * (2 if x.requires_grad else 1) for x in model.parameters())
    else:  # DDP makes its buckets in the first real step
        needed += footprint.sync_buffers(run.step)
    return max(0, int(needed))


def _trial_steps(run: ResolvedRun, next_step: int) -> list[int]:
    """Return a step for each batch size and length that is still to come, `next_step` last."""
    steps: dict[tuple[int, int], int] = {}
    for step in (next_step, *(start for start in run.timeline.starts if start > next_step)):
        phase = run.timeline.phase(step)
        steps.setdefault((phase.batch_size, phase.seq_len), step)
    return list(steps.values())[::-1]


def _run_trial(run: ResolvedRun, components: Components) -> None:
    """Run each stage's first and last micro-batch forward and backward, at full length."""
    sampler, parallel_model = components.sampler, components.parallel_model
    model = build_proxy_model(run) if run.dims.splits_model else parallel_model.model
    size = _bytes_to_reserve(run, components, model)
    reserved = torch.empty(size, dtype=torch.uint8, device=model.device)
    objective = sampler.objective
    dp_rank, backward = parallel_model.mesh.dp_rank, components.optimizer.backward
    for step in _trial_steps(run, components.state.step + 1):
        batches = sampler.load(step, run.micro_batch_size_at(step), dp_rank, run.dims.dp, True)
        if len(batches) > 2:
            batches = [batches[0], batches[-1]]
        with autocast(model.device, run.hardware.precision), objective.without_collectives():
            on_device = [to_device(batch, model.device) for batch in batches]
            objective.step(model, on_device, sampler.counts(batches), backward)
    synchronize(model.device)
    del reserved


def _find_failure(run: ResolvedRun, components: Components) -> _Failure | None:
    try:
        _run_trial(run, components)
    except torch.OutOfMemoryError as error:
        return _Failure(True, first_line(error))
    except RuntimeError as error:
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise
        inner = getattr(error, "inner_exception", None)  # autotuning allocates memory too
        return _Failure(isinstance(inner, torch.OutOfMemoryError), first_line(error))
    finally:
        components.parallel_model.zero_grad()
    return None


def _with_less_memory(run: ResolvedRun, requested: Config) -> ResolvedRun | None:
    """Change the next memory setting that the user left at `auto`, or return None if none is.

    The settings go in the reverse of the order in which `auto` spends memory on them.
    """
    size = run.micro_batch_size
    problem = f"A micro-batch of {size} does not fit in memory."
    may_shrink = requested.train.micro_batch_size == "auto" and size > 1
    if not may_shrink or size <= full_micro_batch_size(run.arch, run.dims, run.examples.max_tokens):
        for key in ("defer_reduce", "keep_gathered"):
            if getattr(run, key) and getattr(requested.parallel, key) == "auto":
                notice(f"{problem} Trying parallel.{key}=false.")
                return with_parallel_keys(run, **{key: False})
    if may_shrink:
        smaller = choose_micro_batch_size("auto", run.peak_batch_size, run.dims, limit=size // 2)
        notice(f"{problem} Trying {smaller}.")
        return with_train_keys(run, micro_batch_size=smaller)
    levels = recompute_levels(run.arch)
    if requested.train.activation_checkpointing == "auto" and run.kernels.recompute is not True:
        level = levels[levels.index(run.kernels.recompute) + 1]
        notice(f"{problem} Trying train.activation_checkpointing={str(level).lower()}.")
        return with_train_keys(run, activation_checkpointing=level)
    return None


def _fit_to_device(run: ResolvedRun, requested: Config, components: Components) -> ResolvedRun:
    """Compile, and fall back to safer settings until the trial step passes on every rank.

    On a CPU the trial only tests the compiler, since running out of memory kills the process.
    """
    device = run.hardware.device
    components.parallel_model.gradient_sync.reshard()  # an evaluation may have left weights whole
    if run.kernels.compile:
        notice("Compiling; the first time takes up to a minute.")
    while run.kernels.compile or device.type != "cpu":
        if run.kernels.compile:
            torch.compiler.reset()  # past its recompile limit, Dynamo silently runs eagerly
            shapes = len(_trial_steps(run, 1))
            limit = torch._dynamo.config.recompile_limit
            torch._dynamo.config.recompile_limit = max(limit, MAX_RECOMPILES * shapes)
        outcomes = components.comm.all_gather_object(_find_failure(run, components))
        failures = [_Failure(*outcome) for outcome in outcomes if outcome]
        # A traceback or the proxy model may be in a reference cycle.
        if failures or run.dims.splits_model:
            gc.collect()
        release_cached_memory(device)
        if not failures:
            break
        failure = min(failures)  # a compiler failure, if any rank has one
        if not failure.out_of_memory:
            notice(f"Compilation failed ({failure.message}). Training without it, a little slower.")
            run = with_train_keys(run, compile=False)
        elif smaller := _with_less_memory(run, requested):
            run = smaller
        else:
            break  # a real step has no safety margin, so it may fit. If not, its error has the fix
        components.parallel_model.model.set_kernels(run.kernels)
        components.parallel_model.configure_fsdp(run.keep_gathered, run.defer_reduce)
    return run


def _seconds_for_timing(minutes: float) -> float:
    """Return how long to time steps for. That delays the first step, so a short run gets little."""
    return min(max(0.5, min(3 * minutes, 2.5), minutes / 4), 20)


def _time_phases(run: ResolvedRun, components: Components, seconds: float) -> list[float]:
    """Return the time of a step in each phase. Phases with steps of one size are timed once."""
    sizes = [(x.batch_size, x.seq_len, round(x.example_tokens)) for x in run.timeline.phases]
    phases = dict(reversed(list(zip(sizes, run.timeline.phases, strict=True))))
    times = {}
    for size, phase in phases.items():
        timeline = run.timeline.replace(phases=(phase.replace(start=1),))
        components.sampler.follow(timeline)
        trainer = assemble_trainer(with_timeline(run, timeline), components)
        trainer.forward_backward.release_graphs()
        times[size] = trainer.seconds_per_step(seconds / len(phases))
    return [times[size] for size in sizes]


def calibrate(run: ResolvedRun, requested: Config, components: Components) -> ResolvedRun:
    """Try the model on the device, and return the settings that the run finally trains with.

    `requested` is the config as the user gave it.
    """
    comm, state = components.comm, components.state
    run = with_arch(run, components.parallel_model.arch)  # pretrained weights decide `arch.init`
    if state.step < run.steps:
        with comm.extend_timeout(COMPILE_TIMEOUT):
            run = _fit_to_device(run, requested, components)
            # The trial compiled only the proxy model, and captured no CUDA graph.
            if (run.kernels.compile and run.dims.splits_model) or uses_cuda_graphs(run):
                trainer = assemble_trainer(run, components)
                for step in _trial_steps(run, state.step + 1):
                    trainer.forward_backward.release_graphs()
                    trainer.forward_backward(trainer.step_input(step))
                    components.parallel_model.zero_grad()
    if minutes := run.plan.minutes:
        with comm.extend_timeout(0):
            times = _time_phases(run, components, _seconds_for_timing(minutes))
        # Every rank uses rank 0's clock, so that all take the same number of steps.
        run = with_timing(run, times, comm.all_gather_object(state.seconds)[0])
        components.sampler.follow(run.timeline)
    return run
