"""The two kinds of failure that reach users as a message, without a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable

from pretrainer.core.secrets import without_secrets

RESUMES = "The same command resumes from the last checkpoint."


class PretrainerError(Exception):
    """A failure that is not the user's mistake, such as a full disk. The command exits with 1."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class UserError(PretrainerError):
    """A mistake in a config or an input. The message names its place and the fix. Exits with 2."""

    exit_status = 2


class NotData(UserError):
    """A whole file is not of the kind that is being read, as a stray one in a folder is not."""


class Outage(PretrainerError):
    """A server or a store did not answer, even when asked again. Exits with 1, so jobs requeue."""


class BadRecord(Exception):
    """One record is at fault. Its reader knows the place, and whether to stop or to skip it."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason  # a few words to count it under
        self.problem = problem  # with its fix


def suggest(word: object, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest choice. If none is near: `otherwise`, or all."""
    options = list(choices)
    if near := difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.6):
        return f"Did you mean {near[0]}?"
    return otherwise or (f"Choose from: {', '.join(options)}." if options else "It takes none.")


def _install_command(extra: str) -> str:
    """Name the extra's own packages: `pretrainer[extra]` would look for that name on PyPI."""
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
    return UserError(f"{purpose} needs the '{extra}' extra. {_install_command(extra)}")


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error, to quote inside one of ours."""
    lines = without_secrets(str(error)).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
