"""Checks that involve all ranks: the network, collectives, bandwidth and consistency.

Every rank must reach each collective here, so no code that can fail on a single rank may come
before one.
"""

import os
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from pretrainer.core.console import byte_size, pluralize
from pretrainer.core.files import file_digest, value_digest
from pretrainer.diagnostics.results import Check, Context, Finding, host_names
from pretrainer.parallel import network
from pretrainer.parallel.device import synchronize
from pretrainer.parallel.process_group import GlooComm
from pretrainer.training.planning.device_profile import device_name, measure

ALL_REDUCED_BYTES = {"cpu": 2**24, "cuda": 2**28}
MIN_GPU_BANDWIDTH = 1e9  # bytes a second, which is about what 10 Gb/s Ethernet carries
MIN_FRACTION_OF_MEDIAN_SPEED = 0.7
COLLECTIVES_FIX = (
    "Run again with NCCL_DEBUG=INFO to see which link fails. Set NCCL_SOCKET_IFNAME to the "
    "interface that connects the machines, and give a container --ipc=host or a larger --shm-size."
)
ONE_RANK = Finding("one rank; add parallel.processes=N, or start it with a launcher", skipped=True)


def _check_network(context: Context) -> Finding:
    if context.comm.size == 1:
        return ONE_RANK
    machines = pluralize(len(set(host_names(context.comm))), "machine")
    interfaces = network.interfaces()
    selected = os.environ.get(network.GLOO_INTERFACE, "")
    addresses = [
        address for name in selected.split(",") for address in interfaces.get(name, [])[:1]
    ]
    through = f"{selected} ({', '.join(addresses)})" if selected else "the host name's address"
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if context.device.type == "cuda" and not network.nccl_interfaces(nccl, list(interfaces)):
        return Finding(
            f"NCCL_SOCKET_IFNAME={nccl} matches none of {', '.join(interfaces)}",
            network.INTERFACE_FIX,
        )
    return Finding(f"{context.comm.size} ranks on {machines} are connected through {through}")


def _check_open_files(context: Context) -> Finding:
    limit = network.raise_open_file_limit()
    ranks = context.ranks
    needed = network.open_files_needed(ranks)
    if limit is None:
        return Finding("no limit")
    detail = (
        f"the limit is {limit:,}, and a job of {pluralize(ranks, 'rank')} needs up to {needed:,}"
    )
    return Finding(detail, network.open_files_fix(ranks) if limit < needed else None)


def _wrong_collectives(device: torch.device, rank: int, size: int) -> list[str]:
    """Run each collective that training uses on known values, and name those that are wrong."""
    indices = torch.arange(size, dtype=torch.float32, device=device)
    row = indices + size * rank  # the ranks' rows form the matrix of 0 to size * size - 1
    column_sums = size * indices + size * indices.sum()
    expected = {
        "all-reduce": column_sums,
        "broadcast": indices,
        "all-gather": size * indices,
        "reduce-scatter": column_sums[rank : rank + 1],
        "all-to-all": size * indices + rank,
    }
    actual = {name: row.clone() for name in expected} | {"reduce-scatter": row.new_zeros(1)}
    dist.all_reduce(actual["all-reduce"])
    dist.broadcast(actual["broadcast"], 0)
    dist.all_gather(list(actual["all-gather"].split(1)), row[:1].clone())
    dist.reduce_scatter(actual["reduce-scatter"], list(row.clone().split(1)))
    dist.all_to_all_single(actual["all-to-all"], row)
    return [name for name in expected if not torch.allclose(actual[name], expected[name])]


def _check_collectives(context: Context) -> Finding:
    if not isinstance(context.comm, GlooComm):
        return ONE_RANK
    backend = "NCCL" if context.device.type == "cuda" else "gloo"
    if wrong := _wrong_collectives(context.device, context.comm.rank, context.comm.size):
        return Finding(f"{backend} gives wrong results for {', '.join(wrong)}", COLLECTIVES_FIX)
    return Finding(
        f"all-reduce, all-gather, reduce-scatter, broadcast and all-to-all are right over {backend}"
    )


def _check_bandwidth(context: Context) -> Finding:
    device, ranks = context.device, context.comm.size
    if ranks == 1:
        return ONE_RANK
    size = ALL_REDUCED_BYTES[device.type]
    values = torch.zeros(size // 4, device=device)
    times = []
    for _ in range(4):  # the first round sets up connections, and is not counted
        context.comm.all_reduce([0])
        started = time.perf_counter()
        dist.all_reduce(values)
        synchronize(device)
        times.append(time.perf_counter() - started)
    # This is the bus bandwidth of nccl-tests, which is comparable with a link's speed.
    speed = 2 * (ranks - 1) / ranks * size / min(times[1:])
    detail = f"an all-reduce of {byte_size(size)} has a bus bandwidth of {byte_size(speed)}/s"
    if device.type == "cuda" and speed < MIN_GPU_BANDWIDTH:
        return Finding(
            detail,
            "NCCL probably uses a slow network, and not NVLink or InfiniBand. NCCL_DEBUG=INFO "
            "shows which. Set NCCL_SOCKET_IFNAME or NCCL_IB_HCA, and pass /dev/infiniband into "
            "any container.",
        )
    return Finding(detail)


def _source_digest() -> str:
    """Hash the installed source code, since two checkouts may have the same version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return value_digest([file_digest(file) for file in files])[:8]


def _check_ranks_match(context: Context) -> Finding:
    """Compare versions and matmul speed across ranks, since every step waits for the slowest."""
    device, comm = context.device, context.comm
    if comm.size == 1:
        return ONE_RANK
    versions = f"PyTorch {torch.__version__} and Pretrainer's source {_source_digest()}"
    main_versions = comm.broadcast_object(lambda: versions)
    speed = 0.0
    try:
        if device.type == "cuda":  # ranks on a CPU share its cores, so their speeds say little
            speed = max(measure(device).flops.values())
    finally:
        median_speed = median(comm.all_gather_object(speed))
    if versions != main_versions:
        detail = f"{versions} differ from rank 0's {main_versions}"
        return Finding(detail, "Install the same on every machine.")
    if speed < MIN_FRACTION_OF_MEDIAN_SPEED * median_speed:
        return Finding(
            f"{device_name(device)} has {speed / median_speed:.0%} of the median matmul speed",
            "Look for throttling or another process with `nvidia-smi -q -d PERFORMANCE,PIDS`, or "
            "leave this machine out.",
        )
    return Finding("the same versions, and no slow GPU" if speed else "the same versions")


NETWORK = Check("network", _check_network, network.INTERFACE_FIX)
OPEN_FILES = Check("open_files", _check_open_files, network.open_files_fix(1))
COLLECTIVES = Check("collectives", _check_collectives, COLLECTIVES_FIX)
BANDWIDTH = Check("bandwidth", _check_bandwidth, COLLECTIVES_FIX)
RANKS = Check("ranks", _check_ranks_match, "Check this machine's GPU with `nvidia-smi`.")
