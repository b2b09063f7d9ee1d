"""The forms in which a record holds a conversation: ShareGPT, `messages`, Alpaca, or a pair."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import Unusable
from pretrainer.data import limits
from pretrainer.data.config import Reading
from pretrainer.data.fields import find_field
from pretrainer.data.lines import find_damage
from pretrainer.tokenization.chat import MARKS

Message = dict[str, str]
LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question")
_REPLIES = ("output", "completion", "response", "answer")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def require_encodable(characters: int) -> None:
    if characters > (most := limits.MOST_ITEM_CHARS):
        raise Unusable("too long", f"the record has over {most:,} characters. Shorten it")


def field(record: Mapping[str, Any], names: tuple[str, ...], wanted: str = "auto") -> Any:
    """Return the value of the field `wanted`, or else of the first of `names` that has one."""
    found = (find_field(list(record), name) for name in (names if wanted == "auto" else [wanted]))
    return next((record[name] for name in found if name and record[name] is not None), None)


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("text") for x in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float) or isinstance(content, bool):
        raise Unusable("not text", f"expected a turn's text, not {content!r:.40}. Correct it")
    text = str(content)
    if bad := find_damage(text) or next((mark for mark in MARKS if mark in text), None):
        raise Unusable("undecodable", f"the text holds {bad[0]!a}, not a character. Remove it")
    return text


def _turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise Unusable("not a turn", f"expected a role and a content, not {turn!r:.40}. Correct it")
    role = field(turn, ("role", "from"))
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise Unusable(
            "unknown role",
            f"the role {role!r:.40} is unknown. Use system, user (or human) or assistant (or gpt)",
        )
    if turn.get("tool_calls"):
        raise Unusable("tool calls", "a turn has tool_calls. Write them into its content")
    return {"role": known, "content": _text(field(turn, ("content", "value")))}


def as_turns(value: Any, role: str) -> list[Message]:
    """Read a list of turns, one turn, or a bare text, which is then of this `role`."""
    if isinstance(value, list | dict):
        return list(map(_turn, value if isinstance(value, list) else [value]))
    return [] if value is None else [{"role": role, "content": _text(value)}]


def opening(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    """Return a record's turns, but for any reply that has a field of its own."""
    turns = as_turns(field(record, (*LISTS, *_PROMPTS), reading.text_field), "user")
    if len(turns) == 1 and (more := field(record, ("input", "context"))):
        turns[0]["content"] += "\n\n" * bool(turns[0]["content"]) + _text(more)
    history = field(record, ("history",)) or []
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise Unusable("not a turn", "expected [question, reply] pairs in `history`. Correct it")
    earlier = [
        x for ask, reply in history for x in as_turns(ask, "user") + as_turns(reply, "assistant")
    ]
    return with_system(record, earlier + turns)


def with_system(record: Mapping[str, Any], turns: list[Message]) -> list[Message]:
    """Put a record's field for the system's turn first, unless the turns have their own."""
    if not turns or any(turn["role"] == "system" for turn in turns):
        return turns
    return as_turns(field(record, ("system", "system_prompt")) or None, "system") + turns


def conversation(record: Mapping[str, Any], reading: Reading) -> list[Message]:
    if not (turns := opening(record, reading)):
        raise Unusable(
            "no conversation",
            f"there is no conversation among the fields {list(record)[:12]}. Use messages, "
            "conversations, or instruction and output; name others with data.text_field and "
            "data.pair_field",
        )
    if turns[-1]["role"] == "assistant":
        return turns
    return turns + as_turns(field(record, _REPLIES, reading.pair_field), "assistant")


def alternating(turns: list[Message]) -> list[Message]:
    """Keep a leading system turn, and then those that go user, assistant, user, and so on."""
    first = int(bool(turns) and turns[0]["role"] == "system")
    kept: list[Message] = []
    for turn in turns[first:]:
        if turn["role"] == ("user", "assistant")[len(kept) % 2]:
            kept.append(turn)
    return turns[:first] + kept
