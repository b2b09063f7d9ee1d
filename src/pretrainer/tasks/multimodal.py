"""The objectives `vit` and `s2t` as tasks, with a task's defaults, metrics and predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.objectives.base import Objective
from pretrainer.objectives.s2t import Transcription
from pretrainer.objectives.vit import ImageClassification
from pretrainer.tasks.classifier import ClassificationTask, predict_class
from pretrainer.tasks.prediction_files import Prediction, label_tsv, tsv
from pretrainer.tasks.text2text import GenerationTask

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch, ModelBase


class ImageClassifier(ImageClassification, ClassificationTask):
    def loss(self, model: ModelBase, batch: Batch) -> dict[str, Tensor]:
        return Objective.loss(self, model, batch)

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        return [
            predict_class(self.labels, logits) | {"truth": self.labels[source[index][2]]}
            for index, logits in enumerate(outputs)
        ]

    @staticmethod
    def predictions_file(predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return label_tsv(predictions, columns)


class SpeechToText(Transcription, GenerationTask):
    metric_names = ("wer", "cer", "acc")

    @staticmethod
    def predictions_file(predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return tsv([prediction["text"]] for prediction in predictions)
