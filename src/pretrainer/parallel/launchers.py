"""Reads this process's rank from the environment that torchrun, Slurm or mpirun has set."""

import os
import re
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
    """A process's rank in the job, and the address of the job's rendezvous store."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # 0 if the launcher does not say; the ranks then compare host names
    host: str = "127.0.0.1"  # the address of the rendezvous store
    port: int = 0
    hosts_store: bool = True  # true on rank 0, unless the launcher provides the store
    dies_with_parent: bool = False  # true under torchrun, whose workers must not outlive the agent


def _env_int(name: str, default: int | None = None) -> int:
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


def _tasks_on_node(node: int, counts: str) -> int:
    """Return a node's number of tasks from a Slurm list such as `8(x3),4`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    per_node = [int(tasks) for tasks, times in groups for _ in range(int(times or 1))]
    return per_node[node] if node < len(per_node) else 1


def _torchrun_rank_info() -> RankInfo | None:
    if (size := _env_int("WORLD_SIZE")) < 2:
        return None
    rank = _env_int("RANK")
    return RankInfo(
        rank,
        size,
        local_rank=_env_int("LOCAL_RANK", 0),
        local_size=_env_int("LOCAL_WORLD_SIZE", 0),
        host=os.environ.get("MASTER_ADDR", "127.0.0.1"),
        port=_env_int("MASTER_PORT"),
        hosts_store=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        dies_with_parent="TORCHELASTIC_RUN_ID" in os.environ,
    )


def _slurm_rank_info() -> RankInfo | None:
    # Only srun sets this. A batch script's own shell has SLURM_NTASKS, yet is one process.
    if (size := _env_int("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return None
    env = os.environ
    rank = _env_int("SLURM_PROCID")
    local_rank = _env_int("SLURM_LOCALID")
    local_size = _tasks_on_node(
        _env_int("SLURM_NODEID", 0), env.get("SLURM_STEP_TASKS_PER_NODE", "")
    )
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", "127.0.0.1"))
    port = _env_int("MASTER_PORT", 20_000 + _env_int("SLURM_JOB_ID", 0) % 10_000)
    return RankInfo(rank, size, local_rank, local_size, host, port, hosts_store=rank == 0)


def _mpi_rank_info(names: tuple[str, ...]) -> RankInfo | None:
    rank, size, local_rank, local_size = map(_env_int, names)
    if size < 2:
        return None
    if local_size < size and "MASTER_ADDR" not in os.environ:
        raise UserError(
            "mpirun has started ranks on several machines. Pass them the address of the first, as "
            "in `mpirun -x MASTER_ADDR=HOST`."
        )
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    port = _env_int("MASTER_PORT", 29_500)
    return RankInfo(rank, size, local_rank, local_size, host, port, hosts_store=rank == 0)


def find_rank_info() -> RankInfo | None:
    """Return this process's rank, or None unless a launcher has started several ranks."""
    if "WORLD_SIZE" in os.environ:
        return _torchrun_rank_info()
    for names in _MPI_VARIABLES:
        if names[-1] in os.environ:
            return _mpi_rank_info(names)
    return _slurm_rank_info()


@contextmanager
def report_error_once() -> Iterator[None]:
    """Let only one rank on each machine report a `UserError` that all ranks raise.

    Under torchrun, the other local ranks wait, and are killed once local rank 0 has exited.
    """
    try:
        yield
    except UserError:
        rank_info = find_rank_info()
        if rank_info and rank_info.dies_with_parent and rank_info.local_rank > 0:
            time.sleep(3)
        raise
