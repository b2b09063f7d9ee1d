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
from pretrainer.objectives.cls import Numbering, labels_in
from pretrainer.tasks.base import Answer, TextTask, about, tsv
from pretrainer.tasks.classifier import chosen_class

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements

TASKS_KEY = "objective.tasks"


class OneTask(Section):
    name: str
    """The task's name."""
    labels: tuple[str, ...]
    """Its classes."""


class MultiTask(TextTask):
    class Options(Section):
        tasks: tuple[OneTask, ...] | Auto = "auto"
        """Each task's classes. `auto` takes them from the entries of `data.train`."""

    layout = "classes"
    heads = ("cls",)
    vectors = ("logits", "prob")

    @classmethod
    def resolve(cls, options: Any, records: Sequence[Any], known: Sequence[str]) -> Any:
        if options.tasks != "auto":
            return options
        tasks = []
        for name in dict.fromkeys(task_name(part.name) for part in records):
            own = [part for part in records if task_name(part.name) == name]
            tasks.append(OneTask(name=name, labels=labels_in(own, (), None, TASKS_KEY)))
        if len(tasks) < 2:
            raise UserError(
                f"data.train: all of it is the one task {tasks[0].name!r}. Give each task a folder "
                "with its train and dev files, as in 'data.train=[reviews, topics]'."
            )
        return options.replace(tasks=tuple(tasks))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"{task.name}/{x}" for task in self.options.tasks for x in task.labels)

    @property
    def _edges(self) -> list[int]:
        return [0, *accumulate(len(task.labels) for task in self.options.tasks)]

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), groups=tuple(np.diff(self._edges).tolist()))

    def measured(self, parts: Sequence[Any]) -> tuple[str, ...]:
        return ("acc", *dict.fromkeys(f"acc_{task_name(part.name)}" for part in parts), "loss")

    def source(self, records: Any) -> Any:
        source, names = super().source(records), [task.name for task in self.options.tasks]
        source.task = None
        if records.answered:
            if (name := task_name(records.name)) not in names:
                raise UserError(
                    f"{records.name} is of the task {name!r}, by its name, and the model has "
                    f"{names}. Put it in a folder that is named for one of those."
                )
            source.task = names.index(name)
            source.numbering = Numbering(self.options.tasks[source.task].labels)
            source.numbering.classes_of(records, TASKS_KEY)
        return source

    def _truth(self, source: Any, facts: dict[str, Any]) -> Any:
        return source.numbering.class_of(facts["labels"][0])

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case, task = source[index], source.task or 0
        start, stop = self._edges[task : task + 2]
        label = IGNORE if source.task is None else start + self._truth(source, case.facts)
        return self.row(*case.pieces) | {"class": label, "start": start, "stop": stop}

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        import torch

        columns = torch.arange(logits.shape[1], device=logits.device)
        own = (batch["start"][:, None] <= columns) & (columns < batch["stop"][:, None])
        return super().sums(logits.masked_fill(~own, -torch.inf), batch)

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        tasks, edges, found = self.options.tasks, self._edges, []
        for facts, (logits,) in source.by_record(outputs):
            each = {
                task.name: chosen_class(task.labels, logits[edges[n] : edges[n + 1]])
                for n, task in enumerate(tasks)
            }
            answer = about(facts) | {"label": "|".join(x["label"] for x in each.values())}
            if source.task is not None:
                task = tasks[source.task]
                answer["truth"] = task.name, task.labels[self._truth(source, facts)]
            found.append(answer | {"tasks": each})
        return found

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """`acc` weighs the tasks alike."""
        hits: dict[str, list[bool]] = {}
        for answer in answers:
            hits.setdefault(f"acc_{answer['truth'][0]}", []).append(len({*self.said(answer)}) == 1)
        each = {name: float(np.mean(own)) for name, own in hits.items()}
        return {"acc": float(np.mean(list(each.values())))} | each

    def said(self, answer: Answer) -> tuple[Any, Any]:
        name, truth = answer["truth"]
        return answer["tasks"][name]["label"], truth

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        def cell(answer: Answer, key: str) -> str:
            return "|".join(
                " ".join(f"{x:.4f}" for x in own[key]) for own in answer["tasks"].values()
            )

        rows = ([answer["label"], *(cell(answer, key) for key in vectors)] for answer in answers)
        return tsv([["label", *vectors], *rows])
