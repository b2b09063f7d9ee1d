"""Implements `pretrainer plan`: a run's memory and time on a cluster, and its best layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.models.build import build_on_meta
from pretrainer.models.costs import count_flops, parameter_counts
from pretrainer.parallel.comm import LocalRanks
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
from pretrainer.training.planning.scaling_rules import assuming_a_gpu, given_model_size
from pretrainer.training.planning.stage_estimates import describe_stages, run_seconds

HOST_MEMORY = 128e9  # bytes per GPU
SAFE_MEMORY_FRACTION = 0.92  # the allocator wastes the rest
MIN_SPEEDUP = 1.15  # that a more complex layout needs over a simpler one to be suggested
MIN_CONTEXT_SLICE = 2048  # the fewest tokens of a sequence that a suggestion leaves on a rank
SCHEDULE_KEYS = ("lr", "schedule", "warmup", "decay", "lr_floor")
ASSUMED_STEPS = 10_000  # for a budget in epochs, whose length only the data can tell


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
        hardware = find_hardware(config.train, LocalRanks(world_size))
        flops = hardware.profile.flops
        if hardware.device.type == "cpu":  # the ranks share the cores that were measured
            flops = {key: value / world_size for key, value in flops.items()}
    if cluster.teraflops:
        flops = flops | {hardware.precision: cluster.teraflops * 1e12}
    profile = hardware.profile.replace(flops=flops)
    hardware = replace(hardware, profile=profile, from_datasheet=bool(name or cluster.teraflops))
    return replace(hardware, memory=cluster.memory * 1e9) if cluster.memory else hardware


def _estimate_costs(run: ResolvedRun, gpus_per_node: int) -> dict[str, Any]:
    """Estimate the run's memory and time, under the names that `plan --json` prints."""
    hardware, footprint = run.hardware, run.footprint
    memory = footprint.peak(run.step, run.background_save)
    fits = sum(memory.values()) <= SAFE_MEMORY_FRACTION * hardware.memory
    if run.dims.offload:
        fits = fits and footprint.state <= SAFE_MEMORY_FRACTION * hardware.host_memory
    seconds = run_seconds(run, gpus_per_node)
    return {
        "memory": {name: round(size) for name, size in memory.items()},
        "memory_per_device": round(sum(memory.values())),
        "device_memory": round(hardware.memory),
        "fits": fits,
        "checkpoint_bytes": round(footprint.checkpoint),
        "seconds": seconds,
        "tokens_per_second": run.tokens / seconds,
    }


def _candidate_layouts(run: ResolvedRun, gpus_per_node: int) -> Iterator[ParallelConfig]:
    """Yield the parallel layouts that divide the run's ranks, the simpler ones first."""
    ranks = run.hardware.world_size
    sizes = divisors(ranks)
    tp_sizes = [x for x in sizes if x <= gpus_per_node]
    cp_sizes = [x for x in sizes if x == 1 or run.examples.seq_len >= x * MIN_CONTEXT_SLICE]
    ep_sizes = divisors(math.gcd(ranks, run.arch.moe.num_experts or 1))
    for offload, pp, tp, cp, ep in product((False, True), sizes, tp_sizes, cp_sizes, ep_sizes):
        if ranks % (pp * tp * cp):
            continue
        weight_ranks = ranks // (pp * tp)
        sharded = ParallelConfig(
            processes=ranks,
            shard=True,
            tensor=tp,
            context=cp,
            pipeline=pp,
            expert=ep,
            offload=offload,
        )
        if not offload and (weight_ranks == 1 or pp * tp * cp * ep == 1):
            yield sharded.replace(shard=False)
        for replicas in divisors(weight_ranks):
            if replicas < weight_ranks or offload:
                yield sharded.replace(replicas=replicas)


