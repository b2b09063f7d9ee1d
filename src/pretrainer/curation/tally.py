"""The counts and examples that the report shows. Tallies of shards add up to the job's."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pretrainer.curation.scan import BROKEN_RULES

MAX_EXAMPLES = 5  # for each rule
MAX_GROUPS = 10
MAX_BROKEN = 100
EXCERPT_CHARS = 600
KEPT = ""  # stands for the rule of a document that is kept
SCORE_BINS = 20  # for each unit of the quality score
Example = dict[str, Any]


def example_of(table: pa.RecordBatch, row: int) -> Example:
    """Return the start of a document's text, with what identifies it."""
    text = table["text"][row].as_py()
    example = {name: table[name][row].as_py() for name in ("id", "source", "detail")}
    example = {name: value and value[:EXCERPT_CHARS] for name, value in example.items()}
    return example | {"text": text[:EXCERPT_CHARS], "characters": len(text)}


def _count(values: pa.Array | np.ndarray) -> dict[str, int]:
    counts = pc.value_counts(pc.drop_null(values)).to_pylist()
    return {str(entry["values"]): entry["counts"] for entry in counts}


def _random_ranks(first: int, count: int) -> np.ndarray:
    """Return a pseudo-random rank for each of the rows from number `first` on."""
    return np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Tally:
    """Counts of documents. Those by language, length and score are kept apart for each outcome."""

    documents: Counter[str] = field(default_factory=Counter)  # by rule
    characters: Counter[str] = field(default_factory=Counter)  # by rule
    masked: Counter[str] = field(default_factory=Counter)  # the values in kept documents, by kind
    kept_languages: Counter[str] = field(default_factory=Counter)
    removed_languages: Counter[str] = field(default_factory=Counter)
    kept_lengths: Counter[str] = field(default_factory=Counter)  # by the length's number of bits
    removed_lengths: Counter[str] = field(default_factory=Counter)
    kept_scores: Counter[str] = field(default_factory=Counter)
    removed_scores: Counter[str] = field(default_factory=Counter)
    kept_sources: Counter[str] = field(default_factory=Counter)
    removed_sources: Counter[str] = field(default_factory=Counter)
    broken_sources: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[Example]] = field(default_factory=dict)  # by rule, lowest rank first
    groups: list[Example] = field(default_factory=list)  # the kept document of the largest groups
    broken: list[Example] = field(default_factory=list)  # the first ones

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        tally = cls()
        tally.add(cls(**content))
        return tally

    def add(self, other: "Tally") -> None:
        """Add the tally of later documents."""
        for entry in fields(self):
            if isinstance(counter := getattr(self, entry.name), Counter):
                counter.update(getattr(other, entry.name))
        for rule, examples in other.examples.items():
            both = self.examples.get(rule, []) + examples
            self.examples[rule] = sorted(both, key=lambda x: x["rank"])[:MAX_EXAMPLES]
        self.groups = sorted(self.groups + other.groups, key=lambda x: -x["copies"])[:MAX_GROUPS]
        self.broken = (self.broken + other.broken)[:MAX_BROKEN]

    def add_batch(self, table: pa.RecordBatch, first_row: int) -> None:
        """Count a batch of documents. `first_row` is its position among all that were read."""
        batch = Tally()
        rules = pc.fill_null(table["rule"], KEPT)
        lengths = pc.utf8_length(table["text"]).to_numpy()
        ranks = _random_ranks(first_row, len(table))
        for rule in pc.unique(rules).to_pylist():
            rows = np.flatnonzero(pc.equal(rules, rule))
            batch.documents[rule], batch.characters[rule] = len(rows), int(lengths[rows].sum())
            batch.examples[rule] = [
                example_of(table, row)
                | {"rank": int(ranks[row]), "group": table["duplicate_group"][row].as_py()}
                for row in rows[np.argsort(ranks[rows])[:MAX_EXAMPLES]]
            ]
        is_kept = np.asarray(table["rule"].is_null())
        for outcome, chosen in (("kept", is_kept), ("removed", ~is_kept)):
            scores = table["quality_score"].filter(chosen).drop_null().to_numpy()
            counted = {
                "languages": table["detected_language"].filter(chosen),
                "lengths": np.frexp(lengths[chosen])[1],
                "scores": np.floor(scores[np.isfinite(scores)] * SCORE_BINS).astype(np.int64),
                "sources": table["source"].filter(chosen),
            }
            for name, values in counted.items():
                getattr(batch, f"{outcome}_{name}").update(_count(values))
        for counts in table["masked_kinds"].filter(is_kept).drop_null().to_pylist():
            batch.masked.update(dict(counts))
        copies = pc.fill_null(table["copies"], 1).to_numpy()
        largest = np.argsort(-copies, kind="stable")[:MAX_GROUPS]
        batch.groups = [
            example_of(table, row) | {"copies": int(copies[row])}
            for row in largest
            if copies[row] > 1
        ]
        broken = np.flatnonzero(pc.is_in(rules, pa.array(BROKEN_RULES)))
        batch.broken_sources.update(_count(table["source"].take(broken)))
        batch.broken = [
            example_of(table, row) | {"text": "", "rule": rules[row].as_py()}
            for row in broken[: MAX_BROKEN - len(self.broken)]
        ]
        self.add(batch)
