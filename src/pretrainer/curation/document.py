"""A document on its way through curation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(slots=True)
class Document:
    """One document, or a file or record that gave no text. Every one is stored, kept or not."""

    text: str
    id: str
    source: str  # the name of its file
    fields: dict[str, Any] = field(default_factory=dict)  # the input's other fields, such as `url`
    language: str | None = None  # an ISO 639 code, such as `en`
    language_score: float | None = None
    quality_score: float | None = None
    masked: dict[str, int] | None = None  # the number of values that were masked, by kind
    rule: str | None = None  # the rule that removed it
    detail: str | None = None  # what that rule found, such as "0.41 of its lines are repeated"

    def remove(self, rule: str, detail: str | None = None) -> None:
        self.rule, self.detail = rule, detail


class Stage:
    """A step that judges or changes one document at a time.

    The driver builds it, which checks the user's settings and files, and sends it to every task. So
    it must be small: it keeps paths, and loads what is large once in each process.
    """

    title: str  # its name in the report, such as "Language"
    rules: Mapping[str, str]  # the rules that it can give, each with a sentence for the report
    fingerprint: str = ""  # a digest of the files that it depends on; the config is covered anyway
    shared_paths: tuple[Path, ...] = ()  # the user's files that the workers must be able to read

    def __call__(self, documents: Sequence[Document]) -> None:
        """Change or remove documents in place. No result may depend on the rest of the batch."""
        raise NotImplementedError
