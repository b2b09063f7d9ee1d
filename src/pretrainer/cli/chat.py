"""`chat` without a message: a turn for each line of standard input."""

import sys
from collections.abc import Callable

from pretrainer.api.inference import Messages
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError


def _next_line() -> str:
    try:
        return sys.stdin.readline().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(f"Standard input is not {error.encoding}. Save it as that.") from None


def converse(
    reply: Callable[[Messages], str], opening: Messages, show: Callable[[str], None]
) -> Messages:
    messages, typing = list(opening), sys.stdin.isatty()
    if typing:
        notice("Type a message. /reset starts again, and Ctrl-D leaves.")
    while True:
        if typing:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _next_line()):
            return messages
        if typing and line.strip() == "/reset":
            messages = list(opening)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                messages = [*asked, {"role": "assistant", "content": reply(asked)}]
            except UserError as error:
                if not typing:
                    raise
                notice(str(error))
                continue
            show(messages[-1]["content"])
