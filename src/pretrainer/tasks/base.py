"""What a task adds to an objective."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.core.spreadsheets import guarded
from pretrainer.data.sampling.collate import SEQUENCES, Arrays, Example, collate, real_tokens
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import LONGEST_AUTO, Objective
from pretrainer.objectives.common.tabular import fitted
from pretrainer.tasks.data.dataset import TaskDataset

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.tokenization.tokenizer import Tokenizer

# What a model makes of one record. Under `truth` is what its file says, if that was read.
Answer = dict[str, Any]


def tsv(rows: Iterable[Iterable[Any]]) -> str:
    """Nothing is quoted, so a tab or a line end inside a cell becomes a space."""
    cells = (
        (re.sub(r"[\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", " ", str(x)) for x in row) for row in rows
    )
    return "".join("\t".join(map(guarded, row)) + "\n" for row in cells)


def standard(answers: Sequence[Answer], vectors: Sequence[str]) -> str:
    rows = ([x["label"], *(" ".join(map(str, x[key])) for key in vectors)] for x in answers)
    return tsv([["label", *vectors], *rows])


class Task(Objective):
    """One forward pass gives `logits`, and those the `sums` and each example's `outputs`."""

    is_task = True
    measures: ClassVar[tuple[str, ...]] = ()  # the first one chooses the best step
    vectors: ClassVar[tuple[str, ...]] = ()  # of a prediction, which `predict` adds if asked
    tuning_epochs: ClassVar[int] = 3  # for a loaded model
    tuning_batch: ClassVar[int] = 32
    pretrained_lr_factor = 0.4

    def measured(self, parts: Sequence[TokenizedDataset]) -> tuple[str, ...]:
        """Name the metrics that these held-out records will have."""
        return (*self.measures, "loss")

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        return model(batch, returns="logits")[self.heads[0]]

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.loss import plain_score

        return dict(zip(("loss", "acc"), plain_score(logits, batch["class"]), strict=True))

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        """Return, as JSON, what `answers` needs of each example."""
        return logits.tolist()

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        """Return one for each record, given the outputs of all the source's examples."""
        raise NotImplementedError

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        raise NotImplementedError

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        """Return the file of predictions."""
        return standard(answers, vectors)

    def merged(self, answers: Sequence[Answer]) -> Answer:
        """Join the answers that several models give for one record."""
        raise UserError("The answers of this task's folds cannot be averaged. Name one fold's run.")

    def said(self, answer: Answer) -> tuple[Any, Any]:
        """Return the answer and the truth as the report shows them."""
        return answer["label"], answer["truth"]

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        return self.sums(self.logits(model, batch), batch)

    def counts(self, batch: Arrays) -> dict[str, int]:
        tokens = sum(real_tokens(batch, name) for name in SEQUENCES)
        return {"tokens": tokens} | dict.fromkeys(("loss", "acc"), len(batch["class"]))

    def uniform_loss(self, model: ModelBase) -> float:
        """A confident model's held-out loss may pass a guess's while it answers far better."""
        return math.inf


class Case(NamedTuple):
    pieces: list[np.ndarray]  # the tokens of each text
    facts: dict[str, Any]
    window: int


class Cases:
    """Each record once or, given how many `windows` each has, once for each of those."""

    def __init__(self, records: TokenizedDataset, windows: Sequence[int] | None = None) -> None:
        assert isinstance(records, TaskDataset)
        self.records, self.held_out = records, False
        counts = np.ones(len(records), np.int64) if windows is None else windows
        self._before = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, index: int) -> Case:
        record = int(np.searchsorted(self._before, index, side="right")) - 1
        window = index - int(self._before[record])
        return Case(self.records.pieces(record), self.records.facts(record), window)

    def by_record(self, outputs: Sequence[Any]) -> Iterable[tuple[dict[str, Any], Sequence[Any]]]:
        """Yield each record's facts with the outputs of its windows."""
        for record in range(len(self.records)):
            yield self.records.facts(record), outputs[slice(*self._before[record : record + 2])]


def sampled(records: Sequence[Any], most: int = 4096) -> list[dict[str, Any]]:
    """Return the facts of up to `most` records of each corpus, the same ones every time."""
    rng = np.random.default_rng(0)
    return [
        part.facts(index)
        for part in records
        for index in rng.choice(len(part), min(most, len(part)), replace=False)
    ]


def about(facts: dict[str, Any]) -> Answer:
    return {"source": facts["place"]} | ({"id": facts["id"]} if "id" in facts else {})


class TextTask(Task):
    family = "modernbert"
    epochs = 3
    dropout = 0.1
    stacked: ClassVar[tuple[str, ...]] = ()  # an example's arrays that have no entry for each token

    @classmethod
    def fitted(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """`transformers` reads a causal classifier at its last token that is not padding."""
        return tokenizer.framed() if cls.decoder else tokenizer.separating()

    @classmethod
    def auto_seq_len(cls, usual: int, records: Sequence[TokenizedDataset]) -> int:
        """Padding is not computed, so room for later, longer inputs costs nothing."""
        return LONGEST_AUTO

    def source(self, records: TokenizedDataset) -> Any:
        return Cases(records)

    def validation_source(self, records: TokenizedDataset) -> Any:
        source = self.source(records)
        source.held_out = True
        return source

    def prompt(self, example: Example) -> None:
        return None

    @property
    def pair_room(self) -> int:
        return self.room - len(self.frame.between)

    def row(self, first: np.ndarray, second: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Frame a text or a pair, the longer of which loses its end if they do not fit."""
        if second is not None:
            lengths = fitted(len(first), len(second), self.pair_room)
            return self.framed_pair(first[: lengths[0]], second[: lengths[1]])
        inputs = self.framed(first[: self.room])
        inputs = inputs if len(inputs) else np.array([self.tokenizer.end_id or 0])
        return {"inputs": inputs, "segments": np.zeros_like(inputs)}

    def truncation_counts(self, records: Any) -> dict[str, int]:
        first, second = records.lengths(0), records.lengths(1)
        joint = first + second + len(self.frame.between) * (second > 0)
        return {
            "truncated": int(
                ((np.maximum(first, second) if self.dual else joint) > self.room).sum()
            )
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        keys = [key for key in self.stacked if key in examples[0]]
        rest = [{key: x for key, x in example.items() if key not in keys} for example in examples]
        return super().collate(rest, fixed) | {
            key: np.array([example[key] for example in examples], np.float32) for key in keys
        }


class SeveralRows(TextTask):
    """An example's rows stand end to end, with their `sizes`, until a batch takes them apart."""

    @staticmethod
    def end_to_end(rows: Sequence[dict[str, np.ndarray]]) -> dict[str, Any]:
        whole = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        return whole | {"sizes": np.array([len(row["inputs"]) for row in rows])}

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        most = max(self.rows * fixed, *(len(example["sizes"]) for example in examples))
        sizes, rows = np.zeros((len(examples), most), np.int64), []
        for own, example in zip(sizes, examples, strict=True):
            own[: len(example["sizes"])] = example["sizes"]
            for stop, size in zip(np.cumsum(own), own, strict=True):  # a spare row has one token
                part = slice(stop - max(size, 1), stop)
                rows.append({key: example[key][part] for key in ("inputs", "segments")})
        classes = np.array([example.get("class", IGNORE) for example in examples])
        return collate(rows, self.widths() if fixed else None) | {"sizes": sizes, "class": classes}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch) | {"tokens": int(batch["sizes"].sum())}
