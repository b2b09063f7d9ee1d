"""Run cases in order, each in a process group of its own and within its time limit."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from qualification.environment import usable_cores
from qualification.results import Results

POLL_SECONDS = 0.05
IMPORTED_AHEAD = 2  # cases, since importing takes longer than the shortest of them
SECONDS_TO_EXIT = 2.0  # a killed process needs a moment to free its GPU memory


@dataclass(frozen=True)
class Case:
    name: str
    function: str  # "module:function", which is called with a Job and `arguments`
    arguments: Mapping[str, Any] = field(default_factory=dict)
    max_seconds: float = 120
    min_seconds: float = 10  # it is not started with less time left
    at_once: int = 1  # the most cases that may run while it does; 1 gives it the GPU to itself
    is_setup: bool = False  # the other cases need it, and their lines repeat what it records
    env: Mapping[str, str] = field(default_factory=dict)


class _Process:
    """The process of a case. It only imports until `begin` is called."""

    def __init__(self, case: Case, scratch: Path, env: Mapping[str, str]) -> None:
        self.case = case
        self.started = self.limit = 0.0
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self._record_path = self.folder / "record.json"
        self._output_path = self.folder / "output.txt"
        with self._output_path.open("wb") as output:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "qualification.worker", case.function],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                env={**env, **case.env, "TMPDIR": str(scratch)},
                start_new_session=True,
            )

    def begin(self, job: dict[str, Any]) -> None:
        self.started, self.limit = time.monotonic(), job["seconds"]
        job = job | {"record_path": str(self._record_path), "started": self.started}
        request = {"arguments": dict(self.case.arguments), "job": job}
        with suppress(BrokenPipeError), self.popen.stdin as pipe:  # it may have crashed already
            pipe.write(json.dumps(request).encode())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def kill(self) -> None:
        """Kill the process and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def fields(self) -> dict[str, Any]:
        if not self._record_path.exists():
            return {}
        return json.loads(self._record_path.read_text(encoding="utf-8"))

    def output(self) -> str:
        return self._output_path.read_text(encoding="utf-8", errors="replace")


class Scheduler:
    """Starts cases while time is left, and gives every one of them a line in the results."""

    def __init__(
        self,
        results: Results,
        scratch: Path,
        env: Mapping[str, str],
        settings: Mapping[str, Any],
        deadline: float,
        workers: int,
    ) -> None:
        """`settings` go into every Job, and `deadline` is a value of `time.monotonic`."""
        self.results = results
        self.scratch = scratch
        self.env = env
        self.settings = settings
        self.deadline = deadline
        self.workers = workers
        self._waiting: deque[Case] = deque()
        self._running: list[_Process] = []
        self._ahead: dict[str, _Process] = {}  # of waiting cases, by name

    def run(self, cases: Sequence[Case]) -> None:
        self._waiting.extend(cases)
        try:
            while self._waiting or self._running:
                self._start_cases()
                self._import_ahead()
                time.sleep(POLL_SECONDS)
                self._collect_cases()
        except KeyboardInterrupt:
            self._end(list(self._running), interrupted=True)
            self._drop_waiting("The command was interrupted.")
        finally:
            for process in (*self._running, *self._ahead.values()):
                process.kill()

    def _start_cases(self) -> None:
        while self._waiting:
            case = self._waiting[0]
            together = [case, *(process.case for process in self._running)]
            if len(together) > min(self.workers, *(other.at_once for other in together)):
                return
            seconds_left = self.deadline - time.monotonic()
            if seconds_left >= case.min_seconds:
                self._running.append(self._start(case, min(case.max_seconds, seconds_left)))
                self._waiting.popleft()
            elif case.is_setup:
                self._drop_waiting("Too little time was left.")
            else:
                self._drop_next("Too little time was left.")

    def _import_ahead(self) -> None:
        """Start the processes of the next cases, if there are cores to spare."""
        for case in islice(self._waiting, min(IMPORTED_AHEAD, self.workers - 1)):
            if case.name not in self._ahead:
                self._ahead[case.name] = self._spawn(case)

    def _spawn(self, case: Case) -> _Process:
        env = dict(self.env)
        if case.at_once > 1:  # each would otherwise start a thread and a compiler for every core
            cores = str(max(1, usable_cores() // min(case.at_once, self.workers)))
            env.setdefault("OMP_NUM_THREADS", cores)
            env.setdefault("TORCHINDUCTOR_COMPILE_THREADS", cores)
        return _Process(case, self.scratch, env)

    def _start(self, case: Case, seconds: float) -> _Process:
        process = self._ahead.pop(case.name, None) or self._spawn(case)
        job = {**self.settings, "seconds": seconds, "scratch": str(self.scratch)}
        process.begin(job | {"facts": self.results.facts})
        return process

    def _collect_cases(self) -> None:
        over = [x for x in self._running if x.popen.poll() is not None or x.seconds >= x.limit]
        self._end(over, interrupted=False)

    def _end(self, processes: list[_Process], interrupted: bool) -> None:
        """Kill all of `processes` before waiting for any, and record their results."""
        exit_codes = [process.popen.poll() for process in processes]
        for process in processes:
            process.kill()
        patience = time.monotonic() + SECONDS_TO_EXIT
        for process, exit_code in zip(processes, exit_codes, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(0, patience - time.monotonic()))
            self._running.remove(process)
            self._record(process, exit_code, interrupted)
            shutil.rmtree(process.folder, ignore_errors=True)

    def _record(self, process: _Process, exit_code: int | None, interrupted: bool) -> None:
        case, fields = process.case, process.fields()
        if exit_code == 0:
            status = "skipped" if "reason" in fields else "passed"
        elif exit_code is not None:
            status = "failed"
            fields.setdefault("error", f"The process ended with exit code {exit_code}.")
        elif interrupted or process.limit < case.max_seconds:
            status = "stopped"
        else:
            status = "timed_out"
        if status == "stopped" and "error" in fields:  # it had failed before it was stopped
            status = "failed"
        if case.is_setup and status == "passed":
            self.results.facts |= fields
        self.results.add(case.name, status, process.seconds, fields, process.output())
        if case.is_setup and status != "passed":
            self._drop_waiting(f"It needs {case.name}, which did not pass.")

    def _drop_waiting(self, reason: str) -> None:
        while self._waiting:
            self._drop_next(reason)

    def _drop_next(self, reason: str) -> None:
        name = self._waiting.popleft().name
        if process := self._ahead.pop(name, None):
            process.kill()
            process.popen.communicate()
        self.results.add(name, "not_run", 0, {"reason": reason})
