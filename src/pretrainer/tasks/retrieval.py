"""Retrieval: contrastive training of an embedding model on queries and their relevant passages."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Auto, Section, Whole, value_or
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Arrays, Example, collate, count_tokens
from pretrainer.data.store.indexes import record_sum
from pretrainer.nn.config import Pooling
from pretrainer.objectives.traits import Requirements
from pretrainer.tasks.base import TextTask, record_ids, unit_vectors
from pretrainer.tasks.data.dataset import TaskDataset
from pretrainer.tasks.data.retrieval import NO_PASSAGE, text_id
from pretrainer.tasks.prediction_files import Prediction, tsv
from pretrainer.tasks.retrieval_metrics import CUTOFF, METRICS, score_queries
from pretrainer.tasks.retrieval_sources import (
    SearchCorpus,
    Text,
    TrainingPairs,
    count_passages,
    has_positive,
    max_negatives,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.tokenization.tokenizer import Tokenizer

MAX_AUTO_NEGATIVES = 7
_QUERIES = "queries/"  # a training batch holds its queries as a second batch, under this prefix


class RetrievalOptions(Section):
    temperature: float = Field(default=0.05, ge=0.01)
    """The temperature that divides the cosine similarities."""
    pooling: Pooling | Auto = "auto"
    """How the hidden states are pooled into a text's embedding. `auto` keeps the pooling of an
    embedding model, and is otherwise `last` for a causal base model and `mean` for any other."""
    query_prefix: str = "auto"
    """The text to put before each query. `auto` is the base model's query prompt, if it has one."""
    passage_prefix: str = "auto"
    """The text to put before each passage. `auto` is the base model's document prompt, if any."""
    negatives: Whole | Auto = "auto"
    """The number of hard negatives that are drawn for a pair each time. `auto` is at most 7."""


def _require_positives(dataset: TaskDataset) -> None:
    if not record_sum(dataset, has_positive):
        raise UserError(f"{dataset.name}: no query has a relevant passage. Check the labels.")


def _is_truncated(dataset: TaskDataset, rows: np.ndarray, rooms: Sequence[int]) -> np.ndarray:
    return (dataset.lengths(rows, 0) > rooms[0]) | (dataset.lengths(rows, 1) > rooms[1])


