"""A number for a text or a pair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.tasks.base import Answer, about, sampled
from pretrainer.tasks.classifier import OnTexts, Pairs
from pretrainer.tasks.metrics import correlations

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


class Regression(OnTexts):
    Options = Pairs
    layout = "scores"
    heads = ("cls",)
    dual_encoder = True
    measures = ("spearman", "pearson")

    @property
    def labels(self) -> tuple[str, ...]:
        return ("score",)

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), problem="regression")

    def first_bias(self, records: Sequence[Any]) -> np.ndarray:
        scores = [[facts["score"]] for facts in sampled(records)]
        return np.mean(scores, 0)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        return self.texts(case) | {"score": float(case.facts.get("score", 0))}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["score"]})

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        return {"loss": (logits[:, 0] - batch["score"]).square().sum()}

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            about(facts) | {"label": own[0][0], "truth": facts.get("score")}
            for facts, own in source.by_record(outputs)
        ]

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        return correlations(*([answer[key] for answer in answers] for key in ("label", "truth")))

    def merged(self, answers: Sequence[Answer]) -> Answer:
        return answers[0] | {"label": float(np.mean([answer["label"] for answer in answers]))}
