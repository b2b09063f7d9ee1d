"""One class for a text or a pair: read together or apart, or ranked among a question's answers."""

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
from pretrainer.objectives.cls import Classes, Labelled
from pretrainer.tasks.base import Answer, Case, Task, TextTask, about
from pretrainer.tasks.metrics import class_scores

if TYPE_CHECKING:
    from torch import Tensor

    from pretrainer.data.config import Layout
    from pretrainer.models.base import Batch
    from pretrainer.models.requirements import ModelRequirements


def chosen_class(labels: Sequence[str], logits: Sequence[float]) -> Answer:
    weights = np.exp(np.subtract(logits, max(logits)))
    chances, best = (weights / weights.sum()).tolist(), int(np.argmax(logits))
    return {"label": labels[best], "score": chances[best], "logits": list(logits), "prob": chances}


def mean_class(labels: Sequence[Any], answers: Sequence[Answer]) -> Answer:
    chances = np.mean([answer["prob"] for answer in answers], 0)
    return answers[0] | chosen_class(labels, np.log(chances + 1e-300).tolist())


class Pairs(Section):
    pairs: bool | Auto = "auto"
    """Whether records have a second text."""


class OnTexts(TextTask):
    """Reads one text or two. Its options must be Pairs."""

    @classmethod
    def resolve(cls, options: Any, records: Sequence[Any], known: Sequence[str]) -> Any:
        options = super().resolve(options, records, known)
        paired = any("two texts" in part.firsts for part in records)
        return options.replace(pairs=paired) if options.pairs == "auto" else options

    def review(self, records: Any) -> list[str]:
        one, two = map(records.firsts.get, ("one text", "two texts"))
        if one and (self.dual or (self.options.pairs is True and not two)):
            raise UserError(
                f"{one}: the model takes two texts, and this record has one. Add the column "
                "text_b, or name the second with data.pair_field."
            )
        warnings = super().review(records)
        if two and self.options.pairs is False:
            warnings.append(f"{two}: this record has two texts, and the model was trained on one.")
        elif one and two:
            warnings.append(f"some records have one text (first: {one}) and some two ({two}).")
        return warnings

    def texts(self, case: Case) -> dict[str, Any]:
        if not self.dual:
            return self.row(*case.pieces)
        first, second = (self.row(piece)["inputs"] for piece in case.pieces)
        return {"inputs": first, "pair_inputs": second}


class Classifying(Labelled, Task):
    """Its options must be Classes."""

    measures: ClassVar[tuple[str, ...]] = ("acc", "macro_f1", "mcc")
    vectors: ClassVar[tuple[str, ...]] = ("logits", "prob")

    def numbers(self, facts: dict[str, Any]) -> list[Any]:
        return [self.numbering.class_of(label) for label in facts.get("labels", ())]

    def names(self, facts: dict[str, Any]) -> list[str]:
        return [self.labels[number] for number in self.numbers(facts)]

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        return [
            about(facts)
            | chosen_class(self.labels, own[0])
            | {"truth": [*self.names(facts), None][0]}
            for facts, own in source.by_record(outputs)
        ]

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        given, true = ([answer[key] for answer in answers] for key in ("label", "truth"))
        return class_scores(given, true, self.labels)

    def merged(self, answers: Sequence[Answer]) -> Answer:
        if "score" not in answers[0]:  # then it is not one class that was chosen
            return super().merged(answers)
        return mean_class(self.labels, answers)


class Classifier(OnTexts, Classifying):
    class Options(Classes, Pairs):
        soft_targets: bool = False
        """Also learn from the column `logits`."""
        soft_alpha: float = Field(default=0.5, ge=0, le=1)
        """This share of the loss is then the squared error against that column."""

        @model_validator(mode="after")
        def _nothing_ignored(self) -> Self:
            if self.soft_alpha != 0.5 and not self.soft_targets:
                raise ValueError("soft_alpha goes with soft_targets=true. Add that, or remove it.")
            return self

    layout: ClassVar[Layout] = "classes"
    dual_encoder = True
    stacked: ClassVar[tuple[str, ...]] = ("soft",)

    def source(self, records: Any) -> Any:
        self.classes(records)
        return super().source(records)

    def check(self, records: Any) -> None:
        wanted = f"{len(self.labels)} logits"
        for kind, place in records.firsts.items() if self._softens else ():
            if kind.endswith(" logits") and kind != wanted:
                raise UserError(
                    f"{place}: objective.soft_targets needs {wanted} in the column `logits`, and "
                    f"this record has {kind}. Add them, as `predict --logits` writes them."
                )

    @property
    def _softens(self) -> bool:
        return getattr(self.options, "soft_targets", False)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        example = self.texts(case) | {"class": [*self.numbers(case.facts), IGNORE][0]}
        soft = self._softens and not source.held_out
        return example | {"soft": np.array(case.facts.get("logits", ()))} if soft else example

    def sums(self, logits: Any, batch: Batch) -> dict[str, Tensor]:
        sums = super().sums(logits, batch)
        if "soft" in batch:
            distance = (logits - batch["soft"]).square().mean(1).sum()
            sums["loss"] = sums["loss"].lerp(distance, self.options.soft_alpha)
        return sums


class Siamese(Classifier):
    """Sentence-BERT's classifier (Reimers and Gurevych, 2019)."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.dual = True

    def needs(self, name: str) -> ModelRequirements:
        return replace(super().needs(name), dual=True)


class Ranking(Classifier):
    """Whether a text answers a question, judged by where it puts the first right one."""

    layout = "rankings"
    measures = ("mrr", *Classifier.measures)

    @classmethod
    def resolve(cls, options: Any, records: Sequence[Any], known: Sequence[str]) -> Any:
        options = super().resolve(options, records, ())
        if len(options.labels) != 2:
            raise UserError("objective.labels: an answer is wrong or right. Remove this key.")
        return options

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        found = zip(super().answers(source, outputs), source.by_record(outputs), strict=True)
        return [x | {"group": facts["group"]} if "group" in facts else x for x, (facts, _) in found]

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """A tie counts against the model, and a question with no right answer is left out."""
        groups: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for answer in answers:
            odds = answer["logits"][1] - answer["logits"][0]
            groups[answer["group"]][self.labels.index(answer["truth"])].append(odds)
        ranks = [
            1 + sum(x >= max(right) for x in wrong) for wrong, right in groups.values() if right
        ]
        mean = sum(1 / rank for rank in ranks) / max(len(ranks), 1)
        return {"mrr": mean, "questions": len(ranks)} | super().measure(answers)
