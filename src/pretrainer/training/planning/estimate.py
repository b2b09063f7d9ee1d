"""Implements `pretrainer plan`: a run's memory and time on a cluster, and its best layout."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.models.build import build_on_meta
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.config import ParallelConfig, divisors
from pretrainer.training.config import Config
from pretrainer.training.float8 import NEEDS_NEWER_GPU, choose_layers
from pretrainer.training.planning import parallel_checks
from pretrainer.training.planning.data_stats import DataStats, assume_data
from pretrainer.training.planning.device_profile import DeviceProfile
from pretrainer.training.planning.gpu_specs import GPUS, Cluster
from pretrainer.training.planning.hardware import Hardware, find_hardware, seconds_per_example
from pretrainer.training.planning.resolve import resolve_from_stats
from pretrainer.training.planning.resolved_run import ResolvedRun

HOST_MEMORY = 128e9  # bytes per GPU
INTRA_NODE_BANDWIDTH, INTER_NODE_BANDWIDTH = 200e9, 25e9  # bytes per second, per GPU
SAFE_MEMORY_FRACTION = 0.92  # the allocator wastes the rest
MIN_SPEEDUP = 1.15  # that a more complex layout needs over a simpler one to be suggested


class _LocalRanks(Comm):
    """Pretends that `size` ranks share this machine, without starting them."""

    def __init__(self, size: int) -> None:
        self.size = self.local_size = size


def cluster_hardware(config: Config, cluster: Cluster, world_size: int) -> Hardware:
    """Describe the cluster from its GPU's datasheet or, without a GPU name, by measuring here."""
    name = cluster.gpu
    if not name and config.train.device == "cuda" and not torch.cuda.is_available():
        name = "h100"
    if name:
        gpu = GPUS[name]
        if config.train.fp8 and not gpu.float8:
            raise UserError(f"train.fp8: the {name.upper()} has no float8. {NEEDS_NEWER_GPU}")
        peak = gpu.teraflops * 1e12
        flops = {"fp32": peak / 15, "bf16": peak, "fp16": peak}
        profile = DeviceProfile(
            name=name.upper(), precision=gpu.precision, matmul="torch", flops=flops
        )
        precision = value_or(config.train.precision, gpu.precision)
        memory = gpu.gigabytes * 2**30
        device = torch.device("cuda")
        hardware = Hardware(device, profile, precision, memory, HOST_MEMORY, world_size)
    else:
        hardware = find_hardware(config.train, _LocalRanks(world_size))
        flops = hardware.profile.flops
        if hardware.device.type == "cpu":  # the ranks share the cores that were measured
            flops = {key: value / world_size for key, value in flops.items()}
    if cluster.teraflops:
        flops = flops | {hardware.precision: cluster.teraflops * 1e12}
    hardware = replace(hardware, profile=hardware.profile.replace(flops=flops))
    return replace(hardware, memory=cluster.memory * 1e9) if cluster.memory else hardware


