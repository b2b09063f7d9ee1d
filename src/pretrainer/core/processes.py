"""The cores and memory that a process may use, and the start and end of its child processes."""

import math
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any


def _cgroups(root: Path, controller: str) -> list[PurePosixPath]:
    """Return this process's cgroup and its ancestors, since Slurm may set a limit on any."""
    groups = [PurePosixPath("/")]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups += [PurePosixPath(path), *PurePosixPath(path).parents]
    return groups


def cgroup_cpu_limit(root: Path = Path("/")) -> float:
    """Return the lowest CPU quota of this process's cgroups, in cores, or else infinity."""
    limits = [math.inf]
    for group in _cgroups(root, "cpu"):
        version_1 = f"cpu{group}/cpu.cfs_quota_us", f"cpu{group}/cpu.cfs_period_us"
        for names in ((f".{group}/cpu.max",), version_1):
            with suppress(OSError, ValueError):  # no limit is written as `max` or as -1
                text = " ".join((root / "sys/fs/cgroup" / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(quota / period)
    return min(limits)


def usable_cores() -> int:
    """Return the number of cores that this process may use, within its affinity and its quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.ceil(min(cores, cgroup_cpu_limit()))


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Return the lowest memory limit of this process's cgroups, in bytes, or else infinity."""
    limits = [math.inf]
    for group in _cgroups(root, "memory"):
        for name in (f".{group}/memory.max", f"memory{group}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / name).read_text()))
    return min(limits)


@contextmanager
def hide_main_script() -> Iterator[None]:
    """Keep multiprocessing from running the user's script again in the processes it starts."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {key: main[key] for key in ("__file__", "__spec__") if key in main}
    main.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        main.update(hidden)


def exit_with_parent() -> None:
    """Make this child of `multiprocessing` exit when its parent does, even if that is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
