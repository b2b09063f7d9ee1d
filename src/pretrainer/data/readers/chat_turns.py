"""One turn of a conversation as files spell it, turned into a message of `transformers`."""

import ast
import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.core.text_files import too_deep
from pretrainer.data.io import limits
from pretrainer.data.io.fields import find_field
from pretrainer.data.io.text_stream import find_damage
from pretrainer.tokenization.chat import MARKS, SCORED

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
# OpenAI, Axolotl, torchtune and ms-swift each have a name for whether a turn is learnt.
_LEARNT = (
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
_UNLEARNT = ("mask", "masked")
_UNSUPPORTED = ("train_detail", "training_detail", "refusal", "audio", "images", "image")
_MARK = re.compile(f"[{MARKS}]")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def require_encodable(characters: int) -> None:
    if characters > (most := limits.MAX_ITEM_CHARS):
        raise BadRecord("too long", f"the record has over {most:,} characters. Shorten it")


@lru_cache(maxsize=1024)
def _present(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [key for name in names if (key := find_field(keys, name))]


def field(record: Mapping[str, Any], names: tuple[str, ...], wanted: str = "auto") -> Any:
    """Return the value of the field `wanted`, or else of the first of `names` that has one."""
    for name in _present(tuple(record), names if wanted == "auto" else (wanted,)):
        if record[name] is not None:
            return record[name]
    return None


def unsupported(name: str, why: str = "cannot be trained on") -> BadRecord:
    problem = f"the field {name!r} {why}. Remove it, set 'data.ignore_fields=[{name}]'"
    return BadRecord(f"has {name}", problem)


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("text") for x in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float) or isinstance(content, bool):
        raise BadRecord("not text", f"expected a turn's text, not {content!r:.40}. Correct it")
    text = str(content)
    if bad := find_damage(text) or _MARK.search(text):
        raise BadRecord("undecodable", f"the text holds {bad[0]!a}, not a character. Remove it")
    return text


def _parsed(text: str) -> Any:
    """pandas writes a list into a table as Python or NumPy prints it."""
    if re.match(r"\s*[\[{]+\s*'", text):
        return ast.literal_eval(re.sub(r"(?<=[}\]])\n +(?=[{\[])", ", ", text.strip()))
    return json.loads(text)


def json_of(value: Any, name: str) -> Any:
    """Return the value of a field that may hold JSON as text, as tables and OpenAI's calls do."""
    try:
        parsed = _parsed(value) if isinstance(value, str) else value
        if too_deep([parsed]):
            raise ValueError
        text_of(json.dumps(parsed, ensure_ascii=False))
    except (ValueError, TypeError, RecursionError, SyntaxError, MemoryError):
        raise BadRecord(
            "not JSON", f"expected JSON in {name}, not {value!r:.40}. Correct it"
        ) from None
    return parsed


def truth_of(value: Any, name: str) -> bool:
    spelt = str(value).strip().lower()
    if spelt not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise unsupported(name, f"is {value!r:.20}, where only true, false, 1 or 0 can be followed")
    return spelt in ("1", "1.0", "true")


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, and would quote a string again."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        problem = f"expected a tool call with a name and arguments, not {call!r:.40}. Correct it"
        raise BadRecord("not a tool call", problem)
    arguments = json_of(
        field(function, ("arguments", "parameters", "input")) or {}, "a call's arguments"
    )
    named = {"id": text_of(call["id"])} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = json_of(value, name)
    return list(map(_tool_call, calls if isinstance(calls, list) else [calls]))


def _call_turn(content: Any) -> Message:
    """LLaMA-Factory writes a call as a turn of JSON, perhaps in tags and after a thought."""
    message: Message = {"role": "assistant", "content": ""}
    if isinstance(content, str) and (thought := _THOUGHT.match(content)):
        message["reasoning_content"], content = (
            text_of(thought[1].strip()),
            content[thought.end() :],
        )
    parts = [content]
    is_text = isinstance(content, str) and content.lstrip()[:1] not in "[{"
    if is_text and (tagged := _TAGGED_CALL.findall(content)):
        parts, message["content"] = tagged, text_of(_TAGGED_CALL.sub("", content).strip())
    return message | {"tool_calls": [x for part in parts for x in _tool_calls(part, "a call")]}


def _opened(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Turn content that is a list of typed parts into a text, a thought and calls."""
    parts = turn.get("content")
    if not isinstance(parts, list) or not all(isinstance(x, dict) and "type" in x for x in parts):
        return dict(turn)
    texts, thoughts, calls = [], [], []
    for part in parts:
        value = field(part, ("text", "value", "thinking", "content"))
        if part["type"] in ("text", "input_text", "output_text"):
            texts.append(text_of(value))
        elif part["type"] in REASONING_FIELDS:
            thoughts.append(text_of(value))
        elif part["type"] in ("tool_call", "tool_use"):
            calls += _tool_calls(part if value is None else value, "a call")
        elif ROLES.get(str(turn.get("role"))) == "tool":  # a result that has a key named `type`
            return dict(turn)
        else:
            problem = f"a turn has a part of the type {part['type']!r:.30}, not text. Remove it"
            raise BadRecord("not text", problem)
    found = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {**turn, "content": "".join(texts)} | {key: x for key, x in found.items() if x}


def _reply(turn: Mapping[str, Any], content: Any) -> Message:
    message: Message = {"role": "assistant", "content": "" if content is None else text_of(content)}
    if reasoning := field(turn, REASONING_FIELDS):
        message["reasoning_content"] = text_of(reasoning)
    for name in ("tool_calls", "function_call", "function_calls"):
        if turn.get(name) and (calls := _tool_calls(turn[name], name)):
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    return message


def _is_learnt(turn: Mapping[str, Any]) -> bool:
    given = [name for name in turn if name in _LEARNT + _UNLEARNT and str(turn[name]) not in _UNSET]
    return all(truth_of(turn[name], name) == (name in _LEARNT) for name in given)


def message_of(turn: Any, ignored: frozenset[str]) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord(
            "not a turn", f"expected a role and a content, not {turn!r:.40}. Correct it"
        )
    turn = {name: value for name, value in _opened(turn).items() if name not in ignored}
    spelt, content = field(turn, ("role", "from")), field(turn, ("content", "value"))
    if (role := ROLES.get(str(spelt).strip().lower())) is None:
        raise BadRecord(
            "unknown role",
            f"the role {spelt!r:.40} is unknown. Use system, user (or human), assistant (or gpt) "
            "or tool",
        )
    for name in filter(turn.get, _UNSUPPORTED):
        raise unsupported(name)
    if role in ("assistant", "call"):
        message = _reply(turn, content) if role == "assistant" else _call_turn(content)
        message[SCORED] = _is_learnt(turn)
    else:
        for name in ("train", "training"):
            if turn.get(name) not in (None, "") and truth_of(turn[name], name):
                raise unsupported(name, f"asks to learn a {role} turn, and only replies are scored")
        is_object = isinstance(content, dict) or (
            isinstance(content, list)
            and not all(isinstance(x, dict) and "text" in x for x in content)
        )
        if role == "tool" and is_object:
            content = json.dumps(json_of(content, "a tool's result"), ensure_ascii=False)
        message = {"role": role, "content": text_of(content)}
    return message | {x: text_of(turn[x]) for x in ("name", "tool_call_id") if turn.get(x)}


def _joined_texts(first: Message, second: Message, name: str) -> dict[str, str]:
    text = "\n\n".join(filter(None, (first.get(name), second.get(name))))
    return {name: text} if text or name == "content" else {}


def _continues(first: Message, second: Message) -> bool:
    if first.get("tool_calls") and second["content"]:  # the text would move before the call
        return False
    alike = all(first.get(key) == second.get(key) for key in ("role", "name", SCORED))
    return alike and first["role"] != "tool"


def with_neighbours_joined(messages: list[Message]) -> list[Message]:
    """Most templates need the roles to alternate. Each result of a tool stays a message."""
    joined: list[Message] = []
    for message in messages:
        if not joined or not _continues(last := joined[-1], message):
            joined.append(message)
        else:
            joined[-1] = last | _joined_texts(last, message, "content")
            joined[-1] |= _joined_texts(last, message, "reasoning_content")
            if calls := [*last.get("tool_calls", ()), *message.get("tool_calls", ())]:
                joined[-1]["tool_calls"] = calls
    return joined
