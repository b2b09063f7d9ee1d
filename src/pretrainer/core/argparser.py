"""An argument parser that raises `UserError` instead of exiting."""

import argparse
import re
from typing import Any, NoReturn

from pretrainer.core.errors import UserError, suggest

_INVALID_CHOICE = re.compile(r"argument (\S+): invalid choice: (.+) \(choose from (.+)\)")


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that keeps the line breaks of help texts and raises `UserError`."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        options.setdefault("allow_abbrev", False)
        super().__init__(**options, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        """Raise argparse's message, or suggest the nearest choice if one was mistyped."""
        if match := _INVALID_CHOICE.fullmatch(message):
            argument, value, choices = match.groups()
            hint = suggest(value.strip("'"), choices.replace("'", "").split(", "))
            raise UserError(f"{argument}: {value} is not a choice. {hint}")
        raise UserError(f"{message}. See `{self.prog} --help`.")
