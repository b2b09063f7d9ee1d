"""The exceptions that users see as a message without a traceback, and helpers to word them."""

import difflib
import re
import string
import sys
from collections.abc import Iterable

from pretrainer.core.secrets import without_secrets

RESUME_HINT = "The same command resumes from the last checkpoint."


class PretrainerError(Exception):
    """A failure that is not the user's mistake, such as a full disk. The command exits with 1."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class UserError(PretrainerError):
    """A mistake in a config or an input. The command exits with 2.

    The message names the file, line or key, and the fix.
    """

    exit_status = 2


class NotData(UserError):
    """A whole file is not in the expected format, such as a stray file in a corpus folder."""


class Outage(PretrainerError):
    """A server or an object store did not answer, even after retries.

    The command exits with 1, so that a scheduler can requeue the job.
    """


class BadRecord(Exception):
    """One data record is invalid. The reader adds its location, and either skips it or fails."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason  # a short label under which skipped records are counted
        self.problem = problem  # the full description, including the fix


def suggest(word: object, choices: Iterable[str], otherwise: str = "") -> str:
    """Return "Did you mean X?" for the choice closest to `word`.

    If no choice is close, return `otherwise`, or by default a sentence that lists them all.
    """
    options = list(choices)
    if closest := difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.6):
        return f"Did you mean {closest[0]}?"
    return otherwise or (f"Choose from: {', '.join(options)}." if options else "It takes none.")


def _install_command(extra: str) -> str:
    """Return a sentence with the pip command that installs an optional extra.

    It lists the extra's packages, since `pip install pretrainer[extra]` would look for that name on
    PyPI.
    """
    from importlib.metadata import PackageNotFoundError, requires

    try:
        declared = [line.partition(";") for line in requires("pretrainer") or ()]
    except PackageNotFoundError:
        declared = []
    marker = re.compile(f"extra == ['\"]{extra}['\"]")
    if packages := [f'"{name.strip()}"' for name, _, when in declared if marker.search(when)]:
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        return f"Run: {python} -m pip install {' '.join(packages)}"
    return f'In Pretrainer\'s source folder, run: pip install ".[{extra}]"'


def missing_extra(purpose: str, extra: str) -> UserError:
    """Return the error for a feature whose optional dependencies are not installed."""
    return UserError(f"{purpose} needs the '{extra}' extra. {_install_command(extra)}")


def excerpt(text: str, max_chars: int) -> str:
    """Return the start of a user's value, for a message.

    It never ends within a word or a number, since masking would not recognize half of a secret.
    """
    if len(text) <= max_chars:
        return text
    start = text[:max_chars].rstrip(string.ascii_letters + string.digits + string.punctuation)
    return start.rstrip(string.digits + " +-().") + "..."


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, redacted and shortened for quoting."""
    lines = without_secrets(str(error)).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
