"""Choosing among a question's answers, or among the candidates for a blank."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.config import Layout
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.tabular import fitted
from pretrainer.tasks.base import Answer, Case, SeveralRows, about
from pretrainer.tasks.classifier import chosen_class, mean_class
from pretrainer.tasks.extractive_qa import by_id

if TYPE_CHECKING:
    from pretrainer.models.base import Batch, ModelBase


class MultipleChoice(SeveralRows):
    """Each choice is read with its question, and gets a logit. Any number of them compete."""

    class Options(Section):
        choices: Count | Auto = "auto"
        """The most choices that a training record has."""

    layout: ClassVar[Layout] = "choices"
    heads = ("choice",)
    measures = ("acc",)
    vectors: ClassVar[tuple[str, ...]] = ("logits", "prob")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rows = value_or(self.options.choices, 1)

    @classmethod
    def resolve(cls, options: Any, records: Sequence[Any], known: Sequence[str]) -> Any:
        kinds = (kind for part in records for kind in part.firsts if kind.endswith(" choices"))
        return options.replace(choices=max(int(kind.split()[0]) for kind in kinds))

    def texts(self, case: Case, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        question, *passage = case.pieces[case.facts["choices"] :]
        if not passage:
            return question, choice
        return concat_ids(choice, self.frame.between, question), passage[0]

    def _is_cut(self, case: Case) -> bool:
        longest = max(case.pieces[: case.facts["choices"]], key=len)
        return sum(map(len, self.texts(case, longest))) > self.pair_room

    def truncation_counts(self, records: Any) -> dict[str, int]:
        source, totals = self.source(records), np.diff(records.texts.offsets[records.documents])
        long = np.flatnonzero(totals[records.rows] > self.pair_room - len(self.frame.between))
        return {"truncated": sum(self._is_cut(source[index]) for index in long)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        rows = [self.row(*self.texts(case, x)) for x in case.pieces[: case.facts["choices"]]]
        correct = case.facts.get("correct")
        return self.end_to_end(rows) | {"class": IGNORE if correct is None else correct}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        logits = super().logits(model, batch).view_as(batch["sizes"])
        return logits.masked_fill(batch["sizes"] == 0, -np.inf)

    def outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return [[x for x in row if x != -np.inf] for row in logits.tolist()]

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        numbers: Any = range(10**6)
        return [
            about(facts) | chosen_class(numbers, own[0]) | {"truth": facts.get("correct")}
            for facts, own in source.by_record(outputs)
        ]

    def merged(self, answers: Sequence[Answer]) -> Answer:
        if self.layout != "choices":  # blanks are filled together
            return super().merged(answers)
        return mean_class(range(len(answers[0]["prob"])), answers)

    def measure(self, answers: Sequence[Answer]) -> dict[str, Any]:
        return {"acc": float(np.mean([x["label"] == x["truth"] for x in answers]))}

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        rows = (
            {"id": answer.get("id", number)} | {key: answer[key] for key in ("label", *vectors)}
            for number, answer in enumerate(answers)
        )
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Cloze(MultipleChoice):
    """Reads a candidate, and then the text on each side of its blank. Other blanks are masked."""

    layout = "blanks"
    special_tokens = ("eos", "mask")
    vectors = ()

    def _sides(self, case: Case) -> list[np.ndarray]:
        parts, mask = case.pieces[case.facts["choices"] :], [self.tokenizer.special["mask"]]
        sides = parts[: case.facts["blank"] + 1], parts[case.facts["blank"] + 1 :]
        return [concat_ids(*(concat_ids(mask, part) for part in side))[1:] for side in sides]

    def _room(self, choice: np.ndarray) -> int:
        return max(0, self.pair_room - len(choice) - len(self.frame.between))

    def _is_cut(self, case: Case) -> bool:
        longest = max(case.pieces[: case.facts["choices"]], key=len)
        return sum(map(len, self._sides(case))) > self._room(longest)

    def texts(self, case: Case, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, right = self._sides(case)
        before, after = fitted(len(left), len(right), self._room(choice))
        return choice, concat_ids(left[len(left) - before :], self.frame.between, right[:after])

    def answers(self, source: Any, outputs: Sequence[Any]) -> list[Answer]:
        """The likeliest pairs are settled first, and a record uses each candidate once."""
        answers, records = super().answers(source, outputs), defaultdict(list)
        for answer in answers:
            records[answer["source"]].append(answer)
        for blanks in records.values():
            offers = [(p, n, c) for n, x in enumerate(blanks) for c, p in enumerate(x["prob"])]
            taken: dict[int, int] = {}
            for chance, number, candidate in sorted(offers, reverse=True):
                if number not in taken and candidate not in taken.values():
                    taken[number] = candidate
                    blanks[number] |= {"label": candidate, "score": chance}
        return answers

    def written(self, answers: Sequence[Answer], vectors: Sequence[str]) -> str:
        return by_id(answers, "label")
