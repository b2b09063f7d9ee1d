"""Estimates the time of an optimizer step under a parallel layout. The estimate is rough."""

from pretrainer.models.costs import Workload, count_flops, count_widening_parameters
from pretrainer.training.planning.hardware import Hardware, seconds_per_example
from pretrainer.training.planning.memory import Footprint, Step

INTRA_NODE_BANDWIDTH, INTER_NODE_BANDWIDTH = 200e9, 25e9  # bytes per second, per GPU
OVERLAP_COST = 0.1  # the fraction of a hidden transfer that its copies still take from compute


def _ring_seconds(size: float, ranks: int, local_ranks: int) -> float:
    """Time an all-gather or a reduce-scatter, of which `local_ranks` fit on one machine.

    Across machines, a ring uses the network cards of all of its local ranks.
    """
    bandwidth = INTRA_NODE_BANDWIDTH
    if ranks > local_ranks:
        bandwidth = min(bandwidth, max(1, local_ranks) * INTER_NODE_BANDWIDTH)
    return size * (ranks - 1) / ranks / bandwidth


def _exposed(transfer: float, compute: float) -> float:
    """Return the seconds that a transfer adds to the compute that it overlaps."""
    return max(0, transfer - compute) + OVERLAP_COST * min(transfer, compute)


def _recomputed_fraction(footprint: Footprint, step: Step, work: Workload) -> float:
    """Return the FLOPs that activation checkpointing adds, as a fraction of those without it."""
    if step.recompute == "selective":
        arch = footprint.arch
        return 2 * count_widening_parameters(arch) * work.tokens / count_flops(arch, work)
    return 1 / 3 if step.recompute else 0


def _data_parallel_seconds(
    footprint: Footprint, step: Step, compute: float, per_node: int
) -> float:
    """Return the time of DDP's and FSDP's collectives that `compute` does not hide."""
    dims, count = footprint.dims, step.micro_batches
    gathers = 1 if step.keep_gathered else 2 * count
    reductions = 1 if step.defer_reduce else count
    experts = footprint.expert_fraction if dims.has_expert_mesh else 0
    gather, reduce = (
        _ring_seconds(size * (1 - experts), dims.dp_shard, per_node // dims.tp)
        + _ring_seconds(size * experts, dims.expert_shard, per_node // dims.ep)
        for size in (footprint.unsharded_weights, footprint.unsharded_gradients)
    )
    all_reduce = 2 * _ring_seconds(
        footprint.gradients, dims.dp_replicate, per_node // (dims.dp_shard * dims.tp)
    )
    # What happens once in a step can overlap only the first forward or the last backward pass.
    forward, backward = compute / count / 3, 2 * compute / count / 3
    regather = 0 if step.keep_gathered else gather
    each_reduce = 0 if step.defer_reduce else reduce
    seconds = _exposed(gather, forward) + _exposed(regather + reduce + all_reduce, backward)
    seconds += (count - 1) * _exposed(2 * regather + each_reduce, forward + backward)
    if dims.offload:  # each shard also crosses the bus to the host, or from it
        shards = gathers * footprint.unsharded_weights + reductions * footprint.unsharded_gradients
        seconds += shards / dims.dp_shard / INTER_NODE_BANDWIDTH
    return seconds


def _teacher_gather_seconds(
    footprint: Footprint, step: Step, compute: float, per_node: int
) -> float:
    """Return the time to all-gather a teacher for each micro-batch, beyond its own `compute`."""
    dims, size = footprint.dims, footprint.teacher.weights
    seconds = step.micro_batches * _ring_seconds(size, dims.dp_shard, per_node)
    loading = (
        step.micro_batches * size / dims.dp_shard / INTER_NODE_BANDWIDTH if dims.offload else 0
    )
    return _exposed(seconds, compute) + loading


def _sequence_seconds(footprint: Footprint, step: Step, tokens: float, per_node: int) -> float:
    """Return the time to send activations for `tokens`, which no compute hides."""
    arch, dims = footprint.arch, footprint.dims
    passes = 3 if step.recompute is True else 2
    layer_tokens = tokens * footprint.local_layers
    # A pass through a block has two all-gathers and two reduce-scatters.
    collectives = 4 * passes + (2 if step.recompute == "selective" else 0)
    hidden = arch.hidden_size * footprint.itemsize / dims.cp
    seconds = collectives * _ring_seconds(layer_tokens * hidden, dims.tp, per_node)
    # In an all-to-all, each rank sends its own share through its own link.
    local = dims.sequence_shards <= per_node
    bandwidth = INTRA_NODE_BANDWIDTH if local else INTER_NODE_BANDWIDTH
    heads = 2 * footprint.queries_and_keys * footprint.itemsize  # with the values and the output
    seconds += passes * layer_tokens * heads * (dims.cp - 1) / dims.cp / bandwidth
    # Each token goes to its experts' ranks and comes back.
    routed = 2 * arch.moe.top_k * arch.hidden_size * footprint.itemsize / dims.sequence_shards
    routed *= (3 if step.recompute else 2) * layer_tokens * len(arch.sparse_layers) / arch.layers
    bandwidth = INTRA_NODE_BANDWIDTH if dims.ep <= per_node else INTER_NODE_BANDWIDTH
    seconds += routed * (dims.ep - 1) / dims.ep / bandwidth
    if dims.pp > 1:  # each stage sends its states on, and their gradients back
        states = 4 * tokens * arch.hidden_size / dims.sequence_shards
        seconds += 2 * dims.pp_chunks * states / INTER_NODE_BANDWIDTH
    return seconds


def step_seconds(
    footprint: Footprint,
    step: Step,
    hardware: Hardware,
    work: Workload,
    batch_size: int,
    gpus_per_node: int = 8,
) -> float:
    """Add up the compute, the communication that it does not hide, and the pipeline bubble."""
    arch, dims = footprint.arch, footprint.dims
    examples = -(-batch_size // dims.dp)  # on the busiest rank
    with_teacher = examples * dims.dp * seconds_per_example(hardware, arch, work)
    work = work._replace(teacher=None)
    seconds = examples * dims.dp * seconds_per_example(hardware, arch, work)
    teacher = with_teacher - seconds
    seconds *= dims.pp * footprint.stage_fraction  # all wait for the rank with the most layers
    seconds *= 1 + _recomputed_fraction(footprint, step, work)
    data_parallel = 0.0
    if hardware.device.type == "cuda":
        seconds += _sequence_seconds(footprint, step, examples * work.tokens, gpus_per_node)
        data_parallel = _data_parallel_seconds(footprint, step, seconds, gpus_per_node)
        teacher += _teacher_gather_seconds(footprint, step, teacher, gpus_per_node)
    bubble = (dims.pp - 1) / (step.micro_batches * dims.pp_chunks)
    return seconds * (1 + bubble) + data_parallel + teacher