def _seconds_per_step(run: ResolvedRun, gpus_per_node: int) -> float:
    """Add up the compute, the communication that it does not hide, and the pipeline bubble."""
    arch, dims, work = run.arch, run.dims, run.examples.work
    examples_per_rank = -(-run.batch_size // dims.dp)
    micro_batches = -(-examples_per_rank // run.micro_batch_size)
    seconds = run.batch_size * seconds_per_example(run.hardware, arch, work)
    if run.kernels.recompute:
        seconds *= 4 / 3

    def ring_seconds(size: float, ranks: int, stride: int) -> float:
        """Time a ring collective. Across nodes, it uses the network cards of all of its GPUs."""
        local_ranks = max(1, gpus_per_node // stride)
        bandwidth = INTRA_NODE_BANDWIDTH
        if ranks > local_ranks:
            bandwidth = min(bandwidth, local_ranks * INTER_NODE_BANDWIDTH)
        return size * (ranks - 1) / ranks / bandwidth

    if run.hardware.device.type == "cuda":
        gradients = run.footprint.gradients
        fsdp = micro_batches * ring_seconds(2 * gradients * dims.dp_shard, dims.dp_shard, dims.tp)
        seconds = max(seconds, fsdp) + 0.1 * min(seconds, fsdp)
        activations = 16 * examples_per_rank * work.tokens * arch.hidden_size * arch.layers
        seconds += ring_seconds(activations / dims.pp, dims.tp, 1)
        seconds += ring_seconds(2 * gradients, dims.dp_replicate, dims.dp_shard * dims.tp)
        if dims.offload:
            seconds += 3 * micro_batches * gradients / INTER_NODE_BANDWIDTH
    return seconds * (1 + (dims.pp - 1) / micro_batches)


def _resolve(config: Config, stats: DataStats, hardware: Hardware) -> ResolvedRun:
    parallel_checks.check_config(config, hardware.world_size, new=True)
    return resolve_from_stats(config, stats, hardware)


def _estimate_costs(run: ResolvedRun, gpus_per_node: int) -> dict[str, Any]:
    """Estimate the run's memory and time, under the names that `plan --json` prints."""
    hardware, footprint = run.hardware, run.footprint
    memory = footprint.peak(
        run.micro_batch_size,
        run.examples.max_tokens,
        recompute=run.kernels.recompute,
        accumulates=run.batch_size > run.micro_batch_size * run.dims.dp,
        background=run.background_save,
    )
    fits = sum(memory.values()) <= SAFE_MEMORY_FRACTION * hardware.memory
    if run.dims.offload:
        fits = fits and footprint.state <= SAFE_MEMORY_FRACTION * hardware.host_memory
    seconds = _seconds_per_step(run, gpus_per_node)
    return {
        "memory": {name: round(size) for name, size in memory.items()},
        "memory_per_device": round(sum(memory.values())),
        "device_memory": round(hardware.memory),
        "fits": fits,
        "checkpoint_bytes": round(footprint.checkpoint),
        "seconds": seconds * run.steps,
        "tokens_per_second": run.batch_size * run.examples.work.tokens / seconds,
    }


def _candidate_layouts(world_size: int, gpus_per_node: int) -> Iterator[ParallelConfig]:
    """Yield the parallel layouts that divide `world_size`, the simpler ones first."""
    tp_sizes = [size for size in divisors(world_size) if size <= gpus_per_node]
    for offload, pp, tp in product((False, True), divisors(world_size), tp_sizes):
        if world_size % (pp * tp):
            continue
        dp = world_size // (pp * tp)
        sharded = ParallelConfig(
            processes=world_size, shard=True, tensor=tp, pipeline=pp, offload=offload
        )
        if not offload:
            yield sharded.replace(shard=False)
        for replicas in divisors(dp):
            if replicas < dp or offload:
                yield sharded.replace(replicas=replicas)


def _suggest_layout(
    config: Config, stats: DataStats, hardware: Hardware, gpus_per_node: int
) -> dict[str, Any] | None:
    """Return the fastest layout that fits in memory, preferring simple ones, or None."""
    best: dict[str, Any] | None = None
    for parallel in _candidate_layouts(hardware.world_size, gpus_per_node):
        try:
            run = _resolve(config.replace(parallel=parallel), stats, hardware)
        except UserError:
            continue
        costs = _estimate_costs(run, gpus_per_node)
        to_beat = MIN_SPEEDUP * best["tokens_per_second"] if best else 0
        if costs["fits"] and costs["tokens_per_second"] > to_beat:
            keys = parallel.model_dump(mode="json", exclude={"processes", "timeout"})
            best = {
                "keys": {f"parallel.{key}": value for key, value in keys.items()},
                "layout_text": str(run.dims),
                **{x: costs[x] for x in ("memory_per_device", "seconds", "tokens_per_second")},
            }
    return best


def estimate_run(config: Config, cluster: Cluster) -> dict[str, Any]:
    """Return the result of `pretrainer plan`, without reading the data or allocating the model."""
    stats = assume_data(config)
    hardware = cluster_hardware(config, cluster, cluster.devices or config.parallel.processes)
    run = _resolve(config, stats, hardware)
    with muted(True):  # each candidate would repeat the config's warnings
        suggested = _suggest_layout(config, stats, hardware, cluster.per_node)
    return {
        "model": run.arch.summary,
        "parameters": build_on_meta(run.arch).num_parameters,
        "vocab_size": run.arch.vocab_size,
        "device": hardware.profile.name,
        "ranks": hardware.world_size,
        "layout": run.dims.as_config_keys(),
        "layout_text": str(run.dims),
        "precision": hardware.precision,
        "fp8_layers": len(choose_layers(run).names) if config.train.fp8 else 0,
        "optimizer": run.optim.name,
        "seq_len": run.examples.seq_len,
        "steps": run.steps,
        "batch_size": run.batch_size,
        "micro_batch_size": run.micro_batch_size,
        "activation_checkpointing": run.kernels.recompute,
        "tokens": round(run.steps * run.batch_size * run.examples.work.tokens),
        **_estimate_costs(run, cluster.per_node),
        "suggested": suggested,
    }
