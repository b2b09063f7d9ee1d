"""Lets any text objective read pretokenized examples (`data.format=examples`)."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.readers.pretokenized import FIELDS, PretokenizedDataset
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.indexes import record_max
from pretrainer.nn.config import PREDICTIONS
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.cls import LabelEncoder, LabelledObjective
from pretrainer.objectives.common.lengths import text_lengths


class _PretokenizedRows:
    def __init__(self, dataset: PretokenizedDataset, classes: Sequence[int]) -> None:
        self.dataset = dataset
        self.class_ids = classes

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = self.dataset.example(index)
        if not self.class_ids:
            return example
        return example | {"class": self.class_ids[self.dataset.marks[index]]}


def _longest(dataset: TokenizedDataset) -> int:
    return max(2, record_max(dataset, text_lengths))


def _decoder_lengths(dataset: TokenizedDataset, rows: np.ndarray) -> np.ndarray:
    starts = dataset.pairs.offsets[rows] + FIELDS.index("decoder_inputs")
    return np.array([dataset.pairs.read(start, start + 1)[0] for start in starts.tolist()])


class _PretokenizedMixin(Objective):
    """Handles pretokenized datasets, and passes all others on to the next class in the MRO."""

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[TokenizedDataset], model_labels: Sequence[str]
    ) -> Any:
        if not issubclass(cls, LabelledObjective):
            datasets = [
                dataset for dataset in datasets if not isinstance(dataset, PretokenizedDataset)
            ]
        return super().resolve_options(options, datasets, model_labels)

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        pretokenized = [dataset for dataset in datasets if isinstance(dataset, PretokenizedDataset)]
        return max(map(_longest, pretokenized), default=lm_seq_len)

    @property
    def fixed_length(self) -> bool:
        return False

    def max_lengths(self) -> dict[str, int]:
        return {name: max(self.seq_len, length) for name, length in super().max_lengths().items()}

    def _pretokenized_source(self, dataset: PretokenizedDataset) -> Source:
        names = ("0", "1") if "sp" in self.heads else self.labels
        return _PretokenizedRows(dataset, LabelEncoder(names).classes_of(dataset) if names else ())

    def source(self, records: TokenizedDataset) -> Source:
        if isinstance(records, PretokenizedDataset):
            return self._pretokenized_source(records)
        return super().source(records)

    def validation_source(self, dataset: TokenizedDataset) -> Source:
        if isinstance(dataset, PretokenizedDataset):
            return self._pretokenized_source(dataset)
        return super().validation_source(dataset)

    def check_training_data(self, dataset: TokenizedDataset) -> None:
        if not isinstance(dataset, PretokenizedDataset):
            super().check_training_data(dataset)

    def data_warnings(self, dataset: TokenizedDataset) -> list[str]:
        if not isinstance(dataset, PretokenizedDataset):
            return super().data_warnings(dataset)
        longest = {"inputs": _longest(dataset)}
        if self.decoder:
            longest["decoder_inputs"] = record_max(dataset, _decoder_lengths)
        for name, length in longest.items():
            if length > self.max_lengths()[name]:
                raise UserError(
                    f"{dataset.name} has {name} of {length} tokens, and ready-made examples are "
                    f"not cut. Set data.seq_len={length}."
                )
        return []

    def truncation_counts(self, dataset: TokenizedDataset) -> dict[str, int]:
        if isinstance(dataset, PretokenizedDataset):
            return {}
        return super().truncation_counts(dataset)

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        if not isinstance(source, _PretokenizedRows):
            example = super().example(source, index, rng)  # type: ignore[safe-super]
        else:
            example = self.complete_pretokenized(source[index], rng)
            needed = {key for head in self.heads for key in PREDICTIONS[head].values()}
            if self.decoder:
                needed.add("decoder_inputs")
            optional = {"inputs"} if self.mask == "causal_with_prefix" else {"inputs", "segments"}
            for name in ((needed | {"segments"}) ^ example.keys()) - optional:
                verb = "has no use for" if name in example else "needs"
                raise UserError(
                    f"{source.dataset.name}: this objective {verb} the "
                    f"field {name} in each example. Name the objective that they were made for."
                )
        return {"segments": np.zeros_like(example["inputs"]), **example}

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        datasets: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        if any(isinstance(dataset, PretokenizedDataset) for dataset in datasets):
            # The size of the original text is unknown, so there are no bits per byte.
            return Objective.metrics(self, sums, counts, datasets)
        return super().metrics(sums, counts, datasets)


@cache
def with_pretokenized_input(objective_class: type[Objective]) -> type[Objective]:
    """Return a subclass of the objective that also accepts pretokenized examples."""
    return type(objective_class.__name__, (_PretokenizedMixin, objective_class), {})
