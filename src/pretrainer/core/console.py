"""Notices and progress, all on standard error: a live bar on a terminal, plain lines elsewhere."""

import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from pretrainer.core.secrets import without_secrets

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
LINE_INTERVAL = 10.0  # seconds between progress lines in a log file
_muted = False


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like `printable`, for a name that must not start a line or turn the writing around either."""
    return (
        text
        if text.isprintable()
        else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    )


@contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Of several ranks, one speaks."""
    global _muted
    before, _muted = _muted, mute
    try:
        yield
    finally:
        _muted = before


def notice(message: str) -> None:
    if _muted:
        return
    # A closed terminal or a full log disk must not stop a run from saving.
    with suppress(OSError):
        print(printable(without_secrets(message)), file=sys.stderr, flush=True)


def quantity(number: float) -> str:
    """Return 1234567 as 1.23M."""
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= unit * 0.9995:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def byte_size(count: float) -> str:
    for suffix, unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g} {suffix}"
    return f"{count:.0f} bytes"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


class Progress:
    """Shows how far a job has come, and the time left at its speed so far."""

    def __init__(self, title: str, total: float, done: float = 0) -> None:
        self._title = printable(without_secrets(title))
        self._total, self._first = max(total, 1), done
        self._started = self._last_line = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not _muted:
            from rich import console, progress, table

            terminal = console.Console(stderr=True, soft_wrap=True)
            if terminal.is_interactive:
                self._bar = progress.Progress(
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(16, table_column=table.Column(no_wrap=True)),
                    # In a narrow terminal, this goes on in a second line.
                    progress.TextColumn(
                        "{task.fields[detail]}", markup=False, table_column=table.Column()
                    ),
                    console=terminal,
                    transient=True,
                    redirect_stdout=False,
                    refresh_per_second=2,
                )
                self._task = self._bar.add_task(
                    self._title, total=self._total, completed=self._first, detail=""
                )
                self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def update(self, done: float, detail: str = "", *, milestone: bool = False) -> None:
        """Record progress. A `milestone` reaches a log file however recent its last line is."""
        now = time.monotonic()
        if not (self._bar or milestone or now - self._last_line >= LINE_INTERVAL):
            return
        parts = [f"{min(done / self._total, 1):.0%}", detail]
        if self._first < done < self._total < math.inf:
            left = (now - self._started) * (self._total - done) / (done - self._first)
            parts.append(f"{duration(left)} left")
        line = "  ".join(filter(None, parts))
        if self._bar:
            self._bar.update(self._task, completed=done, detail=line)
        else:
            self._last_line = now
            notice(f"{self._title} {line}")
