"""Parses conversations under data version 1, which reads only the role and text of each turn."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.readers.chat_formats import (
    MESSAGE_FIELDS,
    NOTHING_TO_SCORE,
    PROMPT_FIELDS,
    REPLY_FIELDS,
    SkipRecord,
)
from pretrainer.data.readers.chat_turns import Message, get_field, parse_text

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def _parse_turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord(
            "not a turn", f"expected a role and a content, not {turn!r:.40}. Correct it"
        )
    role = get_field(turn, ("role", "from"))
    if (standard_role := _ROLES.get(str(role).strip().lower())) is None:
        raise BadRecord(
            "unknown role",
            f"the role {role!r:.40} is unknown. Use system, user (or human) or assistant (or gpt)",
        )
    if turn.get("tool_calls"):
        raise BadRecord("tool calls", "a turn has tool_calls. Write them into its content")
    return {"role": standard_role, "content": parse_text(get_field(turn, ("content", "value")))}


def _parse_turns(value: Any, role: str) -> list[Message]:
    """Parse a list of turns, one turn, or a bare text, which gets the given `role`."""
    if isinstance(value, list | dict):
        return list(map(_parse_turn, value if isinstance(value, list) else [value]))
    return [] if value is None else [{"role": role, "content": parse_text(value)}]


def _prompt_turns(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    """Return a record's turns, except for a reply that is in a separate field."""
    turns = _parse_turns(
        get_field(record, (*MESSAGE_FIELDS, *PROMPT_FIELDS), reading.text_field), "user"
    )
    if len(turns) == 1 and (more := get_field(record, ("input", "context"))):
        separator = "\n\n" if turns[0]["content"] else ""
        turns[0]["content"] += separator + parse_text(more)
    history = get_field(record, ("history",)) or []
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise BadRecord("not a turn", "expected [question, reply] pairs in `history`. Correct it")
    earlier = []
    for question, reply in history:
        earlier += _parse_turns(question, "user") + _parse_turns(reply, "assistant")
    return _with_system(record, earlier + turns)


def _with_system(record: Mapping[str, Any], turns: list[Message]) -> list[Message]:
    """Prepend the record's system prompt, unless the turns already have one."""
    if not turns or any(turn["role"] == "system" for turn in turns):
        return turns
    return _parse_turns(get_field(record, ("system", "system_prompt")) or None, "system") + turns


def _conversation(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    if not (turns := _prompt_turns(record, reading)):
        raise BadRecord(
            "no conversation",
            f"there is no conversation among the fields {list(record)[:12]}. Use messages, "
            "conversations, or instruction and output; name others with data.text_field and "
            "data.pair_field",
        )
    if turns[-1]["role"] == "assistant":
        return turns
    return turns + _parse_turns(get_field(record, REPLY_FIELDS, reading.pair_field), "assistant")


def _keep_alternating(turns: list[Message]) -> list[Message]:
    """Keep a leading system turn, and then only turns that alternate between user and assistant."""
    first = int(bool(turns) and turns[0]["role"] == "system")
    kept: list[Message] = []
    for turn in turns[first:]:
        if turn["role"] == ("user", "assistant")[len(kept) % 2]:
            kept.append(turn)
    return turns[:first] + kept


def _finish(turns: list[Message]) -> list[Message]:
    """Keep the alternating turns up to the last reply, and check that no reply is empty."""
    kept = _keep_alternating(turns)
    kept = kept[:-1] if kept and kept[-1]["role"] == "user" else kept
    if not (replies := [turn["content"] for turn in kept if turn["role"] == "assistant"]):
        problem = "no reply follows a user's turn, so nothing is scored. Add one"
        raise BadRecord(NOTHING_TO_SCORE, problem)
    if not all(map(str.strip, replies)):
        raise BadRecord("empty reply", "a reply is empty. Fill it in")
    return kept


def conversation(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    """Return the messages of a record for supervised fine-tuning."""
    return _finish(_conversation(record, reading))


def preference(record: Mapping[str, Any], reading: Reading) -> list[list[Message]]:
    """Return the chosen and the rejected conversation, which may differ only in the last reply."""
    sides = []
    for name in ("chosen", "rejected"):
        if not (turns := _parse_turns(get_field(record, (name,)), "assistant")):
            raise BadRecord("missing field", f"the record has no field {name!r}. Add it")
        replies_only = all(turn["role"] == "assistant" for turn in turns)
        turns = (
            _prompt_turns(record, reading) + turns if replies_only else _with_system(record, turns)
        )
        sides.append(_finish(turns))
    if sides[0][:-1] != sides[1][:-1]:
        problem = "chosen and rejected differ before their last replies. Give them one prompt"
        raise BadRecord("two prompts", problem)
    if sides[0] == sides[1]:
        raise SkipRecord("chosen equals rejected")
    return sides
