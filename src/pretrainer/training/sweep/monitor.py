"""Shows on the console how a sweep's trials are doing, while their own output goes to logs."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrainer.core.console import duration, logger, notice
from pretrainer.training.sweep.trial import TrialResult

TAIL_BYTES = 2**14


@contextmanager
def without_repeats() -> Iterator[None]:
    """Drop each message that this block has logged before. Most hold for all trials alike."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def logged_step(run: Path) -> int:
    """Return the last step that a run has logged so far."""
    with suppress(OSError), (run / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in reversed(file.read().splitlines()):
            with suppress(ValueError, TypeError, KeyError):  # the last line may be half written
                return int(json.loads(line)["step"])
    return 0


class Warnings:
    """Repeats the warnings in the jobs' logs on the console, each text once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._offsets: dict[Path, int] = {}

    def follow(self, log: Path) -> None:
        """Note where the output of a job that is about to start will begin."""
        self._offsets[log] = log.stat().st_size if log.exists() else 0

    def repeat(self, log: Path, suffix: str = "") -> None:
        with suppress(OSError), log.open("rb") as file:
            file.seek(self._offsets.pop(log))
            for line in file:
                text = line.decode(errors="replace").strip()
                if text.startswith("Warning: ") and text not in self._seen:
                    self._seen.add(text)
                    notice(text + suffix)


def report(ended: TrialResult, number: int, total: int) -> None:
    """Print one line on a trial that has just ended."""
    prefix = f"[{number}/{total}] {ended.trial.name}"
    result = ended.result
    if ended.error:
        notice(f"Warning: {prefix} failed: {ended.error}")
    elif result is None:
        notice(f"{prefix} was stopped")
    elif ended.status == "stopped":
        notice(f"{prefix} was saved at step {result['step']} of {result['steps']}")
    else:
        loss, time = result["valid"]["loss"], duration(result["seconds"])
        notice(f"{prefix}: validation loss {loss:.4f} after {result['step']:,} steps in {time}")
