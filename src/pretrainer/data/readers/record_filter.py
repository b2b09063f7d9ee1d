"""Which records of a file are read, going by the split and the weight that each one states."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pretrainer.data.config import Corpus
from pretrainer.data.io.columns import field_name, ignored_fields
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.readers.unused_fields import left_out

SURVEYED = 1000  # records, of which one must name a split
_SPLIT_FIELD = re.compile(r"((data|dataset)_?)?split(_name)?|subset|set|partition|usage|data_type")
_FLAG_FIELD = re.compile(r"is_(train|training|test|val|valid|validation|dev)")
_WEIGHT_FIELD = re.compile(r"((sample|example|instance|loss)_?)?weights?")
# FER2013 has PublicTest, Karpathy's COCO has restval, and MNLI has test_matched.
_SPLIT_NAMES = {
    "train": re.compile(r"(train(ing)?|restval)(?![a-z])"),
    "validation": re.compile(r"(val(id(ation)?)?|dev(elopment)?|eval(uation)?)(?![a-z])"),
    "test": re.compile(r"((public|private)_?)?test(ing)?(?![a-z])|h[eo]ld_?out$"),
}


@lru_cache(maxsize=256)
def _standard_name(name: str) -> str | None:
    return next((x for x, usual in _SPLIT_NAMES.items() if usual.match(field_name(name))), None)


def _number(value: Any) -> float | None:
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


class Selection:
    """Leaves out, and counts, the records of another split and those with a weight of 0.

    `find_splits` returns the splits that the whole corpus has. It is called only when a corpus
    that is scored turns out to mark any.
    """

    def __init__(
        self, corpus: Corpus, tally: SkipCounter, find_splits: Callable[[], Collection[str]] = tuple
    ) -> None:
        self._corpus, self._tally, self._find_splits = corpus, tally, find_splits
        self._wanted = "train" if corpus.split == "train" else None
        self._known: set[str] = set()
        self._plain: set[str] = set()  # the known fields that decide nothing
        self._split_fields: list[str] = []
        self._weight_fields: list[str] = []

    def fields_among(self, names: Collection[str]) -> list[str]:
        """Return those of a table's columns that decide whether a record is read."""
        self._learn(names)
        return [name for name in (*self._split_fields, *self._weight_fields) if name in names]

    def _learn(self, names: Collection[str]) -> None:
        corpus = self._corpus
        in_use = map(field_name, (corpus.text_field, corpus.pair_field, corpus.label_field))
        exempt = ignored_fields(corpus).union(in_use)
        for name in [name for name in names if name not in self._known]:
            self._known.add(name)
            if (plain := field_name(name)) in exempt or corpus.version == 1 or not corpus.split:
                continue
            if _SPLIT_FIELD.fullmatch(plain) or _FLAG_FIELD.fullmatch(plain):
                if corpus.split in _SPLIT_NAMES:
                    self._split_fields.append(name)
            elif _WEIGHT_FIELD.fullmatch(plain) and corpus.split != "validation":
                self._weight_fields.append(name)
        self._plain = self._known - {*self._split_fields, *self._weight_fields}

    def split_of(self, record: Mapping[str, Any]) -> str | None:
        """Return the name of the split that a record says it belongs to, as the record spells it.

        Other values in such a field, like `code` or `chat`, are metadata.
        """
        for name in self._split_fields:
            value = str(record.get(name)).strip()
            if (flag := _FLAG_FIELD.fullmatch(field_name(name))) is None:
                if _standard_name(value):
                    return value
            elif value.lower() in ("true", "1", "1.0", "yes"):
                return flag[1]
            elif value.lower() in ("false", "0", "0.0", "no"):
                return "test" if flag[1].startswith("train") else "train"
        return None

    def _in_split(self, split: str | None) -> bool:
        if self._wanted is None:
            present = self._find_splits()
            self._wanted = next((x for x in (self._corpus.split, "test") if x in present), "all")
        if self._wanted == "all":
            return True
        if split is None:  # an unmarked record is training data
            return self._wanted == "train"
        return self._wanted == _standard_name(split)

    def keeps(self, record: Any, place: str) -> bool:
        if not isinstance(record, dict):
            return True
        if not record.keys() <= self._known:
            self._learn(record)
        if self._split_fields and not self._in_split(split := self.split_of(record)):
            self._tally.skip(f"of the split {split[:30]!r}" if split else "of no split", place)
            return False
        for name in self._weight_fields:
            weight = _number(record.get(name))
            if weight == 0:
                self._tally.skip(f"with a {name.strip()} of 0", place)
                return False
            if weight is not None and weight == weight and weight != 1:
                raise left_out(
                    place, name, f"is {weight:g}, and a record can only have a weight of 0 or 1"
                )
        return True

    def kept(self, numbered: Iterable[tuple[int, Any]], unit: str) -> Iterator[tuple[int, Any]]:
        """Filter records that come with their numbers. `unit` is as in `a.jsonl, line`."""
        for entry in numbered:
            record = entry[1]
            is_plain = isinstance(record, dict) and record.keys() <= self._plain
            if is_plain or self.keeps(record, f"{unit} {entry[0]}"):
                yield entry


class Unmarked(Exception):
    """Ends a survey of records that name no splits."""


class Survey(Selection):
    """Keeps no record, and notes the splits that they name."""

    def __init__(self, corpus: Corpus, tally: SkipCounter) -> None:
        super().__init__(corpus, tally)
        self.found: set[str] = set()
        self._seen = 0

    def keeps(self, record: Any, place: str) -> bool:
        if isinstance(record, dict):
            self._learn(record)
            if name := _standard_name(self.split_of(record) or ""):
                self.found.add(name)
        self._seen += 1
        if not self.found and (self._seen >= SURVEYED or not self._split_fields):
            raise Unmarked
        return False

    def kept(self, numbered: Iterable[tuple[int, Any]], unit: str) -> Iterator[tuple[int, Any]]:
        return (entry for entry in numbered if self.keeps(entry[1], unit))
