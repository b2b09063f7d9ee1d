"""Run one case. The scheduler starts `python -m qualification.worker FUNCTION` for each.

The process imports the function, and then waits for its request on the standard input. So a case
can spend its seconds of importing while the one before it has the GPU.
"""

import faulthandler
import importlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_ERROR_CHARACTERS = 500


@dataclass
class Job:
    """What a case is told, and where it records its results. Its current folder is its own."""

    device: str
    seconds: float  # after which it is killed
    scratch: str  # the folder that the cases of one command share
    record_path: str
    facts: dict[str, Any]  # about the machine, as the setup case recorded them
    started: float  # by `time.monotonic`, which is the same in every process
    teraflops: float | None = None
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def record(self, **fields: Any) -> None:
        """Add fields to the case's line. They are kept even if it then fails or is killed.

        A case that does not apply to this machine records a `reason` and returns.
        """
        self.fields |= fields
        temporary = Path(f"{self.record_path}.tmp")
        temporary.write_text(json.dumps(self.fields), encoding="utf-8")
        temporary.replace(self.record_path)


def _load(function: str) -> Callable[..., None] | Exception:
    """Import "module:function". An error is returned, since only a job can record it."""
    module, _, name = function.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        return error


def main(function_name: str) -> int:
    faulthandler.enable()
    function = _load(function_name)
    request = json.load(sys.stdin)
    job = Job(**request["job"])
    # A case that hangs leaves its threads' stacks in the log, just before it is killed.
    seconds = job.seconds - job.elapsed
    # `dump_traceback_later` would read them without the GIL, which can crash a busy process.
    watchdog = threading.Timer(max(seconds - 2, seconds / 2, 0.1), faulthandler.dump_traceback)
    watchdog.daemon = True
    watchdog.start()
    try:
        if isinstance(function, Exception):
            raise function
        function(job, **request["arguments"])
    except Exception as error:
        traceback.print_exc()
        job.record(error=f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
        return 1
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # without waiting for threads and workers, which the scheduler kills
