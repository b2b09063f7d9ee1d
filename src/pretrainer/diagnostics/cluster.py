"""Checks of the ranks together: their network, their collectives, and whether they are alike.

Every rank must reach each collective here, so nothing that can fail on one rank alone comes
before one.
"""

import os
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from pretrainer.core.console import byte_size, counted
from pretrainer.core.files import file_digest, value_digest
from pretrainer.diagnostics.results import Check, Context, Finding, host_names
from pretrainer.parallel import network
from pretrainer.parallel.device import synchronize
from pretrainer.parallel.process_group import GlooComm
from pretrainer.training.planning.device_profile import device_name, measure

ALL_REDUCED_BYTES = {"cpu": 2**24, "cuda": 2**28}
MIN_GPU_BANDWIDTH = 1e9  # bytes a second, which is about what 10 Gb/s Ethernet carries
MIN_SHARE_OF_MEDIAN_SPEED = 0.7
COLLECTIVES_FIX = (
    "Run again with NCCL_DEBUG=INFO to see which link fails. Set NCCL_SOCKET_IFNAME to the "
    "interface that connects the machines, and give a container --ipc=host or a larger --shm-size."
)
ALONE = Finding("one rank; add parallel.processes=N, or start it with a launcher", skipped=True)


def _network(context: Context) -> Finding:
    if context.comm.size == 1:
        return ALONE
    machines = counted(len(set(host_names(context.comm))), "machine")
    known = network.interfaces()
    chosen = os.environ.get(network.GLOO_INTERFACE, "")
    addresses = [x for name in chosen.split(",") for x in known.get(name, [])[:1]]
    through = f"{chosen} ({', '.join(addresses)})" if chosen else "the host name's address"
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if context.device.type == "cuda" and not network.nccl_interfaces(nccl, list(known)):
        return Finding(
            f"NCCL_SOCKET_IFNAME={nccl} matches none of {', '.join(known)}", network.INTERFACE_FIX
        )
    return Finding(f"{context.comm.size} ranks on {machines} are connected through {through}")


def _open_files(context: Context) -> Finding:
    limit, ranks = network.raise_open_file_limit(), context.ranks
    needed = network.open_files_needed(ranks)
    if limit is None:
        return Finding("no limit")
    detail = f"the limit is {limit:,}, and a job of {counted(ranks, 'rank')} needs up to {needed:,}"
    return Finding(detail, network.open_files_fix(ranks) if limit < needed else None)


def _wrong_collectives(device: torch.device, rank: int, size: int) -> list[str]:
    """Run each collective that training uses on known numbers, and name those that are wrong."""
    steps = torch.arange(size, dtype=torch.float32, device=device)
    own = steps + size * rank  # the ranks' rows form the matrix of 0 to size * size - 1
    column, column_sums = size * steps + rank, size * steps + size * steps.sum()
    found = {name: own.clone() for name in ("all-reduce", "broadcast", "all-gather", "all-to-all")}
    found["reduce-scatter"] = own.new_zeros(1)
    dist.all_reduce(found["all-reduce"])
    dist.broadcast(found["broadcast"], 0)
    dist.all_gather(list(found["all-gather"].split(1)), own[:1].clone())
    dist.reduce_scatter(found["reduce-scatter"], list(own.clone().split(1)))
    dist.all_to_all_single(found["all-to-all"], own)
    wanted = {
        "all-reduce": column_sums,
        "broadcast": steps,
        "all-gather": size * steps,
        "reduce-scatter": column_sums[rank : rank + 1],
        "all-to-all": column,
    }
    return [name for name in wanted if not torch.allclose(found[name], wanted[name])]


def _collectives(context: Context) -> Finding:
    if not isinstance(context.comm, GlooComm):
        return ALONE
    comm, backend = context.comm, "NCCL" if context.device.type == "cuda" else "gloo"
    if wrong := _wrong_collectives(context.device, comm.rank, comm.size):
        return Finding(f"{backend} gives wrong results for {', '.join(wrong)}", COLLECTIVES_FIX)
    return Finding(
        f"all-reduce, all-gather, reduce-scatter, broadcast and all-to-all are right over {backend}"
    )


def _bandwidth(context: Context) -> Finding:
    device, ranks = context.device, context.comm.size
    if ranks == 1:
        return ALONE
    size = ALL_REDUCED_BYTES[device.type]
    values, times = torch.zeros(size // 4, device=device), []
    for _ in range(4):  # of which the first connects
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
    """Identify the installed code, since two checkouts may carry one version number."""
    return value_digest([file_digest(x) for x in sorted(Path(__file__).parents[1].rglob("*.py"))])[
        :8
    ]


def _alike(context: Context) -> Finding:
    """Compare this rank with the others, since every step waits for the slowest."""
    device, comm = context.device, context.comm
    if comm.size == 1:
        return ALONE
    own = f"PyTorch {torch.__version__} and Pretrainer's source {_source_digest()}"
    first, speed = comm.broadcast_object(lambda: own), 0.0
    try:
        if device.type == "cuda":  # ranks on a CPU share its cores, so their speeds say little
            speed = max(measure(device).flops.values())
    finally:
        usual = median(comm.all_gather_object(speed))
    if own != first:
        return Finding(f"{own} differ from rank 0's {first}", "Install the same on every machine.")
    if speed < MIN_SHARE_OF_MEDIAN_SPEED * usual:
        return Finding(
            f"{device_name(device)} has {speed / usual:.0%} of the median matmul speed",
            "Look for throttling or another process with `nvidia-smi -q -d PERFORMANCE,PIDS`, or "
            "leave this machine out.",
        )
    return Finding("the same versions" + (", and no slow GPU" if speed else ""))


NETWORK = Check("network", _network, network.INTERFACE_FIX)
OPEN_FILES = Check("open_files", _open_files, network.open_files_fix(1))
COLLECTIVES = Check("collectives", _collectives, COLLECTIVES_FIX)
BANDWIDTH = Check("bandwidth", _bandwidth, COLLECTIVES_FIX)
RANKS = Check("ranks", _alike, "Check this machine's GPU with `nvidia-smi`.")
