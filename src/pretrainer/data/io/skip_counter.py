"""Counts the records that a reader skips, by reason."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import BadRecord, UserError

VALIDATION_COPY = "copy of a validation or test record"


@dataclass
class SkipCounter:
    """The skipped records of one corpus, and remarks about how its files were read.

    A reader either yields a record or counts it here. A `place` is a location for messages, such as
    "a.jsonl, line 3".
    """

    strict: bool = True  # a broken record raises an error (`data.on_error=stop`)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # the first place for each reason
    remarks: Counter[str] = field(default_factory=Counter)  # the number of files per remark

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def reject(self, reason: str, place: str, problem: str) -> None:
        """Raise an error for a broken record, or count it under `data.on_error=skip`."""
        if self.strict:
            raise UserError(f"{place}: {problem}, or set data.on_error=skip to leave it out.")
        self.skip(reason, place)

    def reject_for(self, error: BadRecord, place: str) -> None:
        self.reject(error.reason, place, error.problem)

    def remark(self, text: str) -> None:
        self.remarks[text] += 1

    def counts(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("skipped", "first_skipped", "remarks")}
