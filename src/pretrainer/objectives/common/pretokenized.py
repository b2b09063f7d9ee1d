"""Any objective on text, fed with ready-made examples where a corpus holds those."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.readers.pretokenized import FIELDS, PretokenizedDataset
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.nn.config import PREDICTIONS
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.cls import Labelled, Numbering


class _Stored:
    def __init__(self, records: PretokenizedDataset, classes: Sequence[int]) -> None:
        self.records, self.classes = records, classes

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = self.records.example(index)
        return (
            example | {"class": self.classes[self.records.marks[index]]}
            if self.classes
            else example
        )


def _longest(records: TokenizedDataset) -> int:
    return int(np.diff(records.texts.offsets).max(initial=2))


class _ReadyMade(Objective):
    """It stands before the objective's own class."""

    @classmethod
    def resolve(
        cls, options: Any, records: Sequence[TokenizedDataset], known: Sequence[str]
    ) -> Any:
        if not issubclass(cls, Labelled):
            records = [part for part in records if not isinstance(part, PretokenizedDataset)]
        return super().resolve(options, records, known)

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        return max(
            (_longest(x) for x in records if isinstance(x, PretokenizedDataset)), default=usual
        )

    @property
    def fixed_length(self) -> bool:
        return False

    def widths(self) -> dict[str, int]:
        return {name: max(self.seq_len, width) for name, width in super().widths().items()}

    def _stored(self, records: PretokenizedDataset) -> Source:
        names = ("0", "1") if "sp" in self.heads else self.labels
        return _Stored(records, Numbering(names).classes_of(records) if names else ())

    def source(self, records: TokenizedDataset) -> Source:
        ready = isinstance(records, PretokenizedDataset)
        return self._stored(records) if ready else super().source(records)  # type: ignore[arg-type]

    def validation_source(self, records: TokenizedDataset) -> Source:
        ready = isinstance(records, PretokenizedDataset)
        return self._stored(records) if ready else super().validation_source(records)  # type: ignore[arg-type]

    def check(self, records: TokenizedDataset) -> None:
        if not isinstance(records, PretokenizedDataset):
            super().check(records)

    def review(self, records: TokenizedDataset) -> list[str]:
        if not isinstance(records, PretokenizedDataset):
            return super().review(records)
        starts = records.pairs.offsets[:-1] + FIELDS.index("decoder_inputs")
        decoded = (
            int(records.pairs.read(x, x + 1)[0]) for x in starts[: len(starts) * self.decoder]
        )
        longest = {"inputs": _longest(records), "decoder_inputs": max(decoded, default=0)}
        for name, length in longest.items():
            if length > self.widths()[name]:
                raise UserError(
                    f"{records.name} has {name} of {length} tokens, and ready-made examples are "
                    f"not cut. Set data.seq_len={length}."
                )
        return []

    def truncation_counts(self, records: TokenizedDataset) -> dict[str, int]:
        return (
            {} if isinstance(records, PretokenizedDataset) else super().truncation_counts(records)
        )

    def example(self, source: Source, index: int, rng: np.random.Generator) -> Example:
        if not isinstance(source, _Stored):
            example = super().example(source, index, rng)  # type: ignore[safe-super]
        else:
            example = self.completed(source[index], rng)
            needed = {key for head in self.heads for key in PREDICTIONS[head].values()}
            needed |= {"decoder_inputs"} if self.decoder else set()
            optional = {"inputs"} if self.mask == "causal_with_prefix" else {"inputs", "segments"}
            for name in ((needed | {"segments"}) ^ example.keys()) - optional:
                verb = "has no use for" if name in example else "needs"
                raise UserError(
                    f"{source.records.name}: this objective {verb} the "
                    f"field {name} in each example. Name the objective that they were made for."
                )
        return {"segments": np.zeros_like(example["inputs"]), **example}

    def metrics(
        self,
        sums: Mapping[str, float],
        counts: Mapping[str, int],
        records: Sequence[TokenizedDataset],
    ) -> dict[str, float]:
        ready = any(
            isinstance(part, PretokenizedDataset) for part in records
        )  # these have no bytes
        return (
            Objective.metrics(self, sums, counts, records)
            if ready
            else super().metrics(sums, counts, records)
        )


@cache
def taking_examples(kind: type[Objective]) -> type[Objective]:
    return type(kind.__name__, (_ReadyMade, kind), {})
