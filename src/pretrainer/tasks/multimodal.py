"""`vit` and `s2t` as tasks: with a task's defaults, metrics and predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.objectives.base import Objective
from pretrainer.objectives.s2t import Transcription
from pretrainer.objectives.vit import ImageClassification
from pretrainer.tasks.base import Answer, standard, tsv
from pretrainer.tasks.classifier import Classifying, chosen_class
from pretrainer.tasks.text2text import Writing

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


class ImageClassifier(ImageClassification, Classifying):
    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        return Objective.loss(self, model, batch)

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            chosen_class(self.labels, logits) | {"truth": self.labels[source[index][2]]}
            for index, logits in enumerate(outputs)
        ]

    @staticmethod
    def predictions_file(answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        return standard(answers, vectors)


class SpeechToText(Transcription, Writing):
    measures = ("wer", "cer", "acc")

    @staticmethod
    def predictions_file(answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        return tsv([answer["text"]] for answer in answers)
