"""Classifying one text or a pair."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Auto, Count, Section
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.data.readers.documents import every_line
from pretrainer.data.readers.label_checks import require_classes
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import Head
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.common.tabular import OnRows, TableRows, fitted, row_lengths

MANY_CLASSES = 16
LABELS_KEY = "objective.labels"


def _listed_in(value: Any) -> Any:
    """Read the labels from a file: one on each line, or JSON that gives each its number."""
    if not isinstance(value, str | os.PathLike) or value == "auto":
        return value
    if not (path := user_path(value)).is_file():
        raise ValueError(f"{value} is no file of labels. Name one, or list them as [a, b].")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in every_line(str(path), LABELS_KEY) if line.strip()]
    numbers = read_json(path)
    if sorted(map(str, numbers.values())) != sorted(map(str, range(len(numbers)))):
        raise ValueError(f"{value} must give its labels the numbers from 0 on, each once.")
    return sorted(numbers, key=lambda label: int(numbers[label]))


class Classes(Section):
    labels: Annotated[tuple[str, ...] | Auto, BeforeValidator(_listed_in)] = "auto"
    """The classes: a list, a file with one on each line, or JSON that numbers them. `auto` takes
    them from the data."""
    labels_num: Count | None = None
    """How many classes there are."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.labels != "auto" and not 2 <= len(set(self.labels)) == len(self.labels):
            raise ValueError("list two labels or more, each once.")
        if self.labels != "auto" and self.labels_num not in (None, len(self.labels)):
            raise ValueError(f"labels lists {len(self.labels)} classes. Remove labels_num.")
        return self


class Numbering:
    """Finds a label's class. Where the classes have names, a number stands for the one there."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._places = {name: place for place, name in reversed(list(enumerate(names)))}
        self._takes_numbers = not any(name.isdecimal() for name in names)

    def class_of(self, label: str) -> int | None:
        if label in self._places:
            return self._places[label]
        numbered = self._takes_numbers and label.isdecimal()
        return int(label) if numbered and int(label) < len(self.names) else None

    def classes_of(self, records: TokenizedDataset, key: str = LABELS_KEY) -> list[int]:
        classes = []
        for label, place in records.labels.items():
            if (number := self.class_of(label)) is None:
                raise UserError(
                    f"{place}: the label {label!r} is not among {list(self.names[:12])}. "
                    f"Correct it, or list all the classes in {key}."
                )
            classes.append(number)
        return classes


def _found_labels(places: dict[str, str], key: str) -> tuple[str, ...]:
    require_classes(places, key)
    numbers = all(re.fullmatch(r"-?\d{1,18}", label) for label in places)
    return tuple(sorted(places, key=int) if numbers else sorted(places))


def labels_in(
    records: Sequence[TokenizedDataset],
    known: Sequence[str],
    count: int | None,
    key: str = LABELS_KEY,
) -> tuple[str, ...]:
    """Return the data's classes, or the `known` ones if they fit. `key` is where to list others."""
    places = {label: place for part in records for label, place in part.labels.items()}
    rows = sum(map(len, records))
    if not count and len(places) > max(MANY_CLASSES, rows / 2):
        counting = "objective.labels_num" if key == LABELS_KEY else key
        raise UserError(
            f"{records[0].name} has {len(places):,} labels for {rows:,} records, such as "
            f"{next(iter(places))[:30]!r}, so they are hardly classes. Name the right column "
            f"with data.label_field, or insist with {counting}."
        )
    declared = getattr(records[0], "class_names", ())  # these keep the file's own order
    known = known if {*declared} <= {*known} else declared
    classes = set(map(Numbering(known).class_of, places))
    if count:
        labels = tuple(map(str, range(count)))
        if not any(label.isdecimal() for label in places) and len(places) == len(labels):
            labels = _found_labels(places, key)
    elif None not in classes and (len(classes) == len(known) or places.keys() <= set(known)):
        labels = tuple(known)
    else:
        labels = _found_labels(places, key)
    if len(labels) < 2:
        raise UserError(
            f"{records[0].name} has only the label {labels[0]!r}, so there is nothing to tell "
            "apart. Add records of another class, or name the column with data.label_field."
        )
    return labels


class Labelled(Objective):
    """Its options must be Classes."""

    heads: ClassVar[tuple[Head, ...]] = ("cls",)

    @classmethod
    def resolve(
        cls, options: Any, records: Sequence[TokenizedDataset], known: Sequence[str]
    ) -> Any:
        if options.labels != "auto":
            return options
        return options.replace(labels=labels_in(records, known, options.labels_num))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.options.labels

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.labels)

    def classes(self, records: TokenizedDataset) -> list[int]:
        """Return the class of each of the records' labels."""
        return self.numbering.classes_of(records)

    def review(self, records: TokenizedDataset) -> list[str]:
        numbers = sorted(set(records.labels) - set(self.labels), key=int)[:12]
        reading = ", ".join(f"{number} as {self.labels[int(number)]!r}" for number in numbers)
        warnings = [f"{records.name} numbers the classes. Reading {reading}."] * bool(numbers)
        counts = records.uses
        if counts.sum() >= 10 * len(counts) and (lone := np.flatnonzero(counts == 1)).size:
            label, place = list(records.labels.items())[lone[0]]
            warnings.append(f"{place}: no other record has the label {label!r}. Is it a slip?")
        return warnings


class Classification(Labelled, OnRows):
    Options: ClassVar[type[Section]] = Classes
    layout = "labelled"
    dual_encoder = True
    family = "modernbert"
    epochs = 3

    def source(self, records: TokenizedDataset) -> Source:
        if self.dual and not (lengths := row_lengths(records)[1]).all():
            raise UserError(
                f"{records.name}: model.encoder=dual compares two texts, and "
                f"{(lengths == 0).sum():,} records have one. Add it, or use another encoder."
            )
        return TableRows(records, classes=self.classes(records))

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        first, second = row_lengths(records)
        joint = first + second + len(self.frame.between) * (second > 0)
        lengths = np.maximum(first, second) if self.dual else joint
        return {"truncated": int((lengths > self.room).sum())}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        first, second, label = source[index]
        inputs = self.framed(first[: self.room])
        if self.dual:
            texts = {"inputs": inputs, "pair_inputs": self.framed(second[: self.room])}
        elif len(second):
            lengths = fitted(len(first), len(second), self.room - len(self.frame.between))
            texts = self.framed_pair(first[: lengths[0]], second[: lengths[1]])
        else:
            texts = {"inputs": inputs, "segments": np.zeros_like(inputs)}
        return texts | {"class": label}
