"""Several classifiers on one encoder. Each entry of `data.train` is a task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrainer.core.config import Auto, Section
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.splits import task_name
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.cls import LabelEncoder, infer_labels
from pretrainer.tasks.base import TextTask, record_ids
from pretrainer.tasks.classifier import predict_class
from pretrainer.tasks.prediction_files import Prediction, tsv

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements

TASKS_KEY = "objective.tasks"


class OneTask(Section):
    name: str
    """The name of the task."""
    labels: tuple[str, ...]
    """The class names of the task."""


class MultiTask(TextTask):
    """One head holds the classes of all tasks. An example's softmax covers only its own task."""

    class Options(Section):
        tasks: tuple[OneTask, ...] | Auto = "auto"
        """The tasks, each with its classes. `auto` takes them from the entries of `data.train`."""

    layout = "classes"
    heads = ("cls",)
    optional_columns = ("logits", "prob")

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        if options.tasks != "auto":
            return options
        tasks = []
        for name in dict.fromkeys(task_name(dataset.name) for dataset in datasets):
            of_task = [dataset for dataset in datasets if task_name(dataset.name) == name]
            tasks.append(OneTask(name=name, labels=infer_labels(of_task, (), None, TASKS_KEY)))
        if len(tasks) < 2:
            raise UserError(
                f"data.train: all of it is the one task {tasks[0].name!r}. Give each task a folder "
                "with its train and dev files, as in 'data.train=[reviews, topics]'."
            )
        return options.replace(tasks=tuple(tasks))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"{task.name}/{label}" for task in self.options.tasks for label in task.labels)

    @property
    def _edges(self) -> list[int]:
        """The index in the head at which each task's classes start, followed by the total."""
        return [0, *accumulate(len(task.labels) for task in self.options.tasks)]

    def model_requirements(self, name: str) -> ModelRequirements:
        groups = tuple(np.diff(self._edges).tolist())
        return replace(super().model_requirements(name), groups=groups)

    def reported_metrics(self, datasets: Sequence[Any]) -> tuple[str, ...]:
        per_task = dict.fromkeys(f"acc_{task_name(dataset.name)}" for dataset in datasets)
        return ("acc", *per_task, "loss")

    def source(self, records: Any) -> Any:
        source = super().source(records)
        names = [task.name for task in self.options.tasks]
        source.task = None
        if records.answered:
            if (name := task_name(records.name)) not in names:
                raise UserError(
                    f"{records.name} is of the task {name!r}, by its name, and the model has "
                    f"{names}. Put it in a folder that is named for one of those."
                )
            source.task = names.index(name)
            source.label_encoder = LabelEncoder(self.options.tasks[source.task].labels)
            source.label_encoder.classes_of(records, TASKS_KEY)
        return source

    def _truth(self, source: Any, facts: dict[str, Any]) -> Any:
        return source.label_encoder.class_of(facts["labels"][0])

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        task = source.task or 0
        start, stop = self._edges[task : task + 2]
        label = IGNORE if source.task is None else start + self._truth(source, case.facts)
        return self.encode_row(*case.texts) | {"class": label, "start": start, "stop": stop}

    def loss_sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        import torch

        columns = torch.arange(logits.shape[1], device=logits.device)
        in_task = (batch["start"][:, None] <= columns) & (columns < batch["stop"][:, None])
        return super().loss_sums(logits.masked_fill(~in_task, -torch.inf), batch)

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        tasks = self.options.tasks
        edges = self._edges
        predictions = []
        for facts, (logits,) in source.by_record(outputs):
            by_task = {
                task.name: predict_class(task.labels, logits[edges[n] : edges[n + 1]])
                for n, task in enumerate(tasks)
            }
            label = "|".join(result["label"] for result in by_task.values())
            prediction = record_ids(facts) | {"label": label}
            if source.task is not None:
                task = tasks[source.task]
                prediction["truth"] = task.name, task.labels[self._truth(source, facts)]
            predictions.append(prediction | {"tasks": by_task})
        return predictions

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Return each task's accuracy, and their unweighted mean as `acc`."""
        hits: dict[str, list[bool]] = {}
        for prediction in predictions:
            predicted, truth = self.format_sample(prediction)
            hits.setdefault(f"acc_{prediction['truth'][0]}", []).append(predicted == truth)
        by_task = {name: float(np.mean(task_hits)) for name, task_hits in hits.items()}
        return {"acc": float(np.mean(list(by_task.values())))} | by_task

    def format_sample(self, prediction: Prediction) -> tuple[Any, Any]:
        name, truth = prediction["truth"]
        return prediction["tasks"][name]["label"], truth

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        def cell(prediction: Prediction, key: str) -> str:
            per_task = (result[key] for result in prediction["tasks"].values())
            return "|".join(" ".join(f"{value:.4f}" for value in values) for values in per_task)

        rows = (
            [prediction["label"], *(cell(prediction, key) for key in columns)]
            for prediction in predictions
        )
        return tsv([["label", *columns], *rows])
