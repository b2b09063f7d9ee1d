"""The entry point: one result on standard output, or one message and an exit status."""

import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from pretrainer.cli.parser import parse
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError
from pretrainer.core.secrets import without_secrets

INTERRUPTED = 130


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(words: list[str]) -> str:
    args = parse(words or ["--help"])
    from pretrainer.cli.commands import COMMANDS

    if not args.json:
        return COMMANDS[args.command](args)[1]
    with redirect_stdout(sys.stderr):  # whatever a library prints
        result = COMMANDS[args.command](args)[0]
    return json.dumps(result) if result else ""  # of several ranks, one has it


def _reserve_stdout() -> None:
    """Send to stderr what native code and child processes print, as gloo does in torch 2.10."""
    with suppress(OSError, AttributeError):  # there may be no stdout
        if sys.stdout.fileno() == 1:
            own = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
            os.dup2(2, 1)
            sys.stdout = sys.__stdout__ = own  # type: ignore[misc]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None and "--json" in words:
        _reserve_stdout()
    result: dict[str, object] = {}
    text = ""
    try:
        if text := _run(words):
            _print(text)
        return 0
    except PretrainerError as error:
        message, status = str(error), error.exit_status
        result, text = getattr(error, "outcome", (result, text))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        message = (
            f"{place}{error.strerror or error}. Whatever was saved before is intact; "
            "once this is mended, run the same command again."
        )
        status = 1
    except KeyboardInterrupt:
        message, status = "Interrupted. Whatever was saved before is intact.", INTERRUPTED
    message = without_secrets(message)
    with suppress(OSError):
        if "--json" in words:
            _print(json.dumps(result | {"error": message}))
        elif result:
            _print(text)
    notice(f"Error: {message}")
    return status
