"""The count of what a reader left out, and why."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import BadRecord, UserError

VALIDATION_COPY = "copy of a validation or test record"


@dataclass
class SkipCounter:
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

    def reject_for(self, fault: BadRecord, place: str) -> None:
        self.reject(fault.reason, place, fault.problem)

    def remark(self, text: str) -> None:
        self.remarks[text] += 1

    def counts(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("skipped", "first_skipped", "remarks")}
