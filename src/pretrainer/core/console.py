"""Log messages, progress bars and the formatting of numbers.

Messages go to the logger `pretrainer`, whose level is INFO by default. They are printed on stderr
unless the program has installed a handler of its own.
"""

import logging
import math
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from pretrainer.core.import_noise import silence_torchao_import
from pretrainer.core.secrets import without_secrets

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LEVELS = {"Warning:": logging.WARNING, "Error:": logging.ERROR}
LINE_INTERVAL = 10.0  # seconds between progress lines in a log file
_muted = False


class _StderrHandler(logging.Handler):
    """Prints messages on the current `sys.stderr`, unless another handler receives them."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr and not has_custom_handler():
            # A closed terminal or a full log disk must not stop a run from saving.
            with suppress(OSError, ValueError):
                print(record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("pretrainer")
logger.setLevel(logger.level or logging.INFO)  # the program may have set it before this import
logger.addHandler(_StderrHandler())
silence_torchao_import()


def has_custom_handler() -> bool:
    """Return whether messages reach a handler that the program has installed."""
    if logger.propagate and logging.root.handlers:
        return True
    return any(not isinstance(handler, _StderrHandler) for handler in logger.handlers)


@contextmanager
def log_only_to(
    handler: logging.Handler | None = None, level: int = logging.INFO
) -> Iterator[None]:
    """Send messages only to `handler`, by default stderr, however logging is configured.

    The command uses this, so that a library that calls `logging.basicConfig` cannot reformat or
    redirect its output.
    """
    handlers, previous_level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers = [handler or _StderrHandler()]
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(previous_level)
        logger.propagate = propagate


def escape_controls(text: str) -> str:
    """Escape control characters, so that text from a user's files cannot control the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape all unprintable characters, including newlines and right-to-left overrides."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Silence messages and progress bars if `mute` is true, as it is on every rank but rank 0."""
    global _muted
    previous, _muted = _muted, mute
    try:
        yield
    finally:
        _muted = previous


def notice(message: str) -> None:
    """Log a message, with credentials redacted and control characters escaped.

    The level is WARNING or ERROR if it starts with "Warning: " or "Error: ", and otherwise INFO.
    """
    if not _muted:
        level = _LEVELS.get(message.lstrip().partition(" ")[0], logging.INFO)
        logger.log(level, escape_controls(without_secrets(message)))


def warn(message: str) -> None:
    """Log a message at the level WARNING, with the prefix "Warning: "."""
    notice(f"Warning: {message}")


def quantity(number: float) -> str:
    """Format a number with a suffix, such as 1234567 as "1.23M"."""
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= unit * 0.9995:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.0f}"


def pluralize(number: int, noun: str) -> str:
    """Format a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def parameter_count(counts: Mapping[str, Any], noun: str = "") -> str:
    """Format a result's `parameters`, with its `active_parameters` if those are fewer."""
    total, active = counts["parameters"], counts.get("active_parameters")
    text = f"{quantity(total)} {noun}".rstrip()
    return f"{text} ({quantity(active)} active)" if active and active < total else text


def byte_size(count: float) -> str:
    """Format a number of bytes in decimal units, such as "1.5 GB"."""
    for suffix, unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g} {suffix}"
    return f"{count:.0f} bytes"


def duration(seconds: float) -> str:
    """Format a time span as M:SS or H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


class Progress:
    """Shows a job's progress and remaining time: a live bar on a terminal, or else log lines."""

    def __init__(self, title: str, total: float, done: float = 0) -> None:
        self._title = escape_controls(without_secrets(title))
        self._total = max(total, 1)
        self._initial = done
        self._last_line = time.monotonic()
        # The time and the progress of the first update. What came before it includes start-up.
        self._first: tuple[float, float] | None = None
        self._bar: Any = None

    def __enter__(self) -> Self:
        if _muted or not logger.isEnabledFor(logging.INFO) or has_custom_handler():
            return self
        if sys.stderr and not getattr(sys.stderr, "closed", False) and sys.stderr.isatty():
            self._start_bar()
        return self

    def _start_bar(self) -> None:
        from rich import console, progress, table

        terminal = console.Console(stderr=True, soft_wrap=True)
        if not terminal.is_interactive:
            return
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(16, table_column=table.Column(no_wrap=True)),
            # In a narrow terminal, this column wraps onto a second line.
            progress.TextColumn("{task.fields[detail]}", markup=False, table_column=table.Column()),
            console=terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(
            self._title, total=self._total, completed=self._initial, detail=""
        )
        self._bar.start()

    def __exit__(self, *error: object) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def update(self, done: float, detail: str = "", *, milestone: bool = False) -> None:
        """Report progress. With no bar, log every `LINE_INTERVAL` seconds and at a `milestone`."""
        now = time.monotonic()
        first_time, first_done = self._first = self._first or (now, done)
        if not (self._bar or milestone or now - self._last_line >= LINE_INTERVAL):
            return
        parts = [f"{min(done / self._total, 1):.0%}", detail]
        if first_done < done < self._total < math.inf:
            left = (now - first_time) * (self._total - done) / (done - first_done)
            parts.append(f"{duration(left)} left")
        line = "  ".join(filter(None, parts))
        if self._bar:
            self._bar.update(self._task, completed=done, detail=line)
        else:
            self._last_line = now
            notice(f"{self._title} {line}")
