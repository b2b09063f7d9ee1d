"""Chooses the settings that change speed, memory and rounding, but not what a run learns."""

import math

from pretrainer.core.config import Auto, value_or
from pretrainer.core.console import byte_size, quantity
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_parameters
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import ParallelDims, build_parallel_dims, divisors
from pretrainer.parallel.launchers import usable_cores
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.planning import parallel_checks
from pretrainer.training.planning.cuda_graph_checks import check_cuda_graphs
from pretrainer.training.planning.data_stats import ExampleStats
from pretrainer.training.planning.hardware import Hardware, seconds_per_example
from pretrainer.training.planning.memory import Footprint, adamw_state_bytes, estimate_footprint
from pretrainer.training.planning.resolved_run import Plan, ResolvedRun

# The seconds of training that repay about 40 seconds of compilation. Compiling saves an eighth of
# an fp32 step, and more in 16 bits, where matmuls are a smaller part of the step.
MIN_SECONDS_TO_COMPILE = {"fp32": 300, "bf16": 100, "fp16": 100}
MIN_FILL_TO_COMPILE = 0.85  # compiled code pads to one shape, which slows shorter examples down
# The range of tokens in a CPU's micro-batch. More make matmuls no faster and fall out of the cache.
# A large model gains little beyond the minimum, so its activations are also capped in bytes.
MIN_CPU_TOKENS, MAX_CPU_TOKENS = 1024, 2560
MAX_CPU_ACTIVATIONS = 1e9
MAX_GPU_TOKENS = 65536
USABLE_MEMORY = 0.85  # the fraction of a device's memory that `auto` plans to fill
SHARD_ABOVE = 0.25  # the fraction of a device's memory in weights, gradients and optimizer state
MIN_BACKGROUND_BYTES = 2**26  # a smaller checkpoint is written in a moment
MAX_MEDIA_WORKERS, MAX_TEXT_WORKERS = 8, 2


def choose_parallel_dims(config: Config, arch: Architecture, hardware: Hardware) -> ParallelDims:
    """Return the run's parallel layout. `parallel.shard=auto` picks FSDP for a large model."""
    state_bytes = adamw_state_bytes(arch) / (config.parallel.tensor * config.parallel.pipeline)
    large = state_bytes > SHARD_ABOVE * hardware.memory
    dims = build_parallel_dims(config.parallel, hardware.world_size, large)
    parallel_checks.check_model(arch, dims)
    check_cuda_graphs(config, dims, arch)
    return dims


def choose_micro_batch_size(
    requested: int | Auto, batch_size: int, dims: ParallelDims, limit: float
) -> int:
    """Return the requested size, or one up to `limit` that preferably splits the batch evenly."""
    per_rank = -(-batch_size // dims.dp)
    if dims.pp > 1:  # a pipeline needs equal micro-batches, and enough to keep its stages busy
        limit = min(value_or(requested, min(limit, per_rank / (4 * dims.pp))), per_rank / dims.pp)
    even = max(size for size in divisors(per_rank) if size == 1 or size <= limit)
    if dims.pp > 1:
        return even
    default = even if even >= min(limit, per_rank) / 2 else int(limit)
    return min(per_rank, value_or(requested, default))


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
    total_examples = (train.steps or 0) * int(train.batch_size)
    seconds = total_examples * seconds_per_example(hardware, arch, examples.work)
    well_filled = examples.work.tokens >= MIN_FILL_TO_COMPILE * examples.max_tokens
    return well_filled and seconds >= MIN_SECONDS_TO_COMPILE[hardware.precision]


def choose_speed_keys(
    plan: Plan, hardware: Hardware, dims: ParallelDims, examples: ExampleStats
) -> TrainConfig:
    """Fill in `train.compile`, `train.micro_batch_size` and `train.activation_checkpointing`."""
    config = plan.config
    compiled = value_or(config.train.compile, _worth_compiling(plan, hardware, examples))
    train = config.train.replace(compile=compiled)
    footprint = estimate_footprint(config.replace(train=train), plan.arch, hardware, dims)

    def examples_that_fit(recompute: bool) -> float:
        free = USABLE_MEMORY * hardware.memory - footprint.static
        free -= footprint.forward_buffers(recompute)
        return free / footprint.activations(1, examples.max_tokens, recompute)

    too_large = examples_that_fit(False) < value_or(train.micro_batch_size, 1)
    recompute = value_or(train.activation_checkpointing, too_large)
    max_tokens: float = MAX_GPU_TOKENS
    if OBJECTIVES[config.objective.name].requirements.is_contrastive:
        max_tokens = math.inf  # with several micro-batches, each needs two forward passes
    elif footprint.cpu:
        within_cap = MAX_CPU_ACTIVATIONS / footprint.activations(1, 1, recompute)
        max_tokens = min(max(within_cap, MIN_CPU_TOKENS), MAX_CPU_TOKENS)
    limit = min(max_tokens / examples.work.tokens, examples_that_fit(recompute)) // 1
    size = choose_micro_batch_size(train.micro_batch_size, int(train.batch_size), dims, limit)
    return train.replace(micro_batch_size=size, activation_checkpointing=recompute)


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
    raise UserError(
        f"model: {quantity(count_parameters(run.arch))} parameters need at least "
        f"{byte_size(needed)} to train, and {where} has {byte_size(available)}. "
        f"Choose {more_ranks}a smaller model.size, model.layers or model.width."
    )
