"""Any number of classes for a text or a pair, each decided by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.objectives.cls import Classes
from pretrainer.tasks.base import Answer, about, sampled
from pretrainer.tasks.classifier import Classifier, Pairs
from pretrainer.tasks.metrics import set_scores

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


class MultiLabel(Classifier):
    class Options(Classes, Pairs):  # type: ignore[override]
        threshold: float = Field(default=0.5, gt=0, lt=1)
        """The least probability of a label that is given."""

    layout = "class_sets"
    measures = ("f1", "acc", "macro_f1", "precision", "recall")
    stacked = ("marks",)

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), problem="multi_label")

    def first_bias(self, records: Sequence[Any]) -> np.ndarray:
        """Each label's log odds, counting one more record with it and one without."""
        sets = [set(self.numbers(facts)) for facts in sampled(records)]
        given = np.bincount([n for own in sets for n in own], minlength=len(self.labels))
        return np.log((given + 1) / (len(sets) - given + 1))

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case, marks = source[index], np.zeros(len(self.labels))
        marks[self.numbers(case.facts)] = 1
        return self.texts(case) | {"marks": marks}

    def counts(self, batch: Arrays) -> dict[str, int]:
        return super().counts(batch | {"class": batch["marks"]})

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

        right = (logits.sigmoid() > self.options.threshold) == (batch["marks"] > 0)
        loss = cross_entropy(logits, batch["marks"], reduction="sum") / logits.shape[1]
        return {"loss": loss, "acc": right.all(1).sum().float()}

    def _decided(self, logits: Any) -> Answer:
        chances = (1 + np.tanh(np.divide(logits, 2))) / 2
        labels = [self.labels[n] for n in np.flatnonzero(chances > self.options.threshold)]
        return {
            "label": ",".join(labels),
            "labels": labels,
            "logits": logits,
            "prob": chances.tolist(),
        }

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            about(facts) | self._decided(logits) | {"truth": self.names(facts)}
            for facts, (logits,) in source.by_record(outputs)
        ]

    def merged(self, answers: Sequence[Answer]) -> Answer:
        chances = np.mean([answer["prob"] for answer in answers], 0).clip(1e-15, 1 - 1e-15)
        return answers[0] | self._decided(np.log(chances / (1 - chances)).tolist())

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        given, true = (
            [(n, label) for n, answer in enumerate(answers) for label in answer[key]]
            for key in ("labels", "truth")
        )
        exact = np.mean([set(answer["labels"]) == set(answer["truth"]) for answer in answers])
        return {"acc": float(exact)} | set_scores(given, true)

    def said(self, answer: Answer) -> tuple[Any, Any]:
        return answer["label"], ",".join(answer["truth"])
