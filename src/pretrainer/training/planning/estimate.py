"""The result of `plan`: what a run would need on a cluster, and the layout that suits it best."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from pretrainer.core.config import value_or
from pretrainer.core.console import muted
from pretrainer.core.errors import UserError
from pretrainer.models.build import build_on_meta
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.config import ParallelConfig, build_parallel_dims, divisors
from pretrainer.training.config import Config
from pretrainer.training.planning import parallel_checks
from pretrainer.training.planning.device_profile import Machine
from pretrainer.training.planning.gpu_specs import GPUS, Cluster
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolve import Plan, find_hardware, make_plan
from pretrainer.training.planning.synthetic_data import Sketch

HOST_MEMORY = 128e9  # for each GPU
WITHIN_NODE, BETWEEN_NODES = 200e9, 25e9  # bytes a second, for each GPU
SAFE = 0.92  # of a device's memory; its allocator wastes some
CLEARLY = 1.15


class _Imagined(Comm):
    def __init__(self, size: int) -> None:
        self.size = self.local_size = size


def cluster_hardware(config: Config, cluster: Cluster, ranks: int) -> Hardware:
    absent = config.train.device == "cuda" and not torch.cuda.is_available()
    if name := cluster.gpu or ("h100" if absent else None):
        gpu = GPUS[name]
        speeds = {"fp32": gpu.teraflops * 1e12 / 15} | dict.fromkeys(
            ("bf16", "fp16"), gpu.teraflops * 1e12
        )
        facts = {
            "name": name.upper(),
            "precision": gpu.precision,
            "matmul": "torch",
            "flops": speeds,
        }
        precision, layout = (
            value_or(config.train.precision, gpu.precision),
            build_parallel_dims(config.parallel, ranks),
        )
        memories = gpu.gigabytes * 2**30, HOST_MEMORY
        found = Hardware(torch.device("cuda"), Machine.parse(facts), precision, *memories, layout)
    else:
        found = find_hardware(config, _Imagined(ranks))
        if found.device.type == "cpu":  # the ranks share the cores that were measured
            shared = {key: flops / ranks for key, flops in found.machine.flops.items()}
            found = replace(found, machine=found.machine.replace(flops=shared))
    if cluster.teraflops:
        speeds = {found.precision: cluster.teraflops * 1e12}
        found = replace(found, machine=found.machine.replace(flops=found.machine.flops | speeds))
    return replace(found, memory=cluster.memory * 1e9) if cluster.memory else found


def _step_seconds(plan: Plan, hardware: Hardware, work: Any, per_node: int) -> float:
    """Products, the pipeline's bubble, and the traffic that computing does not hide."""
    train: Any = plan.config.train
    arch, layout, own = plan.arch, hardware.dims, -(-train.batch_size // hardware.dims.dp)
    rounds = -(-own // train.micro_batch_size)
    seconds = train.batch_size * hardware.seconds_for(arch, work)
    seconds *= 4 / 3 if train.activation_checkpointing else 1
    if hardware.device.type == "cuda":
        footprint = hardware.footprint(plan.config, arch)
        weights = footprint.gradients * layout.dp_shard

        def moving(size: float, ranks: int, stride: int) -> float:
            """A ring that spans machines uses the network cards of all its GPUs."""
            near = max(1, per_node // stride)
            speed = WITHIN_NODE if ranks <= near else min(WITHIN_NODE, near * BETWEEN_NODES)
            return size * (ranks - 1) / ranks / speed

        gathering = rounds * moving(2 * weights, layout.dp_shard, layout.tp)
        seconds = max(seconds, gathering) + 0.1 * min(seconds, gathering)
        states = 16 * own * work.tokens * arch.hidden_size * arch.layers / layout.pp
        seconds += moving(states, layout.tp, 1)
        seconds += moving(2 * footprint.gradients, layout.dp_replicate, layout.dp_shard * layout.tp)
        seconds += layout.offload * 3 * rounds * footprint.gradients / BETWEEN_NODES
    return seconds * (1 + (layout.pp - 1) / rounds)


def _forecast(config: Config, sketch: Any, hardware: Hardware, per_node: int) -> dict[str, Any]:
    parallel_checks.require_config(config, hardware.dims.world_size, new=True)
    plan = make_plan(config, sketch, hardware)
    config, arch, hardware = plan.config, plan.arch, hardware.laid_out(config, plan.arch)
    train: Any = config.train
    batches, footprint = sketch.batches(config), hardware.footprint(config, arch)
    background = hardware.saves_in_background(config, arch)
    micro, recompute = train.micro_batch_size, train.activation_checkpointing
    accumulates = train.batch_size > micro * hardware.dims.dp
    memory = footprint.peak(micro, batches.longest, recompute, accumulates, background)
    each = _step_seconds(plan, hardware, batches.work, per_node)
    return {
        "model": arch.summary,
        "parameters": arch,
        "vocab_size": arch.vocab_size,
        "device": hardware.machine.name,
        "ranks": hardware.dims.world_size,
        "layout": hardware.dims.as_config_keys(),
        "layout_text": str(hardware.dims),
        "precision": hardware.precision,
        "optimizer": config.optim.name,
        "seq_len": config.data.seq_len,
        **{key: getattr(train, key) for key in ("steps", "batch_size", "micro_batch_size")},
        "activation_checkpointing": train.activation_checkpointing,
        "tokens": round(train.steps * train.batch_size * batches.work.tokens),
        "memory": {name.replace(" ", "_"): round(size) for name, size in memory.items()},
        "memory_per_device": round(sum(memory.values())),
        "device_memory": round(hardware.memory),
        "fits": sum(memory.values()) <= SAFE * hardware.memory
        and footprint.state * hardware.dims.offload <= SAFE * hardware.host_memory,
        "checkpoint_bytes": round(footprint.checkpoint),
        "seconds": each * train.steps,
        "tokens_per_second": train.batch_size * batches.work.tokens / each,
    }


def _candidates(ranks: int, per_node: int) -> Iterator[ParallelConfig]:
    """Yield layouts, the simpler first."""
    ways = [x for x in divisors(ranks) if x <= per_node]
    for offload, pipeline, tensor in product((False, True), divisors(ranks), ways):
        if ranks % (pipeline * tensor) == 0:
            data, keys = ranks // (pipeline * tensor), {"pipeline": pipeline, "tensor": tensor}
            base = ParallelConfig.parse(
                keys | {"processes": ranks, "offload": offload, "shard": True}
            )
            yield from [] if offload else [base.replace(shard=False)]
            yield from (base.replace(replicas=x) for x in divisors(data) if x < data or offload)


def _suggestion(
    config: Config, sketch: Sketch, hardware: Hardware, per_node: int
) -> dict[str, Any] | None:
    """A more involved layout must promise clearly more than a simpler one that fits."""
    best: dict[str, Any] | None = None
    ranks = hardware.dims.world_size
    for parallel in _candidates(ranks, per_node):
        with suppress(UserError):
            placed = replace(hardware, dims=build_parallel_dims(parallel, ranks))
            found = _forecast(config.replace(parallel=parallel), sketch, placed, per_node)
            if found["fits"] and found["tokens_per_second"] > CLEARLY * (best or {}).get(
                "tokens_per_second", 0
            ):
                keys = parallel.model_dump(mode="json", exclude={"processes", "timeout"})
                best = {"keys": {f"parallel.{key}": value for key, value in keys.items()}}
                best |= {
                    x: found[x]
                    for x in ("layout_text", "memory_per_device", "seconds", "tokens_per_second")
                }
    return best


def estimate_run(config: Config, cluster: Cluster) -> dict[str, Any]:
    sketch = Sketch(config)
    hardware = cluster_hardware(config, cluster, cluster.devices or config.parallel.processes)
    result = _forecast(config, sketch, hardware, cluster.per_node)
    with muted(True):  # each candidate would repeat the config's warnings
        suggested = _suggestion(config, sketch, hardware, cluster.per_node)
    return result | {
        "parameters": build_on_meta(result["parameters"]).num_parameters,
        "suggested": suggested,
    }
