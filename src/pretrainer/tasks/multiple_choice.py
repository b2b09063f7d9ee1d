"""Multiple-choice questions, and cloze tests with candidates for each blank."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pretrainer.core.config import Auto, Count, Section, value_or
from pretrainer.data.config import Layout
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.indexes import record_sum
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.lengths import truncated_pair_lengths
from pretrainer.tasks.base import Case, Cases, MultiRowTask, record_ids
from pretrainer.tasks.classifier import average_classes, predict_class
from pretrainer.tasks.prediction_files import Prediction, json_by_id

if TYPE_CHECKING:
    from pretrainer.models.base import Batch, ModelBase


class MultipleChoice(MultiRowTask):
    """Scores each choice together with its question, and takes a softmax over the choices.

    Records may have different numbers of choices.
    """

    class Options(Section):
        choices: Count | Auto = "auto"
        """The largest number of choices in a training record."""

    layout: ClassVar[Layout] = "choices"
    heads = ("choice",)
    metric_names = ("acc",)
    optional_columns: ClassVar[tuple[str, ...]] = ("logits", "prob")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rows_per_example = value_or(self.options.choices, 1)

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        # Each description is a text such as "4 choices".
        descriptions = (text for dataset in datasets for text in dataset.first_places)
        counts = (int(text.split()[0]) for text in descriptions if text.endswith(" choices"))
        return options.replace(choices=max(counts))

    def model_inputs(self, case: Case, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pair of texts from which one choice is scored."""
        question, *passage = case.texts[case.facts["choices"] :]
        if not passage:
            return question, choice
        return concat_ids(choice, self.special_template.between, question), passage[0]

    def _is_truncated(self, case: Case) -> bool:
        longest = max(case.texts[: case.facts["choices"]], key=len)
        return sum(map(len, self.model_inputs(case, longest))) > self.pair_room

    def _are_truncated(
        self, dataset: Any, rows: np.ndarray, pair_room: int, separator: int
    ) -> np.ndarray:
        source = Cases(dataset)
        long = rows[dataset.total_lengths(rows) > pair_room - separator]
        return np.array([self._is_truncated(source[index]) for index in long.tolist()], bool)

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        separator = len(self.special_template.between)
        return {"truncated": record_sum(dataset, self._are_truncated, self.pair_room, separator)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        choices = case.texts[: case.facts["choices"]]
        rows = [self.encode_row(*self.model_inputs(case, choice)) for choice in choices]
        correct = case.facts.get("correct")
        return self.concat_rows(rows) | {"class": IGNORE if correct is None else correct}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        logits = super().logits(model, batch).view_as(batch["sizes"])
        return logits.masked_fill(batch["sizes"] == 0, -np.inf)

    def example_outputs(self, logits: Any, batch: Batch) -> list[Any]:
        return [[logit for logit in row if logit != -np.inf] for row in logits.tolist()]

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        return [
            record_ids(facts)
            | predict_class(range(len(logits)), logits)
            | {"truth": facts.get("correct")}
            for facts, (logits,) in source.by_record(outputs)
        ]

    def average_predictions(self, predictions: Sequence[Prediction]) -> Prediction:
        if self.layout != "choices":  # a cloze prediction depends on the other blanks
            return super().average_predictions(predictions)
        return average_classes(range(len(predictions[0]["prob"])), predictions)

    def compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        hits = [prediction["label"] == prediction["truth"] for prediction in predictions]
        return {"acc": float(np.mean(hits))}

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        rows = (
            {"id": prediction.get("id", number)}
            | {key: prediction[key] for key in ("label", *columns)}
            for number, prediction in enumerate(predictions)
        )
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Cloze(MultipleChoice):
    """Scores a candidate from the text on each side of its blank. Other blanks are masked."""

    layout = "blanks"
    special_tokens = ("eos", "mask")
    optional_columns = ()

    def _sides(self, case: Case) -> list[np.ndarray]:
        """Return the tokens to the left and to the right of the blank."""
        parts = case.texts[case.facts["choices"] :]
        mask = [self.tokenizer.special_ids["mask"]]
        sides = parts[: case.facts["blank"] + 1], parts[case.facts["blank"] + 1 :]
        return [concat_ids(*(concat_ids(mask, part) for part in side))[1:] for side in sides]

    def _room(self, choice: np.ndarray) -> int:
        return max(0, self.pair_room - len(choice) - len(self.special_template.between))

    def _is_truncated(self, case: Case) -> bool:
        longest = max(case.texts[: case.facts["choices"]], key=len)
        return sum(map(len, self._sides(case))) > self._room(longest)

    def model_inputs(self, case: Case, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, right = self._sides(case)
        before, after = truncated_pair_lengths(len(left), len(right), self._room(choice))
        return choice, concat_ids(
            left[len(left) - before :], self.special_template.between, right[:after]
        )

    def predictions(self, source: Any, outputs: Sequence[Any]) -> list[Prediction]:
        """Assign candidates to blanks greedily by probability, using each once per record."""
        predictions = super().predictions(source, outputs)
        by_record = defaultdict(list)
        for prediction in predictions:
            by_record[prediction["source"]].append(prediction)
        for blanks in by_record.values():
            pairings = [
                (prob, blank, candidate)
                for blank, prediction in enumerate(blanks)
                for candidate, prob in enumerate(prediction["prob"])
            ]
            assigned: dict[int, int] = {}
            for prob, blank, candidate in sorted(pairings, reverse=True):
                if blank not in assigned and candidate not in assigned.values():
                    assigned[blank] = candidate
                    blanks[blank] |= {"label": candidate, "score": prob}
        return predictions

    def format_predictions(self, predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
        return json_by_id(predictions, "label")