class Retrieval(TextTask):
    """Each query must pick its passage among all passages of the global batch.

    A training example is a query, a positive and hard negatives. A validation example is one text,
    whose vector is then compared with those of the whole corpus.
    """

    Options = RetrievalOptions
    layout = "relevant"
    heads = ()
    requirements = Requirements(is_contrastive=True)
    defaults = replace(TextTask.defaults, task_batch_size=64, follows_embedding_model=True)
    metric_names = METRICS[:-1]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rows_per_example = 2 + value_or(self.options.negatives, 0)

    @classmethod
    def adapt_tokenizer(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """End each text with EOS, whose state is a causal model's embedding."""
        return tokenizer.with_end_token()

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        for dataset in datasets:
            _require_positives(dataset)
        counts = [max_negatives(dataset, MAX_AUTO_NEGATIVES) for dataset in datasets]
        return options.replace(negatives=value_or(options.negatives, max(counts, default=0)))

    def data_warnings(self, dataset: Any) -> list[str]:
        if dataset.answered and (count := count_passages(dataset, CUTOFF + 1)) <= CUTOFF:
            part = f"a split of {dataset.name}" if dataset.is_subset else dataset.name
            return [f"{part} has only {count} different passage(s), so a search in it is easy."]
        return []

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        prefixes = self.options.query_prefix, self.options.passage_prefix
        rooms = [self.room - len(self.tokenizer.encode(x.rstrip())) for x in prefixes]
        if min(rooms) < 1:
            raise UserError(f"data.seq_len: a prefix fills all {self.seq_len} tokens. Raise it.")
        return {"truncated": record_sum(dataset, _is_truncated, rooms)}

    def source(self, records: Any) -> Any:
        return TrainingPairs(records)

    def validation_source(self, dataset: Any) -> Any:
        if dataset.answered and not dataset.is_subset:
            _require_positives(dataset)
        return SearchCorpus(dataset)

    def _encode(self, text: Text) -> np.ndarray:
        """Return a text's input ids. A prefix may merge with the text's first token."""
        prefix = self.options.query_prefix if text.is_query else self.options.passage_prefix
        tokens = np.array(self.tokenizer.encode(prefix + text.content)) if prefix else text.tokens
        return self.encode_row(tokens)["inputs"]

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        if isinstance(source, SearchCorpus):
            return {"inputs": self._encode(source[index])}
        texts = source.draw(index, self.options.negatives, rng)
        rows = list(map(self._encode, texts))
        ids = [text_id(text.content) for text in texts]
        return {
            "inputs": np.concatenate(rows),
            "sizes": np.array(list(map(len, rows))),
            "ids": np.array(ids),
            "positives": source.positives[ids[0]],
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        """Pad the queries and the passages separately, and keep one copy of each text.

        `rows` says where each text of an example is among the queries and then the passages. With
        `fixed`, every place gets a row of its own, so that all batches have one shape.
        """
        if "ids" not in examples[0]:
            return collate(examples)
        shape = len(examples), self.rows_per_example
        ids, sizes, rows = (np.zeros(shape, np.int64) for _ in range(3))
        sides: tuple[list[Example], list[Example]] = [], []
        seen: dict[tuple[bool, int], int] = {}
        for n, example in enumerate(examples):
            count = len(example["ids"])
            ids[n, :count], sizes[n, :count] = example["ids"], example["sizes"]
            texts = np.split(example["inputs"], np.cumsum(example["sizes"][:-1]))
            for place in range(shape[1] if fixed else count):
                side, key = sides[place > 0], (place > 0, ids[n, place])
                if fixed or key not in seen:
                    seen[key] = len(side)
                    side.append({"inputs": texts[place] if place < count else texts[0][:1]})
                rows[n, place] = seen[key]
        rows[:, 1:] += len(sides[0])
        queries, passages = (collate(x, self.max_lengths() if fixed else None) for x in sides)
        known = [example["positives"] for example in examples]
        owners = np.repeat(np.arange(len(known)), list(map(len, known)))
        positives = np.column_stack([owners, np.concatenate(known)])
        batch = passages | {_QUERIES + name: array for name, array in queries.items()}
        return batch | {"ids": ids, "sizes": sizes, "rows": rows, "positives": positives}

    def counts(self, batch: Arrays) -> dict[str, int]:
        if "ids" not in batch:
            return {"tokens": count_tokens(batch, "inputs")}
        # Copies count too, so that the number does not depend on how the batch is split.
        examples = len(batch["ids"])
        return {"tokens": int(batch["sizes"].sum()), "loss": examples, "acc": examples}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the unit vector of each row of `inputs`."""
        return unit_vectors(model, batch, self.options.pooling)

    def _example_vectors(self, model: ModelBase, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the vectors as (examples, 2 + negatives, hidden size), and the logit scale."""
        import torch

        queries = {x.removeprefix(_QUERIES): batch[x] for x in batch if x.startswith(_QUERIES)}
        vectors = torch.cat([self.logits(model, queries), self.logits(model, batch)])
        rows = batch["rows"]
        scale = vectors.new_full((1,), 1 / self.options.temperature)
        return vectors.index_select(0, rows.flatten()).unflatten(0, rows.shape), scale

    def step(
        self,
        model: ModelBase,
        micro_batches: Iterable[Batch],
        counts: Mapping[str, int],
        backward: Callable[[Tensor], None],
    ) -> dict[str, Tensor]:
        from pretrainer.nn.contrastive_loss import grad_cache_step
        from pretrainer.nn.retrieval_loss import retrieval_gradients

        batches = list(micro_batches)
        scored = [batch for batch in batches if "idle" not in batch]
        gradients = partial(
            retrieval_gradients,
            total=counts["loss"],
            ids=[batch["ids"] for batch in scored],
            positives=[batch["positives"] for batch in scored],
        )
        return grad_cache_step(partial(self._example_vectors, model), batches, gradients, backward)

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return {}  # the validation loss is over the whole corpus, like the other metrics

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        """Return the vectors in base64, which takes a sixth of the memory of lists of floats."""
        return [base64.b64encode(row.tobytes()).decode() for row in logits.cpu().numpy()]

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        """Return each item's `scores`. A query's first relevant item also gets its `metrics`."""
        if not outputs:
            return []
        vectors = np.stack([np.frombuffer(base64.b64decode(x), np.float32) for x in outputs])
        queries, passages = vectors[source.is_query], vectors[~source.is_query]
        query_rows, passage_rows = source.positions(queries=True), source.positions(queries=False)
        predictions = []
        relevant: dict[int, set[int]] = defaultdict(set)
        firsts: dict[int, Prediction] = {}
        for facts in map(source.dataset.facts, range(len(source.dataset))):
            query = query_rows[facts["pair"][0]]
            rows = [passage_rows[text_id(text)] for text in facts["texts"][1:]]
            scores = (passages[rows] @ queries[query]).tolist()
            predictions.append(record_ids(facts) | {"label": scores[0], "scores": scores})
            predictions[-1]["truth"] = None
            if facts["pair"][1] != NO_PASSAGE:
                relevant[query].add(rows[0])
                firsts.setdefault(query, predictions[-1])
        for query, metrics in score_queries(queries, passages, relevant, self.options.temperature):
            firsts[query]["metrics"] = metrics | {"passages": len(passages)}
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        scored = [prediction["metrics"] for prediction in predictions if "metrics" in prediction]
        means = {name: float(np.mean([x[name] for x in scored])) for name in METRICS}
        return means | {"queries": len(scored), "passages": max(x["passages"] for x in scored)}

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return tsv([["score"], *([" ".join(map(str, x["scores"]))] for x in predictions)])

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        return "cosine similarity: " + ", ".join(f"{x:.3f}" for x in prediction["scores"]), None
