"""This process's place among the ranks that torchrun, Slurm or mpirun has started."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pretrainer.core.errors import UserError

# The rank, the size, the local rank and the local size, under Open MPI and under MPICH.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # 0 if the launcher does not say; the ranks then compare host names
    host: str = "127.0.0.1"  # of the store through which the ranks meet
    port: int = 0
    hosts_store: bool = True  # rank 0 does, unless its launcher has one
    dies_with_parent: bool = False


def usable_cores() -> int:
    """A scheduler may grant only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name, str(default))
    if not value.isdecimal():
        raise UserError(
            f"The launcher has announced several ranks, but {name} is not set to a number. Start "
            "with torchrun or srun, or unset WORLD_SIZE and use parallel.processes."
        )
    return int(value)


def first_host(hosts: str) -> str:
    """Return the first of a Slurm host list, such as gpu03 for `gpu[03-06,09],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_on(node: int, counts: str) -> int:
    """Read a list such as `8(x3),4`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    each = [int(tasks) for tasks, times in groups for _ in range(int(times or 1))]
    return each[node] if node < len(each) else 1


def _seat_under_mpi(names: tuple[str, ...]) -> RankInfo | None:
    rank, size, local_rank, local_size = map(_number, names)
    if size < 2:
        return None
    if local_size < size and "MASTER_ADDR" not in os.environ:
        raise UserError(
            "mpirun has started ranks on several machines. Pass them the address of the first, as "
            "in `mpirun -x MASTER_ADDR=HOST`."
        )
    address = os.environ.get("MASTER_ADDR", "127.0.0.1"), _number("MASTER_PORT", 29_500)
    return RankInfo(rank, size, local_rank, local_size, *address, not rank)


def find_rank_info() -> RankInfo | None:
    """Return None unless a launcher has started several ranks."""
    env = os.environ
    if "WORLD_SIZE" in env:
        if (size := _number("WORLD_SIZE")) < 2:
            return None
        rank, agent = _number("RANK"), env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        local = _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 0)
        address = env.get("MASTER_ADDR", "127.0.0.1"), _number("MASTER_PORT")
        return RankInfo(
            rank, size, *local, *address, not (rank or agent), "TORCHELASTIC_RUN_ID" in env
        )
    for names in _MPI_VARIABLES:
        if names[-1] in env:
            return _seat_under_mpi(names)
    # Only srun sets this. A batch script's own shell has SLURM_NTASKS, yet is one process.
    if (size := _number("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return None
    rank, tasks = _number("SLURM_PROCID"), env.get("SLURM_STEP_TASKS_PER_NODE", "")
    local = _number("SLURM_LOCALID"), _tasks_on(_number("SLURM_NODEID", 0), tasks)
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", "127.0.0.1"))
    port = _number("MASTER_PORT", 20_000 + _number("SLURM_JOB_ID", 0) % 10_000)
    return RankInfo(rank, size, *local, host, port, not rank)


@contextmanager
def told_once() -> Iterator[None]:
    """Every rank finds the same mistake. A machine's first tells, and the launcher ends all."""
    try:
        yield
    except UserError:
        seat = find_rank_info()
        time.sleep(3 if seat and seat.dies_with_parent and seat.local_rank else 0)
        raise
