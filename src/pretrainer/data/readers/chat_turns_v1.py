"""How version 1 of the data rules reads a conversation: only each turn's role and text."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.readers.chat_formats import LISTS, NOTHING_TO_SCORE, PROMPTS, REPLIES, Unwanted
from pretrainer.data.readers.chat_turns import Message, field, text_of

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def _turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord(
            "not a turn", f"expected a role and a content, not {turn!r:.40}. Correct it"
        )
    role = field(turn, ("role", "from"))
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise BadRecord(
            "unknown role",
            f"the role {role!r:.40} is unknown. Use system, user (or human) or assistant (or gpt)",
        )
    if turn.get("tool_calls"):
        raise BadRecord("tool calls", "a turn has tool_calls. Write them into its content")
    return {"role": known, "content": text_of(field(turn, ("content", "value")))}


def as_turns(value: Any, role: str) -> list[Message]:
    """Read a list of turns, one turn, or a bare text, which is then of this `role`."""
    if isinstance(value, list | dict):
        return list(map(_turn, value if isinstance(value, list) else [value]))
    return [] if value is None else [{"role": role, "content": text_of(value)}]


def opening(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    """Return a record's turns, but for any reply that has a field of its own."""
    turns = as_turns(field(record, (*LISTS, *PROMPTS), reading.text_field), "user")
    if len(turns) == 1 and (more := field(record, ("input", "context"))):
        turns[0]["content"] += "\n\n" * bool(turns[0]["content"]) + text_of(more)
    history = field(record, ("history",)) or []
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise BadRecord("not a turn", "expected [question, reply] pairs in `history`. Correct it")
    earlier = [
        x for ask, reply in history for x in as_turns(ask, "user") + as_turns(reply, "assistant")
    ]
    return with_system(record, earlier + turns)


def with_system(record: Mapping[str, Any], turns: list[Message]) -> list[Message]:
    """Put a record's field for the system's turn first, unless the turns have their own."""
    if not turns or any(turn["role"] == "system" for turn in turns):
        return turns
    return as_turns(field(record, ("system", "system_prompt")) or None, "system") + turns


def _conversation(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    if not (turns := opening(record, reading)):
        raise BadRecord(
            "no conversation",
            f"there is no conversation among the fields {list(record)[:12]}. Use messages, "
            "conversations, or instruction and output; name others with data.text_field and "
            "data.pair_field",
        )
    if turns[-1]["role"] == "assistant":
        return turns
    return turns + as_turns(field(record, REPLIES, reading.pair_field), "assistant")


def alternating(turns: list[Message]) -> list[Message]:
    """Keep a leading system turn, and then those that go user, assistant, user, and so on."""
    first = int(bool(turns) and turns[0]["role"] == "system")
    kept: list[Message] = []
    for turn in turns[first:]:
        if turn["role"] == ("user", "assistant")[len(kept) % 2]:
            kept.append(turn)
    return turns[:first] + kept


def _answered(turns: list[Message]) -> list[Message]:
    kept = alternating(turns)
    kept = kept[:-1] if kept and kept[-1]["role"] == "user" else kept
    if not (replies := [turn["content"] for turn in kept if turn["role"] == "assistant"]):
        problem = "no reply follows a user's turn, so nothing is scored. Add one"
        raise BadRecord(NOTHING_TO_SCORE, problem)
    if not all(map(str.strip, replies)):
        raise BadRecord("empty reply", "a reply is empty. Fill it in")
    return kept


def conversation(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    return _answered(_conversation(record, reading))


def preference(record: Mapping[str, Any], reading: Reading) -> list[list[Message]]:
    sides = []
    for name in ("chosen", "rejected"):
        if not (turns := as_turns(field(record, (name,)), "assistant")):
            raise BadRecord("missing field", f"the record has no field {name!r}. Add it")
        alone = all(turn["role"] == "assistant" for turn in turns)
        turns = opening(record, reading) + turns if alone else with_system(record, turns)
        sides.append(_answered(turns))
    if sides[0][:-1] != sides[1][:-1]:
        problem = "chosen and rejected differ before their last replies. Give them one prompt"
        raise BadRecord("two prompts", problem)
    if sides[0] == sides[1]:
        raise Unwanted("chosen equals rejected")
    return sides
