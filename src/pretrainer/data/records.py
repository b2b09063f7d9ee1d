"""What every reader shares: the count of what was left out, and the choice of the text field."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import UserError, suggest

TEXT_FIELDS = ("text", "content", "document", "body", "sentence")


@dataclass
class Tally:
    """Every record is either yielded or counted here."""

    strict: bool = True
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    remarks: Counter[str] = field(default_factory=Counter)  # how many files each concerns

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def reject(self, reason: str, place: str, problem: str) -> None:
        """Stop at a broken record, or count it if the user asked to skip those."""
        if self.strict:
            raise UserError(f"{place}: {problem}, or set data.on_error=skip to leave it out.")
        self.skip(reason, place)

    def remark(self, text: str) -> None:
        self.remarks[text] += 1

    def counts(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("skipped", "first_skipped", "remarks")}


def find_field(names: Sequence[str], wanted: str) -> str | None:
    """Return the name that `data.text_field` means, ignoring case and spaces if need be."""
    if wanted in names:
        return wanted
    plain = {name.strip().casefold(): name for name in reversed(names)}
    usual = TEXT_FIELDS if wanted == "auto" else (wanted.strip().casefold(),)
    return next((plain[name] for name in usual if name in plain), None)


def choose_field(names: Sequence[str], textual: Sequence[str], wanted: str, place: str) -> str:
    """Like `find_field`, but the only field that holds text will do, and failure is explained."""
    if (found := find_field(names, wanted)) is not None:
        if names.count(found) > 1:
            raise UserError(f"{place}: two columns are named {found!r}. Rename one.")
        return found
    if wanted != "auto":
        raise UserError(
            f"{place}: there is no field {wanted!r} (data.text_field). {suggest(wanted, names)}"
        )
    if len(textual) == len(names) == 1:
        return textual[0]
    raise UserError(
        f"{place}: cannot tell which field holds the text among {list(names)[:20]}. "
        "Name it with data.text_field."
    )
