"""Token classification: one tag per word, as in named entity recognition."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example, count_tokens
from pretrainer.data.store.indexes import record_cumsum, record_sum
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.cls import ClassOptions
from pretrainer.tasks.base import Cases, TextTask, is_too_long, record_ids, sample_facts
from pretrainer.tasks.classifier import ClassificationTask
from pretrainer.tasks.metrics import find_spans, marks_spans, set_scores
from pretrainer.tasks.prediction_files import Prediction, tsv

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements


NO_SPECIAL_TOKENS = "no special tokens around its words"


def _window_starts(starts: list[int], num_tokens: int, room: int) -> list[int]:
    """Return the index of each window's first word, followed by the number of words."""
    num_windows = max(1, -(-num_tokens // room))
    size = -(-num_tokens // num_windows)
    edges = [*starts, num_tokens]
    cuts = [0]
    while cuts[-1] < len(starts):
        rest_fits = num_tokens - edges[cuts[-1]] <= room
        reach = bisect_right(edges, edges[cuts[-1]] + (room if rest_fits else size)) - 1
        cuts.append(max(reach, cuts[-1] + 1))
    return cuts


def _window_counts(dataset: Any, rows: np.ndarray, room: int) -> np.ndarray:
    lengths = dataset.lengths(rows, 0)
    counts = np.sign(lengths)
    for index in np.flatnonzero(lengths > room):
        starts = dataset.facts(rows[index])["starts"]
        counts[index] = len(_window_starts(starts, lengths[index], room)) - 1
    return counts


class Tagging(TextTask, ClassificationTask):
    """Predicts each word's tag at its first token.

    A long text is split between words, into windows of about equal length.
    """

    class Options(ClassOptions):
        crf: bool = False
        """Whether to put a CRF on top of the tag logits."""
        framed: bool = True
        """Whether to add special tokens around the words."""

    layout = "tags"
    heads = ("tag",)
    optional_columns = ()

    def model_requirements(self, name: str) -> ModelRequirements:
        blocker = None if self.options.framed else NO_SPECIAL_TOKENS
        return replace(
            super().model_requirements(name), crf=self.options.crf, export_blocker=blocker
        )

    def reported_metrics(self, datasets: Sequence[Any]) -> tuple[str, ...]:
        if marks_spans(self.labels):
            return ("f1", "precision", "recall", "macro_f1", "acc", "loss")
        return ("acc", "loss")

    def initial_head_bias(self, datasets: Sequence[Any]) -> np.ndarray:
        tags = [number for facts in sample_facts(datasets) for number in self.label_ids(facts)]
        frequencies = np.bincount(tags, minlength=len(self.labels)) + 1
        return np.log(frequencies / frequencies.max())

    def source(self, records: Any) -> Any:
        self.class_ids(records)  # refuses unknown labels
        return Cases(records, record_cumsum(records, _window_counts, self.room))

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        return {"windowed": record_sum(dataset, is_too_long, self.room)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (tokens,), facts, window = source[index]
        starts = facts["starts"]
        tags = self.label_ids(facts) or [0] * len(starts)
        first, end = _window_starts(starts, len(tokens), self.room)[window : window + 2]
        text = tokens[starts[first] : [*starts, len(tokens)][end]][: self.room]
        before, _, after = self.special_template if self.options.framed else ([], [], [])
        inputs = concat_ids(before, text, after)
        labels = np.full(len(inputs), IGNORE)
        labels[np.add(starts[first:end], len(before) - starts[first])] = tags[first:end]
        return {"inputs": inputs, "labels": labels}

    def counts(self, batch: Arrays) -> dict[str, int]:
        words = int((batch["labels"] != IGNORE).sum())
        return {"tokens": count_tokens(batch, "inputs"), "loss": words, "acc": words}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the words' logits and tags, left-aligned in each row, and any CRF transitions."""
        results = model(batch, returns="logits")
        unscored = batch["labels"] == IGNORE
        order = unscored.byte().argsort(dim=1, stable=True)
        logits = results["tag"].take_along_dim(order[..., None], 1)
        return logits, batch["labels"].gather(1, order), results.get("transitions")

    def _best_tags(self, logits: Tensor, tags: Tensor, transitions: Tensor | None) -> Tensor:
        from pretrainer.nn.crf import best_paths

        real = tags != IGNORE
        return logits.argmax(-1) if transitions is None else best_paths(logits, real, transitions)

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.crf import path_loss
        from pretrainer.nn.loss import cross_entropy_score

        scores, tags, transitions = logits
        if transitions is None:
            loss = cross_entropy_score(scores.flatten(0, 1), tags.flatten()).loss
        else:
            loss = path_loss(scores, tags, transitions)
        return {"loss": loss, "acc": (self._best_tags(*logits) == tags).sum().float()}

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        rows = zip(
            self._best_tags(*logits).tolist(), (logits[1] != IGNORE).sum(1).tolist(), strict=True
        )
        return [row[:count] for row, count in rows]

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = []
        for facts, windows in source.by_record(outputs):
            tags = [self.labels[tag] for tag in chain.from_iterable(windows)]
            entries = {"words": facts["words"], "tags": tags, "truth": self.label_names(facts)}
            predictions.append(record_ids(facts) | entries)
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        hits: list[bool] = []
        predicted, true = [], []
        for index, prediction in enumerate(predictions):
            hits += [a == b for a, b in zip(prediction["tags"], prediction["truth"], strict=True)]
            predicted += [((index, a, b), label) for a, b, label in find_spans(prediction["tags"])]
            true += [((index, a, b), label) for a, b, label in find_spans(prediction["truth"])]
        span_scores = set_scores(predicted, true) if marks_spans(self.labels) else {}
        return {"acc": float(np.mean(hits))} | span_scores

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        return " ".join(prediction["tags"]), " ".join(prediction["truth"])

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return tsv(
            [["pred_label"], *([" ".join(prediction["tags"])] for prediction in predictions)]
        )
