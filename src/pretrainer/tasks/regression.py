"""Regression on a text or a pair, with a mean squared error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.objectives.traits import Requirements
from pretrainer.tasks.base import record_ids, sample_facts
from pretrainer.tasks.classifier import PairOptions, TextOrPairTask
from pretrainer.tasks.metrics import correlations
from pretrainer.tasks.prediction_files import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


class Regression(TextOrPairTask):
    Options = PairOptions
    layout = "scores"
    heads = ("cls",)
    requirements = Requirements(dual_encoder=True)
    metric_names = ("spearman", "pearson")

    @property
    def labels(self) -> tuple[str, ...]:
        return ("score",)

    def model_requirements(self, name: str) -> ModelRequirements:
        return replace(super().model_requirements(name), problem="regression")

    def initial_head_bias(self, datasets: Sequence[Any]) -> np.ndarray:
        scores = [[facts["score"]] for facts in sample_facts(datasets)]
        return np.mean(scores, 0)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        return self.model_inputs(case) | {"score": float(case.facts.get("score", 0))}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["score"]})

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return {"loss": (logits[:, 0] - batch["score"]).square().sum()}

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        return [
            record_ids(facts) | {"label": logits[0], "truth": facts.get("score")}
            for facts, (logits,) in source.by_record(outputs)
        ]

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return correlations(
            *([prediction[key] for prediction in predictions] for key in ("label", "truth"))
        )

    def average_predictions(self, predictions: Sequence[Prediction]) -> Prediction:
        return predictions[0] | {
            "label": float(np.mean([prediction["label"] for prediction in predictions]))
        }
