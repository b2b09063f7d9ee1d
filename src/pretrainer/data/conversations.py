"""Corpora in which only parts of each record are scored: conversations, preferences, token ids."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core.errors import Unusable
from pretrainer.data.fields import not_a_record
from pretrainer.data.objects import ObjectReader
from pretrainer.data.turns import (
    LISTS,
    Message,
    alternating,
    as_turns,
    conversation,
    field,
    opening,
    require_encodable,
    with_system,
)
from pretrainer.nn.config import IGNORE

_NOTHING = "nothing to score"


class Dialogue(NamedTuple):
    """One conversation, a chosen and a rejected one, or ids with which of them are scored."""

    place: str
    sides: Sequence[list[Message]] = ()
    tokens: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def texts(self) -> list[str]:
        return [turn["content"] for side in self.sides for turn in side]

    @property
    def content(self) -> str:
        """Return all that the record says. Copies are found by it, and tokenizers train on it."""
        if self.tokens is not None:
            return str(self.tokens[0].tolist())
        return "\n".join(f"{x['role']}\n{x['content']}" for side in self.sides for x in side)

    @property
    def size(self) -> int:
        return sum(map(len, self.texts)) if self.tokens is None else len(self.tokens[0])


def _numbers(record: Mapping[str, Any], name: str, default: Any, count: int = 0) -> np.ndarray:
    values = default if record.get(name) is None else record[name]
    whole = isinstance(values, list) and all(type(x) is int and abs(x) < 2**32 for x in values)
    if not whole or len(values) != (count or len(values)):
        many = f"{count} " * bool(count)
        raise Unusable("not token ids", f"expected a list of {many}whole numbers in {name}. Add it")
    return np.array(values, np.int64)


def _token_row(record: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    ids = _numbers(record, "input_ids", None)
    labels = _numbers(record, "labels", ids.tolist(), len(ids))
    real = _numbers(record, "attention_mask", [1] * len(ids), len(ids)) != 0
    ids, labels = ids[real], labels[real]
    if ((labels != ids) & (labels != IGNORE)).any():
        problem = f"each label must be its input id or {IGNORE}, as for the Trainer. Unshift them"
        raise Unusable("other labels", problem)
    if not (scored := (labels == ids) & (np.arange(len(ids)) > 0)).any():
        raise Unusable(_NOTHING, "no token after the first has a label. Give it one")
    return ids, scored


class ConversationReader(ObjectReader):
    """Yields every record once, in file order. What it leaves out is in `tally`."""

    _dropped, _first_drop = 0, ""

    def _answered(self, turns: list[Message], place: str) -> list[Message]:
        if len(kept := alternating(turns)) < len(turns):
            self._dropped += len(turns) - len(kept)
            self._first_drop = self._first_drop or place
        kept = kept[:-1] if kept and kept[-1]["role"] == "user" else kept
        replies = [turn["content"] for turn in kept if turn["role"] == "assistant"]
        if not replies:
            raise Unusable(
                _NOTHING, "no reply follows a user's turn, so nothing is scored. Add one"
            )
        if not all(map(str.strip, replies)):
            raise Unusable("empty reply", "a reply is empty. Fill it in")
        return kept

    def _preference(self, record: Mapping[str, Any], place: str) -> list[list[Message]]:
        sides = []
        for name in ("chosen", "rejected"):
            if not (turns := as_turns(field(record, (name,)), "assistant")):
                raise Unusable("missing field", f"the record has no field {name!r}. Add it")
            alone = all(turn["role"] == "assistant" for turn in turns)
            turns = opening(record, self.reading) + turns if alone else with_system(record, turns)
            sides.append(self._answered(turns, place))
        if sides[0][:-1] != sides[1][:-1]:
            problem = "chosen and rejected differ before their last replies. Give them one prompt"
            raise Unusable("two prompts", problem)
        return sides

    def _dialogue(self, record: Any, place: str) -> Dialogue:
        record = {LISTS[0]: record} if isinstance(record, list) else record
        if not isinstance(record, dict):
            raise not_a_record(record)
        if self.layout == "tokens":
            return Dialogue(place, tokens=_token_row(record))
        if self.layout == "preferences":
            return Dialogue(place, self._preference(record, place))
        return Dialogue(place, [self._answered(conversation(record, self.reading), place)])

    def _read(self) -> Iterator[Dialogue]:  # type: ignore[override]
        for place, record in self.objects((*LISTS, self.reading.text_field)):
            try:
                dialogue = self._dialogue(record, place)
                require_encodable(dialogue.size)
            except Unusable as fault:
                self.tally.reject_for(fault, place)
                continue
            if len(dialogue.sides) == 2 and dialogue.sides[0] == dialogue.sides[1]:
                self.tally.skip("chosen equals rejected", place)
            else:
                yield dialogue

    def __iter__(self) -> Iterator[Dialogue]:  # type: ignore[override]
        yield from self.wanted(self._read())
        if self._dropped:
            self.tally.remark(
                f"left out {self._dropped:,} turn(s) that break the order of user and assistant "
                f"(first: {self._first_drop})"
            )
