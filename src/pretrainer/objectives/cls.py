"""Classifying one text or a pair."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Auto, Count, Section
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.data.labels import require_classes
from pretrainer.data.reader import every_line
from pretrainer.data.records import Records
from pretrainer.nn.config import Head
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.collate import Example
from pretrainer.objectives.rows import OnRows, TableRows, fitted, row_lengths

MANY_CLASSES = 16


def _listed_in(value: Any) -> Any:
    """Read the labels from a file: one on each line, or JSON that gives each its number."""
    if not isinstance(value, str | os.PathLike) or value == "auto":
        return value
    if not (path := user_path(value)).is_file():
        raise ValueError(f"{value} is no file of labels. Name one, or list them as [a, b].")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in every_line(str(path), "objective.labels") if line.strip()]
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


def class_of(label: str, names: Sequence[str]) -> int | None:
    """Where the classes have names, a number stands for the class in that place."""
    if label in names:
        return names.index(label)
    numbered = label.isdecimal() and not any(name.isdecimal() for name in names)
    return int(label) if numbered and int(label) < len(names) else None


def classes_of(records: Records, names: Sequence[str]) -> list[int]:
    classes = []
    for label, place in records.labels.items():
        if (number := class_of(label, names)) is None:
            raise UserError(
                f"{place}: the label {label!r} is not among {list(names[:12])}. "
                "Correct it, or list all the classes in objective.labels."
            )
        classes.append(number)
    return classes


def _found_labels(places: dict[str, str]) -> tuple[str, ...]:
    require_classes(places)
    numbers = all(re.fullmatch(r"-?\d{1,18}", label) for label in places)
    return tuple(sorted(places, key=int) if numbers else sorted(places))


class Labelled(Objective):
    """Its options must be Classes."""

    heads: ClassVar[tuple[Head, ...]] = ("cls",)

    @classmethod
    def resolve(cls, options: Any, records: Sequence[Records], known: Sequence[str]) -> Any:
        if options.labels != "auto":
            return options
        places = {label: place for part in records for label, place in part.labels.items()}
        rows = sum(map(len, records))
        if not options.labels_num and len(places) > max(MANY_CLASSES, rows / 2):
            raise UserError(
                f"{records[0].name} has {len(places):,} labels for {rows:,} records, such as "
                f"{next(iter(places))[:30]!r}, so they are hardly classes. Name the right column "
                "with data.label_field, or insist with objective.labels_num."
            )
        declared = getattr(records[0], "class_names", ())  # these keep the file's own order
        known = known if {*declared} <= {*known} else declared
        classes = {class_of(label, known) for label in places}
        if options.labels_num:
            labels = tuple(map(str, range(options.labels_num)))
            if not any(label.isdecimal() for label in places) and len(places) == len(labels):
                labels = _found_labels(places)
        elif None not in classes and (len(classes) == len(known) or places.keys() <= set(known)):
            labels = tuple(known)
        else:
            labels = _found_labels(places)
        if len(labels) < 2:
            raise UserError(
                f"{records[0].name} has only the label {labels[0]!r}, so there is nothing to tell "
                "apart. Add records of another class, or name the column with data.label_field."
            )
        return options.replace(labels=labels)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.options.labels

    def classes(self, records: Records) -> list[int]:
        """Return the class of each of the records' labels."""
        return classes_of(records, self.labels)

    def review(self, records: Records) -> list[str]:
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
    streams = True
    family = "modernbert"
    epochs = 3

    def source(self, records: Records) -> Source:
        if self.dual and not (lengths := row_lengths(records)[1]).all():
            raise UserError(
                f"{records.name}: model.encoder=dual compares two texts, and "
                f"{(lengths == 0).sum():,} records have one. Add it, or use another encoder."
            )
        return TableRows(records, classes=self.classes(records))

    def shortfalls(self, records: Records) -> dict[str, int]:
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
