"""Generating a text from a text or a pair, with an encoder-decoder."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.config import Auto, Count, value_or
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.data.store.indexes import cached_value, record_sum, row_blocks
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.lengths import pair_lengths
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.tasks.base import Task, is_too_long, record_ids
from pretrainer.tasks.classifier import PairOptions, TextOrPairTask
from pretrainer.tasks.prediction_files import Prediction
from pretrainer.tokenization.word_boundaries import CHINESE

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


class GenerationTask(Task):
    """A task that is trained on the decoder's loss, and predicts by generating text."""

    decoder = True
    defaults = replace(Task.defaults, pretrained_lr_factor=1.0)

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        """Return the loss sums. Predictions come from generation, so no logits are needed."""
        return Objective.loss(self, model, batch)

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return logits

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return [None] * len(batch["inputs"])

    def counts(self, batch: Arrays) -> dict[str, int]:
        return Objective.counts(self, batch)


def _has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def _longest_target(dataset: Any) -> int:
    """Return the length of the longest target in the corpus, even if `dataset` is a part of it."""
    blocks = row_blocks(len(dataset.pairs))
    return max((int(pair_lengths(dataset, rows).max()) for rows in blocks), default=0)


def _is_truncated(
    dataset: Any, rows: np.ndarray, room: int, separator: int, target_room: int
) -> np.ndarray:
    truncated = is_too_long(dataset, rows, room, separator)
    if dataset.answered:
        truncated |= dataset.target_lengths(rows) > target_room
    return truncated


class TextToText(TextOrPairTask, GenerationTask):
    class Options(PairOptions, SmoothingOptions):
        target_len: Count | Auto = "auto"
        """The maximum number of tokens in a target. `auto` is `data.seq_len`."""

    layout = "rewrites"
    family = "t5"
    epochs = 10
    mask = "fully_visible"

    def reported_metrics(self, datasets: Sequence[Any]) -> tuple[str, ...]:
        if _has_sacrebleu():
            return ("exact_match", "bleu", "chrf", "acc", "loss")
        return ("exact_match", "acc", "loss")

    def max_lengths(self) -> dict[str, int]:
        return {
            "inputs": self.seq_len,
            "decoder_inputs": value_or(self.options.target_len, self.seq_len),
        }

    def max_new_tokens(self, dataset: Any) -> int:
        """Return the limit on generated tokens.

        With references, it is about twice the longest one, in case the model never stops.
        """
        by_references = 8 + 2 * cached_value(dataset, _longest_target)
        start_ids = self.processor.output_tokenizer.decoder_start_ids
        limit = self.max_lengths()["decoder_inputs"] - len(start_ids) + 1
        return max(1, min(by_references, limit) if dataset.answered else limit)

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        separator = len(self.special_template.between)
        num_special = len(self.source_to_target([], [])["labels"])
        target_room = self.max_lengths()["decoder_inputs"] - num_special
        return {"truncated": record_sum(dataset, _is_truncated, self.room, separator, target_room)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        example = self.source_to_target([], source.dataset.target(index))
        limit = self.max_lengths()["decoder_inputs"]
        # A truncated target loses its EOS token, which would teach the model to stop early.
        target = {key: example[key][:limit] for key in ("decoder_inputs", "labels")}
        return target | {"inputs": self.model_inputs(source[index])["inputs"]}

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        return [
            record_ids(facts) | {"label": text, "truth": facts.get("target")}
            for facts, (text,) in source.by_record(outputs)
        ]

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Return the exact match, and BLEU and chrF if `sacrebleu` is installed.

        The exact match ignores spaces. All three ignore case if the tokenizer is uncased.
        """
        tokenizer = self.processor.output_tokenizer
        normalize = str.lower if tokenizer.encode("A") == tokenizer.encode("a") else str
        predicted, true = (
            [normalize(prediction[key]) for prediction in predictions] for key in ("label", "truth")
        )
        same = [
            "".join(a.split()) == "".join(b.split()) for a, b in zip(predicted, true, strict=True)
        ]
        scores = {"exact_match": float(np.mean(same))}
        if _has_sacrebleu():
            import sacrebleu

            is_chinese = 2 * sum(bool(CHINESE.search(text)) for text in true) > len(true)
            tokenize = "zh" if is_chinese else "13a"
            scores["bleu"] = sacrebleu.corpus_bleu(
                predicted, [true], tokenize=tokenize, force=True
            ).score
            scores["chrf"] = sacrebleu.corpus_chrf(predicted, [true]).score
        return scores
