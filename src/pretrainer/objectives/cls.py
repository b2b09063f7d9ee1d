"""Classification of a text or a pair, and the handling of class labels that tasks share."""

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
from pretrainer.data.readers.documents import read_all_lines
from pretrainer.data.readers.label_checks import require_classes
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_sum
from pretrainer.nn.config import Head
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.common.lengths import (
    pair_lengths,
    sequence_lengths,
    text_lengths,
    truncated_pair_lengths,
)
from pretrainer.objectives.common.tabular import TableRows, TabularObjective
from pretrainer.objectives.traits import Requirements

MANY_CLASSES = 16
LABELS_KEY = "objective.labels"


def _read_labels(value: Any) -> Any:
    """Read `labels` from a file if it is a path: one label per line, or a JSON `label2id`."""
    if not isinstance(value, str | os.PathLike) or value == "auto":
        return value
    if not (path := user_path(value)).is_file():
        raise ValueError(f"{value} is no file of labels. Name one, or list them as [a, b].")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in read_all_lines(str(path), LABELS_KEY) if line.strip()]
    label2id = read_json(path)
    if sorted(map(str, label2id.values())) != sorted(map(str, range(len(label2id)))):
        raise ValueError(f"{value} must give its labels the numbers from 0 on, each once.")
    return sorted(label2id, key=lambda label: int(label2id[label]))


class ClassOptions(Section):
    labels: Annotated[tuple[str, ...] | Auto, BeforeValidator(_read_labels)] = "auto"
    """The class names: a list, a file with one per line, or a JSON file that maps them to ids.
    `auto` takes them from the data."""
    labels_num: Count | None = None
    """The number of classes (`num_labels`)."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.labels != "auto" and not 2 <= len(set(self.labels)) == len(self.labels):
            raise ValueError("list two labels or more, each once.")
        if self.labels != "auto" and self.labels_num not in (None, len(self.labels)):
            raise ValueError(f"labels lists {len(self.labels)} classes. Remove labels_num.")
        return self


class LabelEncoder:
    """Maps labels to class indices.

    If no class name is a number, a numeric label is read as a class index.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._indices = {name: index for index, name in reversed(list(enumerate(names)))}
        self._takes_numbers = not any(name.isdecimal() for name in names)

    def class_of(self, label: str) -> int | None:
        if label in self._indices:
            return self._indices[label]
        numbered = self._takes_numbers and label.isdecimal()
        return int(label) if numbered and int(label) < len(self.names) else None

    def classes_of(self, dataset: TokenizedDataset, key: str = LABELS_KEY) -> list[int]:
        """Return the class index of each of the dataset's labels, or refuse an unknown label."""
        classes = []
        for label, location in dataset.labels.items():
            if (number := self.class_of(label)) is None:
                raise UserError(
                    f"{location}: the label {label!r} is not among {list(self.names[:12])}. "
                    f"Correct it, or list all the classes in {key}."
                )
            classes.append(number)
        return classes


def _sorted_labels(locations: dict[str, str], key: str) -> tuple[str, ...]:
    """Return the labels sorted, numerically if all are integers. `locations` is for errors."""
    require_classes(locations, key)
    all_integers = all(re.fullmatch(r"-?\d{1,18}", label) for label in locations)
    return tuple(sorted(locations, key=int) if all_integers else sorted(locations))


