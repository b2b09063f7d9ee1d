"""The entry point. It prints a result on stdout, or an error on stderr with an exit status."""

import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from pretrainer.cli.parser import parse
from pretrainer.core.console import log_only_to, notice
from pretrainer.core.errors import PretrainerError
from pretrainer.core.secrets import without_secrets

INTERRUPTED = 130


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has stopped reading
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: list[str]) -> str:
    """Run a command, and return the text to print on stdout."""
    args = parse(arguments or ["--help"])
    from pretrainer.cli.commands import COMMANDS
    from pretrainer.core.cache_usage import releases_cache

    run = releases_cache()(COMMANDS[args.command])
    if not args.json:
        return run(args)[1]
    with redirect_stdout(sys.stderr):  # keep libraries' output out of the JSON
        result = run(args)[0]
    return json.dumps(result) if result else ""  # only rank 0 has a result


def _reserve_stdout() -> None:
    """Reserve stdout for the JSON result, by pointing file descriptor 1 at stderr.

    Native code and child processes write to that descriptor directly, as gloo does in torch 2.10.
    """
    with suppress(OSError, AttributeError):  # there may be no stdout
        if sys.stdout.fileno() == 1:
            stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
            os.dup2(2, 1)
            sys.stdout = sys.__stdout__ = stdout  # type: ignore[misc]


@log_only_to()
def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's own, and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None and "--json" in arguments:
        _reserve_stdout()
    result: dict[str, object] = {}
    text = ""
    try:
        if text := _run(arguments):
            _print(text)
        return 0
    except PretrainerError as error:
        message, status = str(error), error.exit_status
        result, text = getattr(error, "outcome", (result, text))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = (
            f"{prefix}{error.strerror or error}. Whatever was saved before is intact; "
            "once this is mended, run the same command again."
        )
        status = 1
    except KeyboardInterrupt:
        message, status = "Interrupted. Whatever was saved before is intact.", INTERRUPTED
    message = without_secrets(message)
    with suppress(OSError):
        if "--json" in arguments:
            _print(json.dumps(result | {"error": message}))
        elif result:
            _print(text)
    notice(f"Error: {message}")
    return status
