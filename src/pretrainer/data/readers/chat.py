"""Corpora in which only parts of each record are scored: conversations, preferences, token ids."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.io.columns import field_name, ignored_fields
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.readers import chat_turns_v1
from pretrainer.data.readers.chat_formats import LISTS, NOTHING_TO_SCORE, RecordParser, Unwanted
from pretrainer.data.readers.chat_turns import Message, require_encodable, unsupported
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.nn.config import IGNORE

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # of the tokens to score


def _said(message: Message) -> str:
    if "tool_calls" not in message and "reasoning_content" not in message:
        return message["content"]
    calls = [json.dumps(x["function"], ensure_ascii=False) for x in message.get("tool_calls", ())]
    return "\n".join(
        [*filter(None, [message.get("reasoning_content")]), message["content"], *calls]
    )


class Dialogue(NamedTuple):
    """One conversation, a chosen and a rejected one, or ids with which of them are scored."""

    place: str
    sides: Sequence[list[Message]] = ()
    options: Mapping[str, Any] = {}  # for the template, such as `tools`
    tokens: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def texts(self) -> list[str]:
        return [_said(turn) for side in self.sides for turn in side] + self._option_texts

    @property
    def _option_texts(self) -> list[str]:
        return [json.dumps(self.options, ensure_ascii=False)] if self.options else []

    @property
    def content(self) -> str:
        """Return all that the record says. Copies are found by it, and tokenizers train on it."""
        if self.tokens is not None:
            return str(self.tokens[0].tolist())
        turns = [f"{turn['role']}\n{_said(turn)}" for side in self.sides for turn in side]
        return "\n".join(turns + self._option_texts)

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) if self.tokens is None else len(self.tokens[0])


def _numbers(record: Mapping[str, Any], name: str, default: Any, count: int = 0) -> np.ndarray:
    values = default if record.get(name) is None else record[name]
    whole = isinstance(values, list) and all(type(x) is int and abs(x) < 2**32 for x in values)
    if not whole or len(values) != (count or len(values)):
        many = f"{count} " * bool(count)
        raise BadRecord(
            "not token ids", f"expected a list of {many}whole numbers in {name}. Add it"
        )
    return np.array(values, np.int64)


def _require_one_sequence(record: Mapping[str, Any], count: int) -> None:
    if record.get("position_ids") not in (None, list(range(count))):
        raise unsupported("position_ids", "packs several sequences, which would see each other")
    if record.get("seq_lengths") not in (None, [count]):
        raise unsupported("seq_lengths", "packs several sequences, which would see each other")


def _token_row(record: Mapping[str, Any], reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    record = {name: x for name, x in record.items() if name not in ignored_fields(reading)}
    ids = _numbers(record, "input_ids", None)
    labels = _numbers(record, "labels", ids.tolist(), len(ids))
    ones = [1] * len(ids)
    attended = _numbers(record, "attention_mask", ones, len(ids))
    if reading.version > 1:
        if attended.max(initial=0) > 1:
            raise unsupported("attention_mask", "numbers several sequences in one row")
        _require_one_sequence(record if attended.all() else {}, len(ids))
        for name in _MASKS:
            if isinstance(mask := record.get(name), list):
                marks = {name: [int(x) if x in (0, 1) else None for x in mask]}
                labels[_numbers(marks, name, ones, len(ids)) == 0] = IGNORE
    ids, labels = ids[attended != 0], labels[attended != 0]
    if ((labels != ids) & (labels != IGNORE)).any():
        problem = f"each label must be its input id or {IGNORE}, as for the Trainer. Unshift them"
        raise BadRecord("other labels", problem)
    if not (scored := (labels == ids) & (np.arange(len(ids)) > 0)).any():
        raise BadRecord(NOTHING_TO_SCORE, "no token after the first has a label. Give it one")
    return ids, scored


class ConversationReader(ObjectReader):
    """Yields every record once, in file order. What it leaves out is in `tally`."""

    def _delimiter(self, lines: list[tuple[int, str]], name: str, kind: str) -> str:
        if kind == "csv" and field_name(lines[0][1].strip('"')) in LISTS:  # its only column
            return ","
        return super()._delimiter(lines, name, kind)

    def _dialogue(self, record: Any, place: str) -> Dialogue:
        record, reading = {LISTS[0]: record} if isinstance(record, list) else record, self.reading
        if not isinstance(record, dict):
            raise not_a_record(record)
        if self.layout == "tokens":
            return Dialogue(place, tokens=_token_row(record, reading))
        if reading.version == 1 and self.layout == "preferences":
            return Dialogue(place, chat_turns_v1.preference(record, reading))
        if reading.version == 1:
            return Dialogue(place, [chat_turns_v1.conversation(record, reading)])
        parser = RecordParser(record, reading)
        sides = parser.preference() if self.layout == "preferences" else [parser.conversation()]
        return Dialogue(place, sides, parser.template_options())

    def _dialogues(self) -> Iterator[Dialogue]:
        for place, record in self.objects((*LISTS, self.reading.text_field)):
            try:
                dialogue = self._dialogue(record, place)
                require_encodable(dialogue.size)
            except BadRecord as fault:
                self.skips.reject_for(fault, place)
            except Unwanted as reason:
                self.skips.skip(str(reason), place)
            else:
                yield dialogue

    def __iter__(self) -> Iterator[Dialogue]:  # type: ignore[override]
        return self.wanted(self._dialogues())
