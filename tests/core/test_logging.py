"""Messages go through the logger `pretrainer`, which a program can configure."""

import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr

import pytest

from pretrainer.core.console import Progress, logger, muted, notice, warn
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD

from support import command

PROGRAM = """
import logging, sys
{setup}
from pretrainer.core.console import Progress, notice, warn
notice("100% plain")
warn("careful")
notice("Error: broken")
with Progress("Work", 1) as progress:
    progress.update(1, milestone=True)
"""
LINES = ["100% plain", "Warning: careful", "Error: broken", "Work 100%"]
WITH_LEVELS = [
    "INFO 100% plain",
    "WARNING Warning: careful",
    "ERROR Error: broken",
    "INFO Work 100%",
]


@pytest.fixture
def configure(monkeypatch):
    """Yield a function that sets the logger's level, and can send its messages to a stream."""
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))

    def apply(level, stream=None):
        logger.setLevel(level)
        if stream:
            logger.addHandler(logging.StreamHandler(stream))

    yield apply
    logger.setLevel(logging.INFO)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("setup", "stdout", "stderr"),
    [
        ("", [], LINES),
        ("logging.getLogger('pretrainer').setLevel('WARNING')", [], LINES[1:3]),
        ("logging.basicConfig(format='%(levelname)s %(message)s')", [], WITH_LEVELS),
        (
            "logging.getLogger('pretrainer').addHandler(logging.StreamHandler(sys.stdout))",
            LINES,
            [],
        ),
    ],
    ids=["nothing", "level", "root handler", "own handler"],
)
def test_each_message_reaches_the_configured_handler_once(setup, stdout, stderr):
    program = [sys.executable, "-c", PROGRAM.format(setup=setup)]
    done = subprocess.run(program, capture_output=True, text=True, check=True)
    assert (done.stdout.splitlines(), done.stderr.splitlines()) == (stdout, stderr)


def test_handlers_get_no_secrets_no_control_characters_and_no_muted_lines(configure):
    configure(logging.INFO, log := io.StringIO())
    warn("https://user:password@example.invalid/a \x1b[2J")
    with muted(True):
        warn("from another rank")
    assert log.getvalue() == "Warning: https://REDACTED@example.invalid/a \\x1b[2J\n"


def test_a_closed_stderr_is_ignored(configure):
    closed = io.StringIO()
    closed.close()
    with redirect_stderr(closed), Progress("Work", 1) as progress:
        notice("lost")
        progress.update(1, milestone=True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("level", "drawn"), [(logging.INFO, True), (logging.WARNING, False)])
def test_the_bar_is_drawn_only_at_info(level, drawn, configure, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TERM": "xterm"})
    configure(level)
    with redirect_stderr(terminal := Terminal()), Progress("Work", 2) as progress:
        progress.update(1, milestone=True)
    assert ("━" in terminal.getvalue()) == bool(terminal.getvalue()) == drawn


def test_the_command_prints_the_same_however_logging_is_configured(configure):
    expected = command("trian").err
    configure(logging.CRITICAL, log := io.StringIO())
    assert command("trian").err == expected and expected.startswith("Error: ")
    assert not log.getvalue() and logger.level == logging.CRITICAL


@pytest.mark.integration
@pytest.mark.parametrize("own_handler", [False, True])
def test_started_ranks_follow_the_programs_logging(own_handler, configure, tmp_path, monkeypatch):
    (tmp_path / "logging_rank.py").write_text(
        "from pretrainer.core.console import notice, warn\n"
        "def work(*args): notice('plain'); warn('careful')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "logging_rank", raising=False)
    log = io.StringIO()
    configure(logging.WARNING, log if own_handler else None)
    with redirect_stderr(stderr := io.StringIO()):
        run_ranks(__import__("logging_rank").work, 1, PRELOAD, needs_main=False)
    used, unused = (log, stderr) if own_handler else (stderr, log)
    assert (used.getvalue(), unused.getvalue()) == ("Warning: careful\n", "")