def _suggested_keys(parallel: ParallelConfig, given: ParallelConfig) -> dict[str, Any]:
    """Return the keys that turn the `given` layout into `parallel`."""
    keys = parallel.model_dump(mode="json", exclude={"processes", "timeout"})
    if parallel.expert == given.expert == 1:
        del keys["expert"]
    return {
        f"parallel.{key}": value
        for key, value in keys.items()
        if value != "auto" or getattr(given, key) != "auto"
    }


def _suggest_layout(
    config: Config, stats: DataStats, planned: ResolvedRun, gpus_per_node: int
) -> dict[str, Any] | None:
    """Return the fastest layout that fits in memory, preferring simple ones, or None."""
    hardware, work = planned.hardware, planned.examples.work
    rules = parallel_checks.LayoutRules(config, planned.arch, new=True)
    without_overhead = work.tokens / seconds_per_example(hardware, planned.arch, work)
    best: dict[str, Any] | None = None
    to_beat = 0.0
    for parallel in _candidate_layouts(planned, gpus_per_node):
        if to_beat >= without_overhead:
            break
        if rules.problem(parallel, hardware.world_size):
            continue
        try:
            run = resolve_from_stats(config.replace(parallel=parallel), stats, hardware)
        except UserError:  # with another batch size, `auto` has chosen another model
            continue
        costs = _estimate_costs(run, gpus_per_node)
        if costs["fits"] and costs["tokens_per_second"] > to_beat:
            to_beat = MIN_SPEEDUP * costs["tokens_per_second"]
            best = {
                "keys": _suggested_keys(parallel, config.parallel),
                "layout_text": str(run.dims),
                **{x: costs[x] for x in ("memory_per_device", "seconds", "tokens_per_second")},
            }
    return best


def estimate_run(
    config: Config, cluster: Cluster, stats: DataStats | None = None
) -> dict[str, Any]:
    """Return the result of `pretrainer plan`, without reading the data or allocating the model.

    Under a budget in epochs, the steps, the tokens and the seconds are None, and an `auto` learning
    rate is that of `ASSUMED_STEPS`. `stats` describe data that is known already.
    """
    if config.train.epochs and (config.model.path or given_model_size(config.model)):
        plan = estimate_run(config.replace(train=config.train.with_steps(ASSUMED_STEPS)), cluster)
        if plan["suggested"]:
            plan["suggested"]["seconds"] = None
        return plan | dict.fromkeys(("steps", "tokens", "stages", "flops", "seconds"))
    stats = stats or assume_data(assuming_a_gpu(config) if cluster.gpu else config)
    hardware = cluster_hardware(config, cluster, cluster.devices or config.parallel.processes)
    parallel_checks.check_config(config, hardware.world_size, new=True)
    run = resolve_from_stats(config, stats, hardware)
    with muted(True):  # each candidate would repeat the config's warnings
        suggested = _suggest_layout(config, stats, run, cluster.per_node)
    return {
        "model": run.arch.summary,
        **parameter_counts(run.arch, build_on_meta(run.arch).num_parameters),
        "vocab_size": run.arch.vocab_size,
        "device": hardware.profile.name,
        "ranks": hardware.world_size,
        "layout": run.dims.as_config_keys(),
        "layout_text": str(run.dims),
        "precision": hardware.precision,
        "fp8_layers": len(choose_layers(run).names) if config.train.fp8 else 0,
        "optimizer": run.optim.name,
        **{key: getattr(run.optim, key) for key in SCHEDULE_KEYS},
        "seq_len": run.examples.seq_len,
        "steps": run.steps,
        "batch_size": run.batch_size,
        "micro_batch_size": run.micro_batch_size,
        "activation_checkpointing": run.kernels.recompute,
        "keep_gathered": run.keep_gathered,
        "defer_reduce": run.defer_reduce,
        "step_text": run.step_summary,
        "tokens": round(run.tokens),
        "stages": describe_stages(run),
        "flops": run.tokens * count_flops(run.arch, run.examples.work) / run.examples.work.tokens,
        **_estimate_costs(run, cluster.per_node),
        "suggested": suggested,
        "predicted_loss": None,
        "prediction": None,
    }
