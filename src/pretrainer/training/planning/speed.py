"""Chooses the settings that change speed, memory and rounding, but not what a run learns."""

import math
from bisect import bisect_right
from dataclasses import replace
from itertools import product

from pretrainer.core.config import Auto, value_or
from pretrainer.core.console import byte_size, quantity, warn
from pretrainer.core.errors import UserError
from pretrainer.core.processes import usable_cores
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_parameters
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import FSDP_KEYS, ParallelDims, build_parallel_dims, divisors
from pretrainer.training.config import Config, Recompute
from pretrainer.training.planning.cuda_graph_checks import check_cuda_graphs
from pretrainer.training.planning.data_stats import ExampleStats
from pretrainer.training.planning.hardware import Hardware, device_label, seconds_per_example
from pretrainer.training.planning.memory import (
    Footprint,
    Step,
    adamw_state_bytes,
    estimate_footprint,
)
from pretrainer.training.planning.parallel_checks import LayoutRules, can_schedule, round_batch_size
from pretrainer.training.planning.resolved_run import Plan, ResolvedRun
from pretrainer.training.planning.step_time import step_seconds
from pretrainer.training.stages import batch_sizes

# The seconds of training that repay compilation. On a CPU it takes about 40 seconds, and saves an
# eighth of an fp32 step and more in 16 bits, where matmuls are a smaller part of the step.
MIN_SECONDS_TO_COMPILE = {"fp32": 300, "bf16": 100, "fp16": 100}
MIN_GPU_SECONDS_TO_COMPILE = 30  # in 16 bits, where it takes 10 to 25 seconds and halves a step
LAUNCH_SECONDS_PER_LAYER = 0.0045  # for Python to launch a block's forward and backward kernels
MIN_STEPS_FOR_GRAPHS = 100  # which repay the capture
MAX_MEMORY_FOR_GRAPHS = 0.4  # of a GPU, since validation cannot reuse a graph's memory
MIN_FILL_TO_PAD = 0.85  # compiled code and graphs pad to one shape, which slows shorter examples
# The range of tokens in a CPU's micro-batch. More make matmuls no faster and fall out of the cache.
# A large model gains little beyond the minimum, so its activations are also capped in bytes.
MIN_CPU_TOKENS, MAX_CPU_TOKENS = 1024, 2560
MAX_CPU_ACTIVATIONS = 1e9
MAX_GPU_TOKENS = 65536
# From this many numbers in a micro-batch's hidden states, a larger one makes matmuls little faster.
FULL_MICRO_BATCH = 4096 * 4096
MAX_PIPELINE_CHUNKS = 4
MIN_CHUNK_SPEEDUP = 1.02  # that more pipeline chunks must promise, for their memory and traffic
# The fraction of a CPU's memory up to which FSDP may keep whole weights and gradients. It is low
# because a CPU has no trial step: running out of memory kills the process.
SPARE_CPU_MEMORY = 0.25
USABLE_MEMORY = 0.85  # the fraction of a device's memory that `auto` plans to fill
SHARD_ABOVE = 0.25  # the fraction of a device's memory in weights, gradients and optimizer state
MIN_BACKGROUND_BYTES = 2**26  # a smaller checkpoint is written in a moment
MAX_MEDIA_WORKERS, MAX_TEXT_WORKERS = 8, 2


def choose_parallel_dims(
    config: Config,
    arch: Architecture,
    hardware: Hardware,
    new: bool = True,
    first_stage: int = 0,
    teacher: Architecture | None = None,
) -> ParallelDims:
    """Check and return the run's layout, in which `parallel.pipeline_chunks=auto` is still 1."""
    LayoutRules(config, arch, new, first_stage).check(hardware.world_size)
    large = adamw_state_bytes(arch, teacher) > SHARD_ABOVE * hardware.memory
    dims = build_parallel_dims(config.parallel, hardware.world_size, large)
    check_cuda_graphs(config, dims, arch)
    return dims


