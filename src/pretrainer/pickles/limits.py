"""How much a file may ask of the reader, and the errors that end a reading."""

from pretrainer.core.errors import UserError

OPCODES = 5_000_000  # a tensor takes about 45; this also bounds the memo and the stack
IMPORTS = 10_000
NAME_LENGTH = 1_000
INTEGER_BYTES = 1_024
DEPTH = 100
DIMENSIONS = 32
ZIP_ENTRIES = 500_000
GROWTH = 16  # times its own size that a file may become, beside the allowances below
TENSOR_ALLOWANCE = 256 * 2**20
VALUE_ALLOWANCE = 64 * 2**20


class Unreadable(UserError):
    """Why a file cannot be read, in words that follow its name."""

    fix = "If it was cut short or damaged on its way, fetch it again."

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(f"{reason}. {fix or self.fix}")


class PastLimit(Unreadable):
    fix = "Save the data in smaller, plainer parts. docs/reference/limits.md lists the limits."


class Budget:
    """Shared objects cost a file two bytes each, so whatever is done for one is counted."""

    def __init__(self, total: int, complaint: str) -> None:
        self.left, self._complaint = total, complaint.format(total)

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise PastLimit(self._complaint)


def quoted(text: str | bytes) -> str:
    """Return a piece of a file, short and harmless enough for a message."""
    text = text[:81].decode(errors="replace") if isinstance(text, bytes) else text
    return repr(text[:80]) + "..." * (len(text) > 80)
