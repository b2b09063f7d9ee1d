"""Extractive question answering: finding the answer as a span of the passage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.config import Count, Section
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.data.store.indexes import record_cumsum, record_sum
from pretrainer.tasks.base import Cases, TextTask, record_ids
from pretrainer.tasks.metrics import answer_scores
from pretrainer.tasks.prediction_files import Prediction, json_by_id

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


def _windows(question: Any, passage: Any, room: int, max_stride: int) -> tuple[Any, Any, Any]:
    """Return the windows' size, stride and number, given question and passage lengths."""
    size = np.maximum(room - question, np.minimum(passage, room // 2))
    stride = np.clip(size * 3 // 4, 1, max_stride)
    return size, stride, 1 + -(-np.maximum(passage - size, 0) // stride)


def _window_counts(dataset: Any, rows: np.ndarray, room: int, max_stride: int) -> np.ndarray:
    return _windows(dataset.lengths(rows, 0), dataset.lengths(rows, 1), room, max_stride)[2]


def _is_windowed(dataset: Any, rows: np.ndarray, room: int, max_stride: int) -> np.ndarray:
    return _window_counts(dataset, rows, room, max_stride) > 1


def _has_truncated_question(
    dataset: Any, rows: np.ndarray, room: int, max_stride: int
) -> np.ndarray:
    questions = dataset.lengths(rows, 0)
    return questions + _windows(questions, dataset.lengths(rows, 1), room, max_stride)[0] > room


def _has_long_answer(dataset: Any, rows: np.ndarray, max_length: int) -> np.ndarray:
    spans = (dataset.facts(row).get("span", (0, 0)) for row in rows.tolist())
    return np.array([last - first >= max_length for first, last in spans])


class ExtractiveQa(TextTask):
    """Predicts the answer's start and end. A long passage is read in overlapping windows.

    In a window that lacks the answer, both labels point at the row's first token.
    """

    class Options(Section):
        doc_stride: Count = 128
        """The maximum number of tokens between the starts of two windows."""
        max_answer_length: Count = 64
        """The maximum number of tokens in an answer."""

    layout = "spans"
    heads = ("span",)
    metric_names = ("em_f1", "exact_match", "f1")

    def source(self, records: Any) -> Any:
        settings = self.pair_room, self.options.doc_stride
        return Cases(records, record_cumsum(records, _window_counts, *settings))

    def data_warnings(self, dataset: Any) -> list[str]:
        count = record_sum(dataset, _has_long_answer, self.options.max_answer_length)
        if not count:
            return []
        return [
            f"{count:,} answer(s) of {dataset.name} are longer than objective.max_answer_length."
        ]

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        settings = self.pair_room, self.options.doc_stride
        return {
            "windowed": record_sum(dataset, _is_windowed, *settings),
            "truncated": record_sum(dataset, _has_truncated_question, *settings),
        }

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        (question, passage), facts, window = source[index]
        windows = _windows(len(question), len(passage), self.pair_room, self.options.doc_stride)
        size, stride, count = map(int, windows)
        offset = window * stride
        shown = passage[offset : offset + size]
        row = self.framed_pair(question[: self.pair_room - size], shown)
        passage_start = len(row["inputs"]) - len(self.special_template.after) - len(shown)
        first, last = np.subtract(facts.get("span", (-1, -1)), offset)
        # If no later window holds more of the answer, label the part that this window has.
        is_best_window = first < stride or window == count - 1
        if is_best_window and 0 <= first < len(shown):
            last = min(last, len(shown) - 1)
        has_answer = first >= 0 and last < len(shown)
        start, end = (passage_start + first, passage_start + last) if has_answer else (0, 0)
        window_info = {"passage_start": passage_start, "size": len(shown), "offset": offset}
        return row | {"start": start, "end": end} | window_info

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["start"]})

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        from pretrainer.models.model import sequence_batch

        logits = super().logits(model, batch)
        real = sequence_batch(batch).token_mask
        return logits if real is None else logits.masked_fill(~real[..., None], -np.inf)

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from pretrainer.nn.loss import cross_entropy_score

        start = cross_entropy_score(logits[..., 0], batch["start"])
        end = cross_entropy_score(logits[..., 1], batch["end"])
        return {"loss": (start.loss + end.loss) / 2, "acc": (start.correct + end.correct) / 2}

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        """Return each window's best span, as its score and its first and last passage token."""
        spans = []
        columns = (batch[key].tolist() for key in ("passage_start", "size", "offset"))
        for row, passage_start, size, offset in zip(logits, *columns, strict=True):
            starts, ends = row[passage_start : passage_start + size].T
            scores = starts[:, None] + ends
            allowed = scores.new_ones(size, size).triu().tril(self.options.max_answer_length - 1)
            best = scores.masked_fill(allowed == 0, -np.inf).flatten()
            first, last = divmod(int(best.argmax()), size) if size else (0, -1)
            spans.append([float(best.max()) if size else 0.0, offset + first, offset + last])
        return spans

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = []
        for facts, windows in source.by_record(outputs):
            _, first, last = max(windows)
            passage = facts["passage"]
            offsets = self.tokenizer.encode_with_offsets(passage)[1]
            start, stop = (offsets[first][0], offsets[last][1]) if offsets else (0, 0)
            start = stop - len(passage[start:stop].lstrip())
            prediction = {"answer": passage[start:stop].rstrip(), "start": start}
            predictions.append(record_ids(facts) | prediction | {"truth": facts.get("answers")})
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        scores = [
            answer_scores(prediction["answer"], prediction["truth"]) for prediction in predictions
        ]
        exact, f1 = np.mean(scores, 0).tolist()
        return {"em_f1": (exact + f1) / 2, "exact_match": exact, "f1": f1}

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        return prediction["answer"], prediction["truth"][0]

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return json_by_id(predictions, "answer")
