"""Keeps a sweep's slots busy with trials, and passes a stop signal on to them."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import PretrainerError
from pretrainer.parallel.signals import stop_requests
from pretrainer.training.sweep import monitor
from pretrainer.training.sweep.placement import Slot
from pretrainer.training.sweep.trial import Trial, TrialResult
from pretrainer.training.sweep.workers import Job, Outcome, Workers

POLL_SECONDS = 0.5


class QueuedTrial(NamedTuple):
    trial: Trial
    job: Job
    folder: Path
    steps: int


def _trial_result(trial: Trial, outcome: Outcome) -> TrialResult:
    result = outcome.value
    if outcome.error:
        return TrialResult(trial, "failed", error=outcome.error)
    if result is None or not result["finished"]:
        return TrialResult(trial, "stopped", result)
    if not result["valid"] or not math.isfinite(result["valid"]["loss"]):
        error = PretrainerError("It has no finite validation loss. Lower optim.lr.")
        return TrialResult(trial, "failed", error=error)
    return TrialResult(trial, "finished", result)


class Scheduler:
    """Starts the next trial whenever a slot is free."""

    def __init__(self, workers: Workers, slots: Sequence[Slot], warnings: monitor.Warnings) -> None:
        self.interrupted = False  # whether a signal has come, after which no trial starts
        self._workers, self._warnings = workers, warnings
        self._free = deque(slots)
        self._running: dict[str, tuple[QueuedTrial, Slot]] = {}

    def _start(self, entry: QueuedTrial) -> None:
        slot = self._free.popleft()
        self._running[entry.job.name] = entry, slot
        self._warnings.follow(entry.job.log)
        self._workers.start(entry.job, slot)

    def _end(self, name: str, outcome: Outcome) -> TrialResult:
        entry, slot = self._running.pop(name)
        self._free.append(slot)
        if not self._workers.shows_output:
            self._warnings.repeat(entry.job.log, f" (In the trial {name}.)")
        elif outcome.value and outcome.value["interrupted"]:
            self.interrupted = True
        return _trial_result(entry.trial, outcome)

    def _show(self, progress: Progress, ended: int, total: int) -> None:
        shares = [monitor.logged_step(x.folder) / x.steps for x, _ in self._running.values()]
        done = ended + sum(min(share, 1) for share in shares)
        progress.update(done, f"{ended} of {total} done, {len(shares)} running")

    def run(self, entries: Sequence[QueuedTrial]) -> Generator[TrialResult, None, None]:
        """Yield each trial's result as it ends."""
        waiting, ended, workers = deque(entries), 0, self._workers
        with ExitStack() as stack:
            is_signalled, progress = None, None
            if not workers.shows_output:
                is_signalled = stack.enter_context(stop_requests())
                progress = stack.enter_context(Progress("Trials", len(entries)))
            while True:
                if is_signalled and is_signalled() and not self.interrupted:
                    self.interrupted = True
                    notice("Saving the running trials. Press Ctrl-C again to stop at once.")
                    workers.stop()
                while waiting and self._free and not self.interrupted:
                    if workers.shows_output:
                        notice(f"Trial {ended + 1} of {len(entries)}: {waiting[0].trial.name}")
                    self._start(waiting.popleft())
                if not self._running:
                    return
                for name, outcome in workers.collect(POLL_SECONDS).items():
                    if outcome.died and is_signalled and is_signalled():
                        outcome = Outcome()  # the signal kills a trial that starts or exports
                    ended += 1
                    result = self._end(name, outcome)
                    monitor.report(result, ended, len(entries))
                    yield result
                if progress:
                    self._show(progress, ended, len(entries))
