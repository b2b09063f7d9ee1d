"""Resource limits for reading an untrusted file, and the errors that stop the reader."""

from pretrainer.core.errors import UserError

MAX_OPCODES = 5_000_000  # a tensor takes about 45; this also bounds the memo and the stack
MAX_IMPORTS = 10_000
MAX_NAME_LENGTH = 1_000
MAX_INTEGER_BYTES = 1_024
MAX_DEPTH = 100
MAX_DIMENSIONS = 32
MAX_ZIP_ENTRIES = 500_000
MAX_GROWTH = 16  # a file may expand to this many times its size, plus the allowances below
TENSOR_ALLOWANCE = 256 * 2**20
VALUE_ALLOWANCE = 64 * 2**20


class Unreadable(UserError):
    """A file cannot be read. The message gives the reason, and is printed after the file's name."""

    fix = "If it was cut short or damaged on its way, fetch it again."

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(f"{reason}. {fix or self.fix}")


class LimitExceeded(Unreadable):
    """A file exceeds one of the reader's resource limits."""

    fix = "Save the data in smaller, plainer parts. docs/reference/limits.md lists the limits."


class Budget:
    """Counts work against a limit, and raises LimitExceeded when the limit is passed.

    A pickle can refer to a large object again in two bytes, so file size alone does not bound the
    work.
    """

    def __init__(self, total: int, message: str) -> None:
        self.left = total
        self._message = message.format(total)

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise LimitExceeded(self._message)


def quoted(text: str | bytes) -> str:
    """Shorten and escape text from an untrusted file, so that it is safe to put in a message."""
    text = text[:81].decode(errors="replace") if isinstance(text, bytes) else text
    return f"{text[:80]!r}..." if len(text) > 80 else repr(text)
