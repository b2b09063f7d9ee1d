"""Run one case. The scheduler starts `python -m qualification.worker REQUEST` for each."""

import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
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
    teraflops: float | None = None
    started: float = field(default_factory=time.monotonic)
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


def main(request: dict[str, Any]) -> int:
    job = Job(**request["job"])
    faulthandler.enable()
    # A case that hangs leaves its threads' stacks in the log, just before it is killed.
    faulthandler.dump_traceback_later(max(job.seconds - 2, job.seconds / 2))
    try:
        module, _, function = request["function"].partition(":")
        getattr(importlib.import_module(module), function)(job, **request["arguments"])
    except Exception as error:
        traceback.print_exc()
        job.record(error=f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
        return 1
    return 0


if __name__ == "__main__":
    status = main(json.loads(sys.argv[1]))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # without waiting for threads and workers, which the scheduler kills
