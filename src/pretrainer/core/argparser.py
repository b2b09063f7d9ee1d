"""A parser of command lines whose complaints are UserErrors."""

import argparse
from typing import Any, NoReturn

from pretrainer.core.errors import UserError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        options.setdefault("allow_abbrev", False)
        super().__init__(**options, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            place = "/".join(action.option_strings) or action.metavar
            raise UserError(f"{place}: {value!r} is not a choice. {suggest(value, action.choices)}")
