"""Tasks that assign one class to a text or a pair: `classifier`, `siamese` and `ranking`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from pretrainer.core.config import Auto, Section
from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.cls import ClassOptions, LabelledObjective
from pretrainer.objectives.traits import Requirements
from pretrainer.tasks.base import Case, Task, TextTask, record_ids
from pretrainer.tasks.metrics import class_scores
from pretrainer.tasks.prediction_files import Prediction

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.config import Layout
    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


def predict_class(labels: Sequence[Any], logits: Sequence[float]) -> Prediction:
    """Return the prediction of the most likely class, with the softmax of the logits."""
    weights = np.exp(np.subtract(logits, max(logits)))
    probs = (weights / weights.sum()).tolist()
    best = int(np.argmax(logits))
    return {"label": labels[best], "score": probs[best], "logits": list(logits), "prob": probs}


def average_classes(labels: Sequence[Any], predictions: Sequence[Prediction]) -> Prediction:
    """Average several models' probabilities for one record, and choose the class again."""
    probs = np.mean([prediction["prob"] for prediction in predictions], 0)
    return predictions[0] | predict_class(labels, np.log(probs + 1e-300).tolist())


class PairOptions(Section):
    pairs: bool | Auto = "auto"
    """Whether records have a second text. `auto` finds out from the data."""


class TextOrPairTask(TextTask):
    """A task on one text or a pair. `Options` must derive from `PairOptions`."""

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        options = super().resolve_options(options, datasets, model_labels)
        paired = any("two texts" in dataset.first_places for dataset in datasets)
        return options.replace(pairs=paired) if options.pairs == "auto" else options

    def data_warnings(self, dataset: Any) -> list[str]:
        # The location of the first record of each kind, if there is one.
        single, pair = map(dataset.first_places.get, ("one text", "two texts"))
        if single and (self.dual or (self.options.pairs is True and not pair)):
            raise UserError(
                f"{single}: the model takes two texts, and this record has one. Add the column "
                "text_b, or name the second with data.pair_field."
            )
        warnings = super().data_warnings(dataset)
        if pair and self.options.pairs is False:
            warnings.append(f"{pair}: this record has two texts, and the model was trained on one.")
        elif single and pair:
            warnings.append(f"some records have one text (first: {single}) and some two ({pair}).")
        return warnings

    def model_inputs(self, case: Case) -> dict[str, Any]:
        """Return the example's token ids: as one sequence, or as two for a dual encoder."""
        if not self.dual:
            return self.encode_row(*case.texts)
        first, second = (self.encode_row(text)["inputs"] for text in case.texts)
        return {"inputs": first, "pair_inputs": second}


class ClassificationTask(LabelledObjective, Task):
    """A task that predicts classes. `Options` must derive from `ClassOptions`."""

    metric_names: ClassVar[tuple[str, ...]] = ("acc", "macro_f1", "mcc")
    optional_columns: ClassVar[tuple[str, ...]] = ("logits", "prob")

    def label_ids(self, facts: dict[str, Any]) -> list[Any]:
        return [self.label_encoder.class_of(label) for label in facts.get("labels", ())]

    def first_label_id(self, facts: dict[str, Any]) -> int:
        """Return the record's class index, or IGNORE if the record has no label."""
        return next(iter(self.label_ids(facts)), IGNORE)

    def label_names(self, facts: dict[str, Any]) -> list[str]:
        return [self.labels[number] for number in self.label_ids(facts)]

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = []
        for facts, (logits,) in source.by_record(outputs):
            truth = next(iter(self.label_names(facts)), None)
            predictions.append(
                record_ids(facts) | predict_class(self.labels, logits) | {"truth": truth}
            )
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        predicted = [prediction["label"] for prediction in predictions]
        true = [prediction["truth"] for prediction in predictions]
        return class_scores(predicted, true, self.labels)

    def average_predictions(self, predictions: Sequence[Prediction]) -> Prediction:
        if "score" not in predictions[0]:  # a subclass whose prediction is not a single class
            return super().average_predictions(predictions)
        return average_classes(self.labels, predictions)


class Classifier(TextOrPairTask, ClassificationTask):
    class Options(ClassOptions, PairOptions):
        soft_targets: bool = False
        """Whether to also distil from a teacher's logits, in the column `logits`."""
        soft_alpha: float = Field(default=0.5, ge=0, le=1)
        """The weight of the mean squared error against the teacher's logits in the loss."""

        @model_validator(mode="after")
        def _refuse_unused_keys(self) -> Self:
            if self.soft_alpha != 0.5 and not self.soft_targets:
                raise ValueError("soft_alpha goes with soft_targets=true. Add that, or remove it.")
            return self

    layout: ClassVar[Layout] = "classes"
    requirements = Requirements(dual_encoder=True)
    unpadded_keys: ClassVar[tuple[str, ...]] = ("soft",)

    def source(self, records: Any) -> Any:
        self.class_ids(records)  # refuses unknown labels
        return super().source(records)

    def check_training_data(self, dataset: Any) -> None:
        if not self._uses_soft_targets:
            return
        expected = f"{len(self.labels)} logits"
        for description, location in dataset.first_places.items():
            if description.endswith(" logits") and description != expected:
                raise UserError(
                    f"{location}: objective.soft_targets needs {expected} in the column `logits`, "
                    f"and this record has {description}. Add them, as `predict --logits` writes "
                    "them."
                )

    @property
    def _uses_soft_targets(self) -> bool:
        return getattr(self.options, "soft_targets", False)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        example = self.model_inputs(case) | {"class": self.first_label_id(case.facts)}
        if self._uses_soft_targets and not source.held_out:
            return example | {"soft": np.array(case.facts.get("logits", ()))}
        return example

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        sums = super().loss_sums(logits, batch)
        if "soft" in batch:
            distance = (logits - batch["soft"]).square().mean(1).sum()
            sums["loss"] = sums["loss"].lerp(distance, self.options.soft_alpha)
        return sums


class Siamese(Classifier):
    """Sentence-BERT's classifier, which encodes two texts apart (Reimers and Gurevych, 2019)."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.dual = True

    def model_requirements(self, name: str) -> ModelRequirements:
        return replace(super().model_requirements(name), dual=True)


class Ranking(Classifier):
    """Classifies whether a text answers a question, and is scored by mean reciprocal rank."""

    layout = "rankings"
    metric_names = ("mrr", *Classifier.metric_names)

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        options = super().resolve_options(options, datasets, ())
        if len(options.labels) != 2:
            raise UserError("objective.labels: an answer is wrong or right. Remove this key.")
        return options

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = super().predictions(source, outputs)
        for prediction, (facts, _) in zip(predictions, source.by_record(outputs), strict=True):
            if "group" in facts:
                prediction["group"] = facts["group"]
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Add the MRR. Ties count against the model, and unanswerable questions are left out."""
        # For each question, the log-odds of its wrong and of its right answers.
        groups: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for prediction in predictions:
            log_odds = prediction["logits"][1] - prediction["logits"][0]
            groups[prediction["group"]][self.labels.index(prediction["truth"])].append(log_odds)
        ranks = [
            1 + sum(other >= max(right) for other in wrong)
            for wrong, right in groups.values()
            if right
        ]
        mrr = sum(1 / rank for rank in ranks) / max(len(ranks), 1)
        return {"mrr": mrr, "questions": len(ranks)} | super().compute_metrics(predictions)
