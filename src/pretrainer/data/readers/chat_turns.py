"""Converts one turn of a conversation, in any common format, to a `transformers` chat message."""

import ast
import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.core.text_files import is_too_deep
from pretrainer.data.io import limits
from pretrainer.data.io.fields import find_field
from pretrainer.data.io.text_stream import find_damage
from pretrainer.tokenization.chat import MARKER_CHARS, SCORED

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
# OpenAI, Axolotl, torchtune and ms-swift each have their own flag for whether a turn has a loss.
_TRAIN_FLAGS = (
    "weight",
    "train",
    "training",
    "trainable",
    "loss",
    "loss_mask",
    "loss_weight",
    "loss_scale",
    "label",
)
_UNSET = ("None", "", "nan")
_MASK_FLAGS = ("mask", "masked")
_UNSUPPORTED = ("train_detail", "training_detail", "refusal", "audio", "images", "image")
_MARK = re.compile(f"[{MARKER_CHARS}]")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def check_record_size(characters: int) -> None:
    """Reject a record that is too long to tokenize in one call."""
    limit = limits.MAX_ITEM_CHARS
    if characters > limit:
        raise BadRecord("too long", f"the record has over {limit:,} characters. Shorten it")


@lru_cache(maxsize=1024)
def _matching_keys(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [key for name in names if (key := find_field(keys, name))]


def get_field(record: Mapping[str, Any], names: tuple[str, ...], requested: str = "auto") -> Any:
    """Return the value of the field `requested`. For `auto`, try each of `names` in turn."""
    for name in _matching_keys(tuple(record), names if requested == "auto" else (requested,)):
        if record[name] is not None:
            return record[name]
    return None


def field_error(name: str, why: str = "cannot be trained on") -> BadRecord:
    problem = f"the field {name!r} {why}. Remove it, set 'data.ignore_fields=[{name}]'"
    return BadRecord(f"has {name}", problem)


def parse_text(content: Any) -> str:
    """Return a turn's content as a string, joining a list of text parts."""
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("text") for x in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float) or isinstance(content, bool):
        raise BadRecord("not text", f"expected a turn's text, not {content!r:.40}. Correct it")
    text = str(content)
    if bad := find_damage(text) or _MARK.search(text):
        raise BadRecord("undecodable", f"the text holds {bad[0]!a}, not a character. Remove it")
    return text


def _parse_literal(text: str) -> Any:
    """Parse JSON, or a Python or NumPy repr, which is how pandas writes a list into a table."""
    if re.match(r"\s*[\[{]+\s*'", text):
        return ast.literal_eval(re.sub(r"(?<=[}\]])\n +(?=[{\[])", ", ", text.strip()))
    return json.loads(text)


def parse_json(value: Any, name: str) -> Any:
    """Return a field's value, parsing it first if it is JSON text, as in tables and tool calls."""
    try:
        parsed = _parse_literal(value) if isinstance(value, str) else value
        if is_too_deep([parsed]):
            raise ValueError
        parse_text(json.dumps(parsed, ensure_ascii=False))
    except (ValueError, TypeError, RecursionError, SyntaxError, MemoryError):
        raise BadRecord(
            "not JSON", f"expected JSON in {name}, not {value!r:.40}. Correct it"
        ) from None
    return parsed


def parse_bool(value: Any, name: str) -> bool:
    written = str(value).strip().lower()
    if written not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise field_error(name, f"is {value!r:.20}, where only true, false, 1 or 0 can be followed")
    return written in ("1", "1.0", "true")


def _tool_call(call: Any) -> dict[str, Any]:
    """Normalize a tool call. The arguments are parsed, since templates would quote a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        problem = f"expected a tool call with a name and arguments, not {call!r:.40}. Correct it"
        raise BadRecord("not a tool call", problem)
    arguments = parse_json(
        get_field(function, ("arguments", "parameters", "input")) or {}, "a call's arguments"
    )
    call_id = {"id": parse_text(call["id"])} if call.get("id") else {}
    return call_id | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = parse_json(value, name)
    return list(map(_tool_call, calls if isinstance(calls, list) else [calls]))


def _parse_call_turn(content: Any) -> Message:
    """Parse LLaMA-Factory's tool-call turn: JSON, optionally in tags and after `<think>`."""
    message: Message = {"role": "assistant", "content": ""}
    if isinstance(content, str) and (thought := _THOUGHT.match(content)):
        message["reasoning_content"] = parse_text(thought[1].strip())
        content = content[thought.end() :]
    parts = [content]
    is_text = isinstance(content, str) and content.lstrip()[:1] not in "[{"
    if is_text and (tagged := _TAGGED_CALL.findall(content)):
        parts = tagged
        message["content"] = parse_text(_TAGGED_CALL.sub("", content).strip())
    return message | {"tool_calls": [x for part in parts for x in _tool_calls(part, "a call")]}


