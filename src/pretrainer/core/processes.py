"""The cores and memory that a process may use, and the start and end of its child processes."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any


def usable_cores() -> int:
    """Return the number of CPU cores that this process may use, which a scheduler may limit."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Return the lowest memory limit of this process's cgroup and its ancestors, in bytes.

    Slurm may set the limit on an ancestor. The result is infinite if there is no limit.
    """
    groups = [PurePosixPath("/")]
    limits = [float("inf")]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups += [PurePosixPath(path), *PurePosixPath(path).parents]
    for group in groups:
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
