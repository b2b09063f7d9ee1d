"""Filters records by their own split and weight fields, such as `"split": "test"`."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from pretrainer.core.errors import UserError, excerpt
from pretrainer.data.config import Corpus
from pretrainer.data.io.columns import ignored_fields, normalize_name
from pretrainer.data.io.skip_counter import SkipCounter

NO_SPLIT = "of no split"
MAX_SURVEYED = 1000  # if none of this many records names a split, their file has no splits
_SPLIT_FIELD = re.compile(r"((data|dataset)_?)?split(_name)?|subset|set|partition|usage|data_type")
_FLAG_FIELD = re.compile(r"is_(train|training|test|val|valid|validation|dev)")
_WEIGHT_FIELD = re.compile(r"((sample|example|instance|loss)_?)?weights?")
# The names of each split that count both in a file's name and in a record's field.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("dev", "val", "valid", "validation", "eval", "evaluation"),
    "test": ("test", "testing"),
}
# Fields have more: Karpathy's COCO has restval, and FER2013 has PublicTest.
_FIELD_ONLY_PATTERNS = {
    "train": "restval",
    "validation": "development",
    "test": "(public|private)_?test(ing)?|h[eo]ld_?out$",
}
# A suffix may follow the name, as in MNLI's test_matched.
_SPLIT_PATTERNS = {
    split: re.compile(rf"({'|'.join(names)}|{_FIELD_ONLY_PATTERNS[split]})(?![a-z])")
    for split, names in SPLIT_NAMES.items()
}


def unused_field_error(place: str, name: str, why: str, fix: str = "") -> UserError:
    """Return the error for a field that is not read but would affect training."""
    advice = f"{fix}, or set" if fix else "Set"
    return UserError(
        f"{place}: the field {name.strip()!r} {why}. {advice} "
        f"'data.ignore_fields=[{name.strip()}]' to train without it."
    )


@lru_cache(maxsize=256)
def _standard_name(name: str) -> str | None:
    """Return "train", "validation" or "test" for a split's name in a record, or None."""
    name = normalize_name(name)
    return next((split for split, regex in _SPLIT_PATTERNS.items() if regex.match(name)), None)


def _parse_weight(value: Any) -> float | None:
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def _present(names: list[str], record: Mapping[str, Any]) -> list[str]:
    """Return `names` in the record's own order, so that earlier records have no effect."""
    return names if len(names) < 2 else [name for name in record if name in names]