def infer_labels(
    datasets: Sequence[TokenizedDataset],
    model_labels: Sequence[str],
    count: int | None,
    key: str = LABELS_KEY,
) -> tuple[str, ...]:
    """Choose the class names: the pretrained model's if they fit the data, or else the data's.

    `count` is the number of classes, if the user gave it. `key` is the config key that errors name.
    """
    locations = dict(item for dataset in datasets for item in dataset.labels.items())
    rows = sum(map(len, datasets))
    if not count and len(locations) > max(MANY_CLASSES, rows / 2):
        count_key = "objective.labels_num" if key == LABELS_KEY else key
        raise UserError(
            f"{datasets[0].name} has {len(locations):,} labels for {rows:,} records, such as "
            f"{next(iter(locations))[:30]!r}, so they are hardly classes. Name the right column "
            f"with data.label_field, or insist with {count_key}."
        )
    declared = getattr(datasets[0], "class_names", ())  # in the order that the file declares
    known = model_labels if {*declared} <= {*model_labels} else declared
    classes = set(map(LabelEncoder(known).class_of, locations))
    if count:
        labels = tuple(map(str, range(count)))
        if not any(label.isdecimal() for label in locations) and len(locations) == len(labels):
            labels = _sorted_labels(locations, key)
    elif None not in classes and (len(classes) == len(known) or locations.keys() <= set(known)):
        labels = tuple(known)
    else:
        labels = _sorted_labels(locations, key)
    if len(labels) < 2:
        raise UserError(
            f"{datasets[0].name} has only the label {labels[0]!r}, so there is nothing to tell "
            "apart. Add records of another class, or name the column with data.label_field."
        )
    return labels


class LabelledObjective(Objective):
    """An objective with a classification head. `Options` must derive from `ClassOptions`."""

    heads: ClassVar[tuple[Head, ...]] = ("cls",)

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[TokenizedDataset], model_labels: Sequence[str]
    ) -> Any:
        if options.labels != "auto":
            return options
        return options.replace(labels=infer_labels(datasets, model_labels, options.labels_num))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.options.labels

    @cached_property
    def label_encoder(self) -> LabelEncoder:
        return LabelEncoder(self.labels)

    def class_ids(self, dataset: TokenizedDataset) -> list[int]:
        """Return the class index of each of the dataset's labels, or refuse an unknown label."""
        return self.label_encoder.classes_of(dataset)

    def data_warnings(self, dataset: TokenizedDataset) -> list[str]:
        warnings = []
        if numbers := sorted(set(dataset.labels) - set(self.labels), key=int)[:12]:
            reading = ", ".join(f"{number} as {self.labels[int(number)]!r}" for number in numbers)
            warnings.append(f"{dataset.name} numbers the classes. Reading {reading}.")
        counts = dataset.label_counts
        used_once = np.flatnonzero(counts == 1)
        if counts.sum() >= 10 * len(counts) and used_once.size:
            label, location = list(dataset.labels.items())[used_once[0]]
            warnings.append(f"{location}: no other record has the label {label!r}. Is it a slip?")
        return warnings


def _lacks_pair(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    return pair_lengths(dataset, rows) == 0


def _is_too_long(
    dataset: TokenizedDataset, rows: np.ndarray, room: int, separator: int, dual: bool
) -> np.ndarray:
    first, second = text_lengths(dataset, rows), pair_lengths(dataset, rows)
    return sequence_lengths(first, second, separator, dual) > room


class Classification(LabelledObjective, TabularObjective):
    Options: ClassVar[type[Section]] = ClassOptions
    layout = "labelled"
    requirements = Requirements(dual_encoder=True)
    family = "modernbert"
    epochs = 3

    def source(self, records: TokenizedDataset) -> Source:
        if self.dual and (single := record_sum(records, _lacks_pair)):
            raise UserError(
                f"{records.name}: model.encoder=dual compares two texts, and "
                f"{single:,} records have one. Add it, or use another encoder."
            )
        return TableRows(records, classes=self.class_ids(records))

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        separator = len(self.special_template.between)
        return {"truncated": record_sum(dataset, _is_too_long, self.room, separator, self.dual)}

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        first, second, label = source[index]
        inputs = self.framed(first[: self.room])
        if self.dual:
            texts = {"inputs": inputs, "pair_inputs": self.framed(second[: self.room])}
        elif len(second):
            room = self.room - len(self.special_template.between)
            lengths = truncated_pair_lengths(len(first), len(second), room)
            texts = self.framed_pair(first[: lengths[0]], second[: lengths[1]])
        else:
            texts = {"inputs": inputs, "segments": np.zeros_like(inputs)}
        return texts | {"class": label}
