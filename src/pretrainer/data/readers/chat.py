"""Reads records with a loss on only some tokens: conversations, preferences and token ids."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.io.columns import ignored_fields, normalize_name
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.readers import chat_turns_v1
from pretrainer.data.readers.base import Candidate, content_digest
from pretrainer.data.readers.chat_formats import (
    MESSAGE_FIELDS,
    NOTHING_TO_SCORE,
    ChatParser,
    SkipRecord,
)
from pretrainer.data.readers.chat_turns import Message, check_record_size, field_error
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.nn.config import IGNORE

_MASK_FIELDS = ("completion_mask", "assistant_masks", "loss_mask")  # of the tokens to score


def _message_text(message: Message) -> str:
    """Return all the text of a message: its reasoning, its content and its tool calls."""
    if "tool_calls" not in message and "reasoning_content" not in message:
        return message["content"]
    calls = [
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    ]
    parts = [message["content"], *calls]
    if reasoning := message.get("reasoning_content"):
        parts.insert(0, reasoning)
    return "\n".join(parts)


class ChatRecord(NamedTuple):
    """One conversation, a chosen and a rejected conversation, or token ids with a loss mask."""

    place: str
    conversations: Sequence[list[Message]] = ()
    options: Mapping[str, Any] = {}  # extra arguments for the chat template, such as `tools`
    tokens: tuple[np.ndarray, np.ndarray] | None = None  # (ids, loss mask)

    @property
    def texts(self) -> list[str]:
        texts = [_message_text(turn) for turns in self.conversations for turn in turns]
        return texts + self._option_texts

    @property
    def _option_texts(self) -> list[str]:
        return [json.dumps(self.options, ensure_ascii=False)] if self.options else []

    @property
    def content(self) -> str:
        """The whole record as text, for finding duplicates and for training tokenizers."""
        if self.tokens is not None:
            return str(self.tokens[0].tolist())
        turns = [
            f"{turn['role']}\n{_message_text(turn)}"
            for messages in self.conversations
            for turn in messages
        ]
        return "\n".join(turns + self._option_texts)

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) if self.tokens is None else len(self.tokens[0])


def _int_array(record: Mapping[str, Any], name: str, default: Any, count: int = 0) -> np.ndarray:
    """Return a field as an int64 array. If `count` is given, the field must have that length."""
    values = default if record.get(name) is None else record[name]
    is_int_list = isinstance(values, list) and all(
        type(x) is int and abs(x) < 2**32 for x in values
    )
    if not is_int_list or len(values) != (count or len(values)):
        how_many = f"{count} " if count else ""
        raise BadRecord(
            "not token ids", f"expected a list of {how_many}whole numbers in {name}. Add it"
        )
    return np.array(values, np.int64)


def _require_one_sequence(record: Mapping[str, Any], count: int) -> None:
    if record.get("position_ids") not in (None, list(range(count))):
        raise field_error("position_ids", "packs several sequences, which would see each other")
    if record.get("seq_lengths") not in (None, [count]):
        raise field_error("seq_lengths", "packs several sequences, which would see each other")


def _parse_token_ids(record: Mapping[str, Any], reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Return (ids, loss mask) from `input_ids` and the optional `labels` and masks."""
    record = {name: value for name, value in record.items() if name not in ignored_fields(reading)}
    ids = _int_array(record, "input_ids", None)
    labels = _int_array(record, "labels", ids.tolist(), len(ids))
    ones = [1] * len(ids)
    attended = _int_array(record, "attention_mask", ones, len(ids))
    if reading.version > 1:
        if attended.max(initial=0) > 1:
            raise field_error("attention_mask", "numbers several sequences in one row")
        _require_one_sequence(record if attended.all() else {}, len(ids))
        for name in _MASK_FIELDS:
            if isinstance(mask := record.get(name), list):
                as_ints = {name: [int(value) if value in (0, 1) else None for value in mask]}
                labels[_int_array(as_ints, name, ones, len(ids)) == 0] = IGNORE
    ids, labels = ids[attended != 0], labels[attended != 0]
    if ((labels != ids) & (labels != IGNORE)).any():
        problem = f"each label must be its input id or {IGNORE}, as for the Trainer. Unshift them"
        raise BadRecord("other labels", problem)
    loss_mask = (labels == ids) & (np.arange(len(ids)) > 0)
    if not loss_mask.any():
        raise BadRecord(NOTHING_TO_SCORE, "no token after the first has a label. Give it one")
    return ids, loss_mask


class ConversationReader(ObjectReader):
    """Yields a `ChatRecord` for each record, in file order."""

    def _detect_delimiter(self, lines: list[tuple[int, str]], name: str, file_format: str) -> str:
        # A CSV file whose only column holds the messages has no delimiter to detect.
        if file_format == "csv" and normalize_name(lines[0][1].strip('"')) in MESSAGE_FIELDS:
            return ","
        return super()._detect_delimiter(lines, name, file_format)

    def _parse(self, record: Any, place: str) -> ChatRecord:
        reading = self.reading
        if isinstance(record, list):
            record = {MESSAGE_FIELDS[0]: record}
        if not isinstance(record, dict):
            raise not_a_record(record)
        if self.layout == "tokens":
            return ChatRecord(place, tokens=_parse_token_ids(record, reading))
        if reading.version == 1 and self.layout == "preferences":
            return ChatRecord(place, chat_turns_v1.preference(record, reading))
        if reading.version == 1:
            return ChatRecord(place, [chat_turns_v1.conversation(record, reading)])
        parser = ChatParser(record, reading)
        conversations = (
            parser.preference() if self.layout == "preferences" else [parser.conversation()]
        )
        return ChatRecord(place, conversations, parser.template_options())

    def _parse_all(self) -> Iterator[ChatRecord]:
        for place, record in self.read_records((*MESSAGE_FIELDS, self.reading.text_field)):
            try:
                chat_record = self._parse(record, place)
                check_record_size(chat_record.size)
            except BadRecord as error:
                self.skips.reject_for(error, place)
            except SkipRecord as reason:
                self.skips.skip(str(reason), place)
            else:
                yield chat_record

    def __iter__(self) -> Iterator[ChatRecord]:  # type: ignore[override]
        return self.take_range(self._parse_all())

    def candidates(self) -> Iterator[Candidate[Any]]:
        return (Candidate(record, content_digest(record.content), record.size) for record in self)

    def tokenizer_texts(self, records: Iterable[Any], columns: Sequence[int]) -> Iterable[str]:
        return (record.content for record in records)
