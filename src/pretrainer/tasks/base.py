"""The base classes of the fine-tuning tasks."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import SEQUENCES, Arrays, Example, collate, count_tokens
from pretrainer.data.store.indexes import record_sum
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.nn.config import IGNORE, Pooling
from pretrainer.objectives.base import MAX_AUTO_SEQ_LEN, Objective, without_keys
from pretrainer.objectives.common.lengths import sequence_lengths, truncated_pair_lengths
from pretrainer.objectives.traits import Defaults
from pretrainer.tasks.data.dataset import TaskDataset
from pretrainer.tasks.prediction_files import Prediction, label_tsv

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.store.dataset import TokenizedDataset
    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.tokenization.tokenizer import Tokenizer


class Task(Objective):
    """An objective that also turns logits into predictions, scores them and formats them.

    One forward pass gives `logits`. From those come the `loss_sums` and the `example_outputs`. The
    outputs of a whole dataset then become `predictions`, one per record.
    """

    is_task = True
    defaults = Defaults(pretrained_lr_factor=0.4)
    metric_names: ClassVar[tuple[str, ...]] = ()  # the first one chooses the best step
    optional_columns: ClassVar[tuple[str, ...]] = ()  # for `predict --logits` and `--prob`

    def reported_metrics(self, datasets: Sequence[TokenizedDataset]) -> tuple[str, ...]:
        """Return the names of the metrics that validation on these datasets will report."""
        return (*self.metric_names, "loss")

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Run the model. The result is passed on to `loss_sums` and `example_outputs`."""
        return model(batch, returns="logits")[self.heads[0]]

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        """Return each loss and metric summed over the batch."""
        from pretrainer.nn.loss import cross_entropy_score

        return dict(zip(("loss", "acc"), cross_entropy_score(logits, batch["class"]), strict=True))

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        """Return what `predictions` needs from each example, as JSON that ranks can exchange."""
        return logits.tolist()

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        """Return one prediction per record, given the outputs of all examples of `source`."""
        raise NotImplementedError

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Compute the task's metrics by comparing each prediction with its `truth`."""
        raise NotImplementedError

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        """Return the contents of the file that `predict` writes."""
        return label_tsv(predictions, columns)

    def average_predictions(self, predictions: Sequence[Prediction]) -> Prediction:
        """Combine the predictions that several models make for one record."""
        raise UserError("The answers of this task's folds cannot be averaged. Name one fold's run.")

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        """Return the prediction and the truth as the report shows them."""
        return prediction["label"], prediction["truth"]

    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        return self.loss_sums(self.logits(model, batch), batch)

    def counts(self, batch: Arrays) -> dict[str, int]:
        tokens = sum(count_tokens(batch, name) for name in SEQUENCES)
        return {"tokens": tokens} | dict.fromkeys(("loss", "acc"), len(batch["class"]))

    def uniform_loss(self, model: ModelBase) -> float:
        """Return no bound: an overconfident model can be accurate despite a high loss."""
        return math.inf


class Case(NamedTuple):
    """One window of one record, from which a task builds an example."""

    texts: list[np.ndarray]  # the token ids of each text
    facts: dict[str, Any]  # the record's other fields, such as its labels
    window: int


class Cases:
    """A source with one entry per record, or per window.

    `windows_before` has the number of windows before each record, and then the total.
    """

    def __init__(self, dataset: TokenizedDataset, windows_before: np.ndarray | None = None) -> None:
        assert isinstance(dataset, TaskDataset)
        self.dataset = dataset
        self.held_out = False
        self._offsets: Any = range(len(dataset) + 1) if windows_before is None else windows_before

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: int) -> Case:
        record = bisect_right(self._offsets, index) - 1
        window = index - int(self._offsets[record])
        return Case(self.dataset.token_ids(record), self.dataset.facts(record), window)

    def by_record(self, outputs: Sequence[Any]) -> Iterable[tuple[dict[str, Any], Sequence[Any]]]:
        """Yield each record's fields together with the outputs of its windows."""
        for record in range(len(self.dataset)):
            yield self.dataset.facts(record), outputs[slice(*self._offsets[record : record + 2])]


def sample_facts(datasets: Sequence[Any], limit: int = 4096) -> list[dict[str, Any]]:
    """Return the fields of up to `limit` records of each dataset, the same ones every time."""
    rng = np.random.default_rng(0)
    facts = []
    for dataset in datasets:
        for index in rng.choice(len(dataset), min(limit, len(dataset)), replace=False):
            limit_resident_pages()
            facts.append(dataset.facts(index))
    return facts