def find_previous_dims(
    config: Config, arch: Architecture, hardware: Hardware, label: str
) -> ParallelDims | None:
    """Return the layout that a run's device label names, if the hardware and config allow it.

    A resume then keeps that layout, whatever `auto` would choose for a new run.
    """
    parallel = config.parallel
    shards = [parallel.shard]
    if parallel.shard == "auto" and parallel.replicas == 1:
        shards += [True] if parallel.offload else [True, False]
    chunk_counts = [parallel.pipeline_chunks]
    if parallel.pipeline_chunks == "auto" and parallel.pipeline > 1:
        chunk_counts += range(2, arch.layers // parallel.pipeline + 1)
    for shard, chunks in product(shards, chunk_counts):
        keys = parallel.replace(shard=shard, pipeline_chunks=chunks)
        dims = build_parallel_dims(keys, hardware.world_size)
        if device_label(hardware, dims) == label:
            return dims
    return None


def choose_micro_batch_size(
    requested: int | Auto, batch_size: int, dims: ParallelDims, limit: float
) -> int:
    """Return the requested size, or one up to `limit` that preferably splits the batch evenly."""
    per_rank = -(-batch_size // dims.dp)
    if dims.pp > 1:  # a pipeline needs equal micro-batches, and enough to keep its stages busy
        limit = value_or(requested, min(limit, per_rank / (4 * dims.pp)))
    sizes = (x for x in divisors(per_rank) if x <= limit and can_schedule(per_rank // x, dims))
    even = max(sizes, default=1)
    if dims.pp > 1:
        return even
    default = even if even >= min(limit, per_rank) / 2 else int(limit)
    return min(per_rank, value_or(requested, default))


def peak_batch_size(config: Config, dims: ParallelDims) -> int:
    """Return the size of the largest step, in examples of the longest length."""
    own, longest = int(config.train.batch_size), int(config.data.seq_len)
    if not config.stages:
        return own
    tokens = max((x.batch_size or own) * (x.seq_len or longest) for x in config.stages)
    return round_batch_size(-(-tokens // longest), dims)


def micro_batch_sizes(plan: Plan, dims: ParallelDims) -> dict[int, int]:
    """Return each phase's micro-batch size by its first step. Shorter examples allow more."""
    config = plan.config
    size, longest = int(config.train.micro_batch_size), int(config.data.seq_len)
    sizes = {}
    for phase in plan.timeline.phases:
        sizes[phase.start] = size
        is_peak = (phase.batch_size, phase.seq_len) == (peak_batch_size(config, dims), longest)
        if config.stages and not is_peak:
            limit = size * longest // phase.seq_len
            sizes[phase.start] = choose_micro_batch_size("auto", phase.batch_size, dims, limit)
    return sizes


def recompute_levels(arch: Architecture) -> list[Recompute]:
    """Return the model's values of `train.activation_checkpointing`, from the fastest."""
    # A `transformers` class may change a kept result in place, which PyTorch refuses.
    return [False, True] if arch.hf_model else [False, "selective", True]


def full_micro_batch_size(arch: Architecture, dims: ParallelDims, length: float) -> int:
    """Return the micro-batch size above which memory is better spent on saving FSDP's traffic."""
    return math.ceil(FULL_MICRO_BATCH * dims.cp / (arch.hidden_size * length))


def _is_well_filled(examples: ExampleStats) -> bool:
    return examples.work.tokens >= MIN_FILL_TO_PAD * examples.max_tokens


def _worth_compiling(plan: Plan, hardware: Hardware, examples: ExampleStats) -> bool:
    arch, train = plan.arch, plan.config.train
    if hardware.device.type == "mps" or arch.encoder != "transformer":
        return False
    if train.fp8 and hardware.device.type == "cuda":
        return True  # float8 gains only if its casts are fused
    if arch.hf_model:
        return False  # a `transformers` class may not compile
    if hardware.device.type == "cpu" and "relative" in arch.positions.kinds:
        return False  # the backward pass of the position bias compiles to slow code
    if hardware.native and hardware.precision == "fp32":
        return False  # the kernels in C leave little to fuse
    total_examples = plan.timeline.tokens(train.steps or 0) / examples.work.tokens
    seconds = total_examples * seconds_per_example(hardware, arch, examples.work)
    well_filled = _is_well_filled(examples)
    if hardware.device.type == "cuda" and hardware.precision != "fp32":
        return well_filled and seconds >= MIN_GPU_SECONDS_TO_COMPILE
    return well_filled and seconds >= MIN_SECONDS_TO_COMPILE[hardware.precision]


def cuda_graphs_pay(run: ResolvedRun) -> bool:
    """Return whether `train.cuda_graphs=auto` is on: if the GPU would wait for Python's launches.

    The choice is not stored, so that a resume may use any layout. A deterministic run therefore
    does without graphs, as its rounding must not depend on that choice.
    """
    train, hardware, arch = run.config.train, run.hardware, run.arch
    if (hardware.device.type, hardware.precision, hardware.world_size) != ("cuda", "bf16", 1):
        return False
    if run.config.objective.name != "lm" or not _is_well_filled(run.examples):
        return False
    if arch.hf_model or arch.encoder != "transformer" or run.dims.splits_model or run.dims.offload:
        return False
    if arch.moe.num_experts:
        return False
    if train.fp8 or train.adversarial or True in (train.deterministic, train.sampled_softmax):
        return False
    gpu_seconds = run.micro_batch_size * seconds_per_example(hardware, arch, run.examples.work)
    return (
        gpu_seconds < LAUNCH_SECONDS_PER_LAYER * arch.layers
        and run.steps >= MIN_STEPS_FOR_GRAPHS
        and run.footprint.needed(run.step) <= MAX_MEMORY_FOR_GRAPHS * hardware.memory
    )


def _choose_step(
    config: Config, footprint: Footprint, hardware: Hardware, examples: ExampleStats
) -> Step:
    """Spend the device's memory where it saves the most time.

    That is first on recomputing less, then on a micro-batch that keeps the matmuls busy, then on
    FSDP's weights and gradients, and last on a larger micro-batch.
    """
    train, parallel, arch, dims = config.train, config.parallel, footprint.arch, footprint.dims
    batch_size = peak_batch_size(config, dims)
    per_rank = -(-batch_size // dims.dp)

    def with_size(step: Step, size: int) -> Step:
        return step._replace(micro_batch_size=size, micro_batches=-(-per_rank // size))

    def fits(step: Step, fraction: float = USABLE_MEMORY) -> bool:
        return footprint.needed(step) <= fraction * hardware.memory

    def with_size_up_to(step: Step, limit: float) -> Step:
        size = choose_micro_batch_size(train.micro_batch_size, batch_size, dims, limit)
        return with_size(step, size)

    def largest(step: Step) -> Step:
        max_tokens: float = MAX_GPU_TOKENS * dims.cp
        if OBJECTIVES[config.objective.name].requirements.is_contrastive:
            max_tokens = math.inf  # with several micro-batches, each needs two forward passes
        elif footprint.cpu:
            one_token = step._replace(micro_batch_size=1, length=1)
            within_cap = MAX_CPU_ACTIVATIONS / footprint.activations(one_token)
            max_tokens = min(max(within_cap, MIN_CPU_TOKENS), MAX_CPU_TOKENS)
        sizes = range(1, int(min(max_tokens / examples.work.tokens, per_rank)) + 1)
        limit = bisect_right(sizes, False, key=lambda size: not fits(with_size(step, size)))
        return with_size_up_to(step, limit)

    given = {key: dims.uses_fsdp and getattr(parallel, key) is True for key in FSDP_KEYS}
    step = with_size_up_to(Step(1, examples.max_tokens, **given), 1)
    fitting = (x for x in recompute_levels(arch) if fits(step._replace(recompute=x)))
    step = step._replace(recompute=value_or(train.activation_checkpointing, next(fitting, True)))
    if dims.uses_fsdp:
        full_size = full_micro_batch_size(arch, dims, examples.max_tokens)
        step = with_size_up_to(step, min(largest(step).micro_batch_size, full_size))
        spare = SPARE_CPU_MEMORY if footprint.cpu else USABLE_MEMORY
        # Both save as much traffic, and the weights take half the memory of the gradients.
        if parallel.keep_gathered == "auto":
            step = step._replace(keep_gathered=fits(step._replace(keep_gathered=True), spare))
        if parallel.defer_reduce == "auto" and largest(step).micro_batches > 1:
            step = step._replace(defer_reduce=fits(step._replace(defer_reduce=True), spare))
    return largest(step)


def _with_compile(plan: Plan, hardware: Hardware, examples: ExampleStats) -> Config:
    config = plan.config
    compiled = value_or(config.train.compile, _worth_compiling(plan, hardware, examples))
    return config.replace(train=config.train.replace(compile=compiled))


def choose_pipeline_chunks(
    plan: Plan, hardware: Hardware, dims: ParallelDims, examples: ExampleStats
) -> ParallelDims:
    """Resolve `parallel.pipeline_chunks`. More chunks shrink the bubble, but take more memory."""
    if dims.pp == 1 or plan.config.parallel.pipeline_chunks != "auto":
        return dims
    config = _with_compile(plan, hardware, examples)
    batch_size = peak_batch_size(config, dims)
    best, to_beat = dims, math.inf
    for chunks in range(1, min(MAX_PIPELINE_CHUNKS, plan.arch.layers // dims.pp) + 1):
        candidate = replace(dims, pp_chunks=chunks)
        if not all(can_schedule(x // dims.dp, candidate) for x in batch_sizes(config).values()):
            break
        footprint = estimate_footprint(
            config, plan.arch, hardware, candidate, examples.work.teacher
        )
        step = _choose_step(config, footprint, hardware, examples)
        if footprint.needed(step) > USABLE_MEMORY * hardware.memory:
            break
        seconds = step_seconds(footprint, step, hardware, examples.work, batch_size)
        if seconds < to_beat:
            best, to_beat = candidate, seconds / MIN_CHUNK_SPEEDUP
    return best


def choose_speed_keys(
    plan: Plan, hardware: Hardware, dims: ParallelDims, examples: ExampleStats
) -> Config:
    """Fill in compilation, the micro-batch size, activation checkpointing and FSDP's keys."""
    config = _with_compile(plan, hardware, examples)
    if config.train.activation_checkpointing not in ("auto", *recompute_levels(plan.arch)):
        raise UserError(
            "train.activation_checkpointing: this model uses the transformers implementation, "
            "which recomputes only whole blocks. Set it to true."
        )
    footprint = estimate_footprint(config, plan.arch, hardware, dims, examples.work.teacher)
    step = _choose_step(config, footprint, hardware, examples)
    train = config.train.replace(
        micro_batch_size=step.micro_batch_size, activation_checkpointing=step.recompute
    )
    parallel = config.parallel
    if dims.uses_fsdp:
        parallel = parallel.replace(**{key: getattr(step, key) for key in FSDP_KEYS})
    elif keys := [f"parallel.{key}" for key in FSDP_KEYS if getattr(parallel, key) is True]:
        warn(f"this run does not use FSDP, so it ignores {' and '.join(keys)}.")
    return config.replace(train=train, parallel=parallel)


def auto_background_save(footprint: Footprint, hardware: Hardware) -> bool:
    """Return whether checkpoints are large, and the host has the memory for a copy of one."""
    in_use = footprint.state if footprint.cpu or footprint.dims.offload else 0
    fits = in_use + footprint.snapshot < 0.5 * hardware.host_memory
    return fits and footprint.checkpoint >= MIN_BACKGROUND_BYTES


def auto_workers(device: str, local_ranks: int, decodes_media: bool) -> int:
    """Choose the number of data-loading processes for one rank.

    A GPU always gets one, since it would idle while the training thread makes a batch. On a CPU
    the model needs the cores too, and loading text costs little compared with a step.
    """
    cores = usable_cores() // local_ranks
    if device == "cpu":
        return max(1, min(MAX_MEDIA_WORKERS, cores // 8)) if decodes_media else 0
    return max(1, min(MAX_MEDIA_WORKERS if decodes_media else MAX_TEXT_WORKERS, cores - 1))


def require_memory(run: ResolvedRun) -> None:
    """Raise if the weights, the gradients and the optimizer's state alone do not fit in memory."""
    hardware, offload = run.hardware, run.dims.offload
    available = hardware.host_memory if offload else hardware.memory
    needed = run.footprint.state
    if needed <= available:
        return
    where = "each rank"
    if hardware.world_size == 1:
        where = "this machine" if offload else f"this {hardware.device.type}"
    more_ranks = (
        "more ranks with parallel.shard=true, or " if hardware.device.type == "cuda" else ""
    )
    if teacher := run.examples.work.teacher:
        raise UserError(
            f"objective.teacher: its {quantity(count_parameters(teacher))} parameters and the "
            f"student's {quantity(count_parameters(run.arch))} need at least {byte_size(needed)}, "
            f"and {where} has {byte_size(available)}. Choose {more_ranks}smaller models."
        )
    raise UserError(
        f"model: {quantity(count_parameters(run.arch))} parameters need at least "
        f"{byte_size(needed)} to train, and {where} has {byte_size(available)}. "
        f"Choose {more_ranks}a smaller model.size, model.layers or model.width."
    )
