"""The interactive loop of `pretrainer chat`."""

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
    """Reply to each line of standard input, and return the conversation when the input ends.

    `opening` holds the initial messages, such as a system prompt. `show` prints each reply.
    """
    messages = list(opening)
    interactive = sys.stdin.isatty()
    if interactive:
        notice("Type a message. /reset starts again, and Ctrl-D leaves.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _next_line()):
            return messages
        if interactive and line.strip() == "/reset":
            messages = list(opening)
        elif line.strip():
            prompt = [*messages, {"role": "user", "content": line.strip()}]
            try:
                messages = [*prompt, {"role": "assistant", "content": reply(prompt)}]
            except UserError as error:
                if not interactive:
                    raise
                notice(str(error))
                continue
            show(messages[-1]["content"])