class RecordFilter:
    """Drops, and counts, the records that belong to another split or have a weight of 0.

    `find_splits` returns the splits in the whole corpus. That takes an extra pass over the files,
    so it is called only for validation or test data whose records have a split field.
    """

    drops_unmarked = False  # whether it skips records with no split field too; see `settle_split`
    refuses_weights = True  # whether a weight other than 0 or 1 raises an error
    first_refusal: UserError | None = None  # the error that it would have raised by now

    def __init__(
        self, corpus: Corpus, skips: SkipCounter, find_splits: Callable[[], Collection[str]] = tuple
    ) -> None:
        self._corpus = corpus
        self._skips = skips
        self._find_splits = find_splits
        self._wanted_split = "train" if corpus.split == "train" else None
        self._classified: set[str] = set()
        self._neutral: set[str] = set()  # the classified fields that are not a split or a weight
        self._split_fields: list[str] = []
        self._weight_fields: list[str] = []

    def filter_fields(self, names: Collection[str]) -> list[str]:
        """Return the columns among `names` that decide whether a record is kept."""
        self._classify_fields(names)
        return [name for name in (*self._split_fields, *self._weight_fields) if name in names]

    def _classify_fields(self, names: Collection[str]) -> None:
        """Find the split and weight fields among the names that have not been seen before."""
        corpus = self._corpus
        in_use = map(normalize_name, (corpus.text_field, corpus.pair_field, corpus.label_field))
        exempt = ignored_fields(corpus).union(in_use)
        for name in [name for name in names if name not in self._classified]:
            self._classified.add(name)
            normalized = normalize_name(name)
            if normalized in exempt or corpus.version == 1 or not corpus.split:
                continue
            if _SPLIT_FIELD.fullmatch(normalized) or _FLAG_FIELD.fullmatch(normalized):
                if corpus.split in _SPLIT_PATTERNS:
                    self._split_fields.append(name)
            elif _WEIGHT_FIELD.fullmatch(normalized) and corpus.split != "validation":
                self._weight_fields.append(name)
        self._neutral = self._classified - {*self._split_fields, *self._weight_fields}

    def split_of(self, record: Mapping[str, Any]) -> str | None:
        """Return the split that a record names, in the record's own spelling.

        Values of a split field that name no split, such as `code` or `chat`, are ignored.
        """
        for name in _present(self._split_fields, record):
            value = str(record.get(name)).strip()
            if (flag := _FLAG_FIELD.fullmatch(normalize_name(name))) is None:
                if _standard_name(value):
                    return value
            elif value.lower() in ("true", "1", "1.0", "yes"):
                return flag[1]
            elif value.lower() in ("false", "0", "0.0", "no"):
                return "test" if flag[1].startswith("train") else "train"
        return None

    def settle_split(self) -> None:
        """Decide, before any record is read, whether unmarked records belong to the split.

        If some records are marked for validation or testing, those with no mark are training data,
        even in a file that has no split field.
        """
        if self._corpus.split in ("validation", "test") and self._corpus.version > 1:
            self.drops_unmarked = not self._in_split(None)

    def _in_split(self, split: str | None) -> bool:
        if self._wanted_split is None:
            present = self._find_splits()
            self._wanted_split = next(
                (x for x in (self._corpus.split, "test") if x in present), "all"
            )
        if self._wanted_split == "all":
            return True
        if split is None:  # an unmarked record is training data
            return self._wanted_split == "train"
        return self._wanted_split == _standard_name(split)

    def is_neutral(self, record: Any) -> bool:
        """Return whether a record is kept whatever its values are. This is only a shortcut."""
        return (
            not self.drops_unmarked and isinstance(record, dict) and record.keys() <= self._neutral
        )

    def reason_to_skip(self, record: Any, place: str) -> str | None:
        """Return why a record is skipped, if it is. Refuse a weight other than 0 or 1."""
        if not isinstance(record, dict):
            return NO_SPLIT if self.drops_unmarked else None
        if not record.keys() <= self._classified:
            self._classify_fields(record)
        has_splits = self._split_fields or self.drops_unmarked
        if has_splits and not self._in_split(split := self.split_of(record)):
            return f"of the split {excerpt(split, 30)!r}" if split else NO_SPLIT
        for name in _present(self._weight_fields, record):
            weight = _parse_weight(record.get(name))
            if weight == 0:
                return f"with a {name.strip()} of 0"
            is_nan = weight != weight
            if weight is not None and not is_nan and weight != 1 and not self.first_refusal:
                why = f"is {weight:g}, and a record can only have a weight of 0 or 1"
                if self.refuses_weights:
                    raise unused_field_error(place, name, why)
                self.first_refusal = unused_field_error(place, name, why)
        return None

    def keeps(self, record: Any, place: str) -> bool:
        """Return whether to keep a record, and count it if it is skipped."""
        if reason := self.reason_to_skip(record, place):
            self._skips.skip(reason, place)
        return not reason


class NoSplitField(Exception):
    """Raised to end a `SplitSurvey` early, when the records name no splits."""


class SplitSurvey(RecordFilter):
    """A filter that keeps no record, and collects the splits that the records name.

    It gives up on a file whose first records name none, unless it `reads_all`.
    """

    def __init__(self, corpus: Corpus, skips: SkipCounter, reads_all: bool) -> None:
        super().__init__(corpus, skips)
        self._reads_all = reads_all
        self.splits: set[str] = set()
        self._seen = 0

    def settle_split(self) -> None:
        """Do nothing, since this is the pass that finds the splits."""

    def is_neutral(self, record: Any) -> bool:
        return False

    def reason_to_skip(self, record: Any, place: str) -> str:
        if isinstance(record, dict):
            self._classify_fields(record)
            if name := _standard_name(self.split_of(record) or ""):
                self.splits.add(name)
        self._seen += 1
        has_seen_enough = self._seen >= MAX_SURVEYED or not self._split_fields
        if has_seen_enough and not self.splits and not self._reads_all:
            raise NoSplitField
        return "surveyed"