def is_too_long(
    dataset: TaskDataset, rows: np.ndarray, room: int, separator: int = 0, dual: bool = False
) -> np.ndarray:
    """Return which records have over `room` tokens, with `separator` tokens between two texts."""
    first, second = dataset.lengths(rows, 0), dataset.lengths(rows, 1)
    return sequence_lengths(first, second, separator, dual) > room


def record_ids(facts: dict[str, Any]) -> Prediction:
    """Return the entries of a prediction that identify its record."""
    return {"source": facts["place"]} | ({"id": facts["id"]} if "id" in facts else {})


def unit_vectors(model: ModelBase, batch: Batch, pooling: Pooling) -> Tensor:
    """Return the normalised embedding of each row of a batch, in fp32."""
    from torch.nn.functional import normalize

    from pretrainer.models.model import sequence_batch
    from pretrainer.nn.heads import pool

    states = model(batch, returns="states")["states"]
    return normalize(pool(states, sequence_batch(batch), pooling).float())


class TextTask(Task):
    """A task on text, whose data is a `TaskDataset`."""

    family = "modernbert"
    epochs = 3
    dropout = 0.1
    unpadded_keys: ClassVar[tuple[str, ...]] = ()  # arrays that are not per token: never padded

    @classmethod
    def adapt_tokenizer(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """Give the tokenizer a separator and padding. Only an encoder-decoder gains an EOS token.

        `transformers` pools a causal classifier at the last token that is not padding, which a
        closing token that doubles as padding would shift.
        """
        return tokenizer.with_end_token() if cls.decoder else tokenizer.with_separator()

    @classmethod
    def auto_seq_len(cls, lm_seq_len: int, datasets: Sequence[TokenizedDataset]) -> int:
        """Leave room for longer inputs at prediction time, since padding is not computed."""
        return MAX_AUTO_SEQ_LEN

    def source(self, records: TokenizedDataset) -> Any:
        return Cases(records)

    def validation_source(self, dataset: TokenizedDataset) -> Any:
        source = self.source(dataset)
        source.held_out = True
        return source

    def sample_prompt(self, example: Example) -> None:
        return None

    @property
    def pair_room(self) -> int:
        """The number of tokens that two texts can have together."""
        return self.room - len(self.special_template.between)

    def encode_row(
        self, first: np.ndarray, second: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Add special tokens to a text or a pair, truncating the longer text if needed."""
        if second is not None:
            lengths = truncated_pair_lengths(len(first), len(second), self.pair_room)
            return self.framed_pair(first[: lengths[0]], second[: lengths[1]])
        inputs = self.framed(first[: self.room])
        inputs = inputs if len(inputs) else np.array([self.tokenizer.end_id or 0])
        return {"inputs": inputs, "segments": np.zeros_like(inputs)}

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        separator = len(self.special_template.between)
        return {"truncated": record_sum(dataset, is_too_long, self.room, separator, self.dual)}

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        keys = [key for key in self.unpadded_keys if key in examples[0]]
        rest = [without_keys(example, *keys) for example in examples]
        return super().collate(rest, fixed) | {
            key: np.array([example[key] for example in examples], np.float32) for key in keys
        }


class MultiRowTask(TextTask):
    """A task whose examples take several batch rows each, such as one row per choice.

    An example holds its rows concatenated, with their `sizes`. `collate` splits them again.
    """

    @staticmethod
    def concat_rows(rows: Sequence[dict[str, np.ndarray]]) -> dict[str, Any]:
        joined = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        return joined | {"sizes": np.array([len(row["inputs"]) for row in rows])}

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        max_rows = max(len(example["sizes"]) for example in examples)
        if fixed:
            max_rows = max(max_rows, self.rows_per_example)
        sizes = np.zeros((len(examples), max_rows), np.int64)
        rows = []
        for row_sizes, example in zip(sizes, examples, strict=True):
            row_sizes[: len(example["sizes"])] = example["sizes"]
            for stop, size in zip(np.cumsum(row_sizes), row_sizes, strict=True):
                span = slice(stop - max(size, 1), stop)  # an unused row gets one token
                rows.append({key: example[key][span] for key in ("inputs", "segments")})
        classes = np.array([example.get("class", IGNORE) for example in examples])
        batch = collate(rows, self.max_lengths() if fixed else None)
        return batch | {"sizes": sizes, "class": classes}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch) | {"tokens": int(batch["sizes"].sum())}
