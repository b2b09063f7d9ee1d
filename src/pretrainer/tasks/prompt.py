"""Classification by the word that a masked LM fills into a template (Schick and Schütze, 2021)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import model_validator

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import read_json, user_path
from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.indexes import record_sum
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.lengths import truncated_pair_lengths
from pretrainer.tasks.base import TextTask, is_too_long
from pretrainer.tasks.classifier import ClassificationTask

if TYPE_CHECKING:
    from pretrainer.models.base import Batch, ModelBase
    from pretrainer.models.requirements import ModelRequirements

FIRST, SECOND, ANSWER = "[TEXT_A]", "[TEXT_B]", "[ANS]"
_SLOTS = re.compile(r"( ?)(\[TEXT_[AB]\]|\[ANS\])")


def _read_prompt(name: str, key: Any) -> dict[str, Any]:
    """Read a template and its answer words from a JSON file of prompts."""
    if not (path := user_path(name)).is_file():
        raise ValueError(f"prompt_path: {path} does not exist. Check the path.")
    prompts = read_json(path)
    key = next(iter(prompts)) if key is None and len(prompts) == 1 else key
    if not isinstance(prompts.get(key), dict):
        raise ValueError(f"prompt_id: {path} has no prompt {key!r}. {suggest(key, prompts)}")
    return {field: prompts[key].get(field) for field in ("template", "answer_words")}


class PromptOptions(Section):
    template: str = ""
    """The prompt template, as in `[TEXT_A] It was [ANS].` Alternatively, `prompt_path` and
    `prompt_id` read it and the answer words from a file."""
    answer_words: dict[str, str] = {}  # noqa: RUF012
    """The word that stands for each label, as in `{0: bad, 1: good}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_file(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "prompt_path" not in values:
            return values
        rest = {
            key: value for key, value in values.items() if key not in ("prompt_path", "prompt_id")
        }
        if rest.keys() >= {"template", "answer_words"}:
            return rest
        return _read_prompt(values["prompt_path"], values.get("prompt_id")) | rest

    @model_validator(mode="after")
    def _usable(self) -> Self:
        first, second, answer = map(self.template.count, (FIRST, SECOND, ANSWER))
        if (first, answer) != (1, 1) or second > 1 or len(self.answer_words) < 2:
            raise ValueError(
                f"give a template with {FIRST} and {ANSWER}, and a word for each label, as in "
                f"'objective.template={FIRST} It was {ANSWER}.' and "
                "'objective.answer_words={0: bad, 1: good}'."
            )
        return self


class Prompt(TextTask, ClassificationTask):
    Options = PromptOptions
    layout = "classes"
    heads = ("mlm",)
    special_tokens = ("eos", "mask")
    mask = "fully_visible"

    @classmethod
    def resolve_options(
        cls, options: Any, datasets: Sequence[Any], model_labels: Sequence[str]
    ) -> Any:
        return options

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.options.answer_words)

    def model_requirements(self, name: str) -> ModelRequirements:
        return replace(super().model_requirements(name), labels=())

    @cached_property
    def _parts(self) -> list[tuple[list[int], bool, str]]:
        """The template as a list of (literal token ids, whether a space follows, next slot)."""
        fields = [*_SLOTS.split(self.options.template), "", ""]
        return [
            (self.tokenizer.encode(text), bool(space) and not self.tokenizer.adds_space, slot)
            for text, space, slot in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        ]

    @cached_property
    def _answer_ids(self) -> list[int]:
        """The token id of each label's answer word."""
        spaced = next(spaced for _, spaced, slot in self._parts if slot == ANSWER)
        word_ids: list[int] = []
        for word in self.options.answer_words.values():
            ids = self.tokenizer.encode(f" {word}" if spaced else word)
            if len(ids) != 1 or ids[0] in (*word_ids, self.tokenizer.unknown_id):
                raise UserError(
                    f"objective.answer_words: {word!r} is not one token of its own in this "
                    "vocabulary. Choose a commoner word."
                )
            word_ids += ids
        return word_ids

    @property
    def _paired(self) -> bool:
        return SECOND in self.options.template

    @property
    def _text_room(self) -> int:
        template_length = 1 + sum(len(tokens) for tokens, _, _ in self._parts)
        room = (self.pair_room if self._paired else self.room) - template_length
        if room < 2:
            raise UserError("data.seq_len: the template leaves no room for the text. Raise it.")
        return room

    def source(self, records: Any) -> Any:
        if location := records.first_places.get("one text" if self._paired else "two texts"):
            fix = "Give it a second text" if self._paired else f"Add {SECOND} to the template"
            raise UserError(
                f"{location}: this record's texts do not fit objective.template. {fix}."
            )
        self.class_ids(records)  # refuses unknown labels
        assert self._answer_ids  # refuses answer words that are not single tokens
        return super().source(records)

    def truncation_counts(self, dataset: Any) -> dict[str, int]:
        return {"truncated": record_sum(dataset, is_too_long, self._text_room)}

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        case = source[index]
        tokenizer = self.tokenizer
        texts: dict[str, Any] = {SECOND: []} | dict(zip((FIRST, SECOND), case.texts, strict=False))
        for _, spaced, slot in self._parts:
            if spaced and slot in texts:
                texts[slot] = tokenizer.encode(" " + tokenizer.decode(list(texts[slot])))
        first, second = truncated_pair_lengths(
            len(texts[FIRST]), len(texts[SECOND]), self._text_room
        )
        mask = tokenizer.special_ids["mask"]
        separator = self.special_template.between if self._paired else []
        fillings = {
            FIRST: concat_ids(texts[FIRST][:first], separator),
            SECOND: texts[SECOND][:second],
            ANSWER: [mask],
        }
        filled = (concat_ids(ids, fillings.get(slot, ())) for ids, _, slot in self._parts)
        inputs = self.framed(concat_ids(*filled))
        label = self.first_label_id(case.facts)
        return {"inputs": inputs, "asked": int(np.argmax(inputs == mask)), "class": label}

    def logits(self, model: ModelBase, batch: Batch) -> Any:
        import torch

        # A list as an index would be copied to the GPU, and the host would wait for that.
        logits = super().logits(model, batch)
        return torch.stack([logits[:, word] for word in self._answer_ids], dim=1)