def _flatten_parts(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Split content that is a list of typed parts into text, reasoning and tool calls."""
    parts = turn.get("content")
    if not isinstance(parts, list) or not all(isinstance(x, dict) and "type" in x for x in parts):
        return dict(turn)
    texts, thoughts, calls = [], [], []
    for part in parts:
        value = get_field(part, ("text", "value", "thinking", "content"))
        if part["type"] in ("text", "input_text", "output_text"):
            texts.append(parse_text(value))
        elif part["type"] in REASONING_FIELDS:
            thoughts.append(parse_text(value))
        elif part["type"] in ("tool_call", "tool_use"):
            calls += _tool_calls(part if value is None else value, "a call")
        elif ROLES.get(str(turn.get("role"))) == "tool":  # a result that has a key named `type`
            return dict(turn)
        else:
            problem = f"a turn has a part of the type {part['type']!r:.30}, not text. Remove it"
            raise BadRecord("not text", problem)
    extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {**turn, "content": "".join(texts)} | {key: x for key, x in extras.items() if x}


def _parse_reply(turn: Mapping[str, Any], content: Any) -> Message:
    message: Message = {
        "role": "assistant",
        "content": "" if content is None else parse_text(content),
    }
    if reasoning := get_field(turn, REASONING_FIELDS):
        message["reasoning_content"] = parse_text(reasoning)
    for name in ("tool_calls", "function_call", "function_calls"):
        if turn.get(name) and (calls := _tool_calls(turn[name], name)):
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    return message


def _has_loss(turn: Mapping[str, Any]) -> bool:
    """Return whether a reply's flags, such as `weight` or `masked`, allow training on it."""
    flags = [
        name
        for name in turn
        if name in _TRAIN_FLAGS + _MASK_FLAGS and str(turn[name]) not in _UNSET
    ]
    return all(parse_bool(turn[name], name) == (name in _TRAIN_FLAGS) for name in flags)


def parse_message(turn: Any, ignored: frozenset[str]) -> Message:
    """Convert a turn to a message, without the fields in `ignored`."""
    if not isinstance(turn, dict):
        raise BadRecord(
            "not a turn", f"expected a role and a content, not {turn!r:.40}. Correct it"
        )
    turn = {name: value for name, value in _flatten_parts(turn).items() if name not in ignored}
    written = get_field(turn, ("role", "from"))
    content = get_field(turn, ("content", "value"))
    if (role := ROLES.get(str(written).strip().lower())) is None:
        raise BadRecord(
            "unknown role",
            f"the role {written!r:.40} is unknown. Use system, user (or human), assistant (or gpt) "
            "or tool",
        )
    if name := next(filter(turn.get, _UNSUPPORTED), None):
        raise field_error(name)
    if role in ("assistant", "call"):
        message = _parse_reply(turn, content) if role == "assistant" else _parse_call_turn(content)
        message[SCORED] = _has_loss(turn)
    else:
        for name in ("train", "training"):
            if turn.get(name) not in (None, "") and parse_bool(turn[name], name):
                raise field_error(name, f"asks to learn a {role} turn, and only replies are scored")
        is_object = isinstance(content, dict) or (
            isinstance(content, list)
            and not all(isinstance(x, dict) and "text" in x for x in content)
        )
        if role == "tool" and is_object:
            content = json.dumps(parse_json(content, "a tool's result"), ensure_ascii=False)
        message = {"role": role, "content": parse_text(content)}
    return message | {x: parse_text(turn[x]) for x in ("name", "tool_call_id") if turn.get(x)}


def _join_field(first: Message, second: Message, name: str) -> dict[str, str]:
    text = "\n\n".join(filter(None, (first.get(name), second.get(name))))
    return {name: text} if text or name == "content" else {}


def _can_merge(first: Message, second: Message) -> bool:
    if first.get("tool_calls") and second["content"]:  # merging would move the text before the call
        return False
    alike = all(first.get(key) == second.get(key) for key in ("role", "name", SCORED))
    return alike and first["role"] != "tool"


def merge_consecutive(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of one role, except tool results: templates need alternation."""
    merged: list[Message] = []
    for message in messages:
        if not merged or not _can_merge(last := merged[-1], message):
            merged.append(message)
        else:
            merged[-1] = last | _join_field(last, message, "content")
            merged[-1] |= _join_field(last, message, "reasoning_content")
            if calls := [*last.get("tool_calls", ()), *message.get("tool_calls", ())]:
                merged[-1]["tool_calls"] = calls
    return merged
