"""Tools for finding a hang: a thread's stack, progress marks, and PyTorch's flight recorder.

The host only queues a GPU's work, so the Python stacks of all ranks look alike when one GPU hangs.
"""

import faulthandler
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.core import storage
from pretrainer.core.files import write_text

FLIGHT_RECORDER = "flight-recorder"  # a folder in `out`


def thread_stack(thread_id: int) -> list[tuple[str, str, str]]:
    """Return the file, line and function of another thread's frames, from the innermost.

    Walking a running thread's frame objects can read freed memory in Python 3.11. `faulthandler`
    reads the whole stack without releasing the GIL. The result is empty if the disk is full.
    """
    try:
        with tempfile.TemporaryFile() as file:
            faulthandler.dump_traceback(file)
            file.seek(0)
            dump = file.read().decode()
    except OSError:
        return []
    frames = dump.partition(f"Thread {thread_id:#018x}")[2].partition("\n\n")[0]
    return re.findall(r'File "(.*)", line (\S+) in (.*)', frames)


class DeviceProgress:
    """Tracks how much of its queued work a device has finished, without ever waiting for it.

    All ranks record the same sequence of marks, so the device with the fewest finished marks is the
    one that the others wait for.
    """

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._index = torch.cuda.current_device() if device.type == "cuda" else None
        self._pending: deque[tuple[Any, int | None]] = deque()
        self._marks = self._step = 0

    def mark(self, finished_step: int | None = None) -> None:
        """Record an event after the work that is queued so far."""
        event = self._module.Event()
        event.record()
        self._pending.append((event, finished_step))

    def _on_device(self) -> AbstractContextManager[Any]:
        """Select this rank's GPU. A new thread would otherwise create a CUDA context on GPU 0."""
        return nullcontext() if self._index is None else torch.cuda.device(self._index)

    def poll(self) -> tuple[int, int]:
        """Return the number of finished marks and the last finished step.

        One thread other than the training thread may call this.
        """
        if self._pending:
            with self._on_device():
                while self._pending and self._pending[0][0].query():
                    _, step = self._pending.popleft()
                    self._marks += 1
                    self._step = step or self._step
        return self._marks, self._step


def mark_blocks(blocks: Iterable[nn.Module], mark: Callable[[], None]) -> None:
    """Call `mark` after each block's forward pass, and again before its backward pass."""

    def after_forward(block: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            mark()
            hidden.register_hook(lambda _: mark())

    for block in blocks:
        block.register_forward_hook(after_forward)


def dump_flight_recorder(folder: Path, rank: int, device: torch.device) -> None:
    """Write PyTorch's log of this rank's recent collectives and their states as JSON.

    PyTorch's own dump is a pickle, and is written only when one of its own timeouts expires.
    """
    c10d: Any = torch._C._distributed_c10d
    dump = c10d._dump_nccl_trace_json if device.type == "cuda" else c10d._dump_fr_trace_json
    path = folder / f"rank-{rank:05}.json"
    content = dump()
    if storage.is_remote(folder):
        path.write_bytes(content)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(path, content.decode())
