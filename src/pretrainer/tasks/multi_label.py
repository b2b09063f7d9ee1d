"""Multi-label classification of a text or a pair, with a sigmoid for each class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.objectives.cls import ClassOptions
from pretrainer.tasks.base import record_ids, sample_facts
from pretrainer.tasks.classifier import Classifier, PairOptions
from pretrainer.tasks.metrics import set_scores
from pretrainer.tasks.prediction_files import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


class MultiLabel(Classifier):
    class Options(ClassOptions, PairOptions):  # type: ignore[override]
        threshold: float = Field(default=0.5, gt=0, lt=1)
        """The probability above which a label is predicted."""

    layout = "class_sets"
    metric_names = ("f1", "acc", "macro_f1", "precision", "recall")
    unpadded_keys = ("multi_hot",)

    def model_requirements(self, name: str) -> ModelRequirements:
        return replace(super().model_requirements(name), problem="multi_label")

    def initial_head_bias(self, datasets: Sequence[Any]) -> np.ndarray:
        """Return each label's log-odds in the training data, with add-one smoothing."""
        label_sets = [set(self.label_ids(facts)) for facts in sample_facts(datasets)]
        frequencies = np.bincount(
            [n for label_ids in label_sets for n in label_ids], minlength=len(self.labels)
        )
        return np.log((frequencies + 1) / (len(label_sets) - frequencies + 1))

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        multi_hot = np.zeros(len(self.labels))
        multi_hot[self.label_ids(case.facts)] = 1
        return self.model_inputs(case) | {"multi_hot": multi_hot}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["multi_hot"]})

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

        correct = (logits.sigmoid() > self.options.threshold) == (batch["multi_hot"] > 0)
        loss = cross_entropy(logits, batch["multi_hot"], reduction="sum") / logits.shape[1]
        return {"loss": loss, "acc": correct.all(1).sum().float()}

    def _threshold(self, logits: Any) -> Prediction:
        probs = (1 + np.tanh(np.divide(logits, 2))) / 2  # a sigmoid that cannot overflow
        labels = [self.labels[n] for n in np.flatnonzero(probs > self.options.threshold)]
        return {
            "label": ",".join(labels),
            "labels": labels,
            "logits": logits,
            "prob": probs.tolist(),
        }

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        return [
            record_ids(facts) | self._threshold(logits) | {"truth": self.label_names(facts)}
            for facts, (logits,) in source.by_record(outputs)
        ]

    def average_predictions(self, predictions: Sequence[Prediction]) -> Prediction:
        probs = np.mean([prediction["prob"] for prediction in predictions], 0).clip(
            1e-15, 1 - 1e-15
        )
        return predictions[0] | self._threshold(np.log(probs / (1 - probs)).tolist())

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        predicted, true = (
            [(n, label) for n, prediction in enumerate(predictions) for label in prediction[key]]
            for key in ("labels", "truth")
        )
        exact = np.mean(
            [set(prediction["labels"]) == set(prediction["truth"]) for prediction in predictions]
        )
        return {"acc": float(exact)} | set_scores(predicted, true)

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        return prediction["label"], ",".join(prediction["truth"])
