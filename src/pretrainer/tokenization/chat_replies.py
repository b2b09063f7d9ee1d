"""Finding the replies in the text that a chat template makes of a conversation.

A template is a program, which may wrap a reply in thoughts and tool calls. So a reply is found by
its neighbours: it starts where the prompt for it would end, and ends with the last token that ends
a reply before the next turn.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from pretrainer.tokenization.chat import (
    CLOSE,
    OPEN,
    SCORED,
    STAND_IN,
    Chat,
    Messages,
    Rendered,
    Unrenderable,
    shared_start,
)

Options = Mapping[str, Any]
_MARK = re.compile(rf"{OPEN}(\d+){CLOSE}")
_SPECIAL = re.compile(rf"{STAND_IN}\d+{STAND_IN}")
_BLANKS = re.compile(r"\s*")
_WORD = "Zyzzyva"  # which no template has of its own
_ASK, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
_FUNCTION = {"description": "Looks.", "parameters": {"type": "object", "properties": {}}}


def _call(name: str, content: str = "") -> dict[str, Any]:
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _tools(name: str) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": {"name": name, **_FUNCTION}}]}


# For each thing that a template may pass over, a conversation that has _WORD only there.
_PROBES: dict[str, tuple[Messages, Options]] = {
    "tools": ([_ASK, _ANSWER], _tools(_WORD)),
    "documents": ([_ASK, _ANSWER], {"documents": [{"title": _WORD, "text": _WORD}]}),
    "tool_calls": ([_ASK, _call(_WORD)], _tools("look")),
    "text beside tool_calls": ([_ASK, _call("look", _WORD)], _tools("look")),
    "reasoning_content": ([_ASK, _ANSWER | {"reasoning_content": _WORD}], {}),
    "<think>": ([_ASK, _ANSWER | {"content": f"<think>\n{_WORD}\n</think>\n\nHello"}], {}),
}


def _features(messages: Messages, options: Options) -> Iterator[str]:
    yield from (name for name in ("tools", "documents") if options.get(name))
    for message in (x for x in messages if x["role"] == "assistant"):
        yield from (name for name in ("tool_calls", "reasoning_content") if message.get(name))
        if message.get("tool_calls") and message["content"].strip():
            yield "text beside tool_calls"
        if message.get(SCORED, True) and "</think>" in message["content"]:
            yield "<think>"


def _marked(messages: Messages) -> Messages:
    """Number each turn but the replies, inside any white space, which a template may trim."""

    def mark(number: int, text: str) -> str:
        end = len(text.rstrip())
        return f"{text[:end]}{OPEN}{number}{CLOSE}{text[end:]}"

    return [
        x if x["role"] == "assistant" or not x["content"].strip() else
        {**x, "content": mark(number, x["content"])}
        for number, x in enumerate(messages)
    ]  # fmt: skip


def _with_call_ids(messages: Messages) -> Messages:
    """Mistral's templates want nine letters or digits on each call, and on its result."""
    result, waiting, count = [], list[str](), 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [f"call{count + number:05}" for number in range(len(calls))]
            named = [call | {"id": name} for call, name in zip(calls, waiting, strict=True)]
            message, count = {**message, "tool_calls": named}, count + len(calls)
        elif message["role"] == "tool" and waiting:
            message = {**message, "tool_call_id": waiting.pop(0)}
        result.append(message)
    return result


def _without_greeting(messages: Messages) -> Messages:
    first = next(number for number, x in enumerate(messages) if x["role"] == "user")
    return [x for number, x in enumerate(messages) if number >= first or x["role"] == "system"]


class ReplyFinder:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._keeps = cache(self._probe)
        self._openings: dict[str, str] = {}
        self.greetings_dropped = 0

    def _probe(self, feature: str) -> bool:
        messages, options = _PROBES[feature]
        with suppress(Unrenderable):
            return _WORD in self._chat.text(messages, options=options)
        return False

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """Matches the tokens that end a last reply, an earlier one and a tool call."""
        endings = {f"{STAND_IN}{self._chat.stop_id}{STAND_IN}"}
        earlier: tuple[Messages, Options] = [_ASK, _ANSWER | {"content": _WORD}, _ASK, _ANSWER], {}
        for messages, options in (earlier, _PROBES["tool_calls"]):
            with suppress(Unrenderable):
                rest = self._chat.text(messages, options=options).partition(_WORD)[2]
                found = _SPECIAL.findall(rest)
                if "tools" not in options:
                    endings.update(found[:1])
                elif not endings.intersection(found):
                    endings.update(found[-1:])
        ending = f"(?:{'|'.join(endings)})"
        if (end := f"{STAND_IN}{self._chat.tokenizer.end_id}{STAND_IN}") in endings:
            return re.compile(f"(?<!{end}){ending}")  # a second one opens the next turn
        return re.compile(f"{ending}(?:{end})?")

    def _opening(self, marked: Messages, number: int, options: Options) -> str:
        """Return what a prompt has after the text of turn `number`, for a model to go on from."""
        system = marked[0]["content"] if marked[0]["role"] == "system" else None
        key = json.dumps([marked[number]["role"], number > 1, system, options])
        if key not in self._openings:
            if len(self._openings) > 64:
                self._openings.clear()
            prompt = self._chat.text(marked[: number + 1], True, options)
            self._openings[key] = prompt.rpartition(f"{OPEN}{number}{CLOSE}")[2].lstrip()
        return self._openings[key]

    def _places(self, messages: Messages, marked_text: str) -> dict[int, int]:
        """Return where each marked turn's text ends, in the text without marks."""
        places, removed = {}, 0
        for found in _MARK.finditer(marked_text):
            places[int(found[1])] = found.start() - removed
            removed += len(found[0])
        for number, message in enumerate(messages):
            if (
                message["role"] != "assistant"
                and message["content"].strip()
                and number not in places
            ):
                raise Unrenderable(f"the chat template leaves out its {message['role']} turn")
        return places

    def _end(self, text: str, start: int, limit: int, said: str, alone: bool) -> int:
        """Return where a reply ends. It is `alone` if no other turn lies before `limit`."""
        if (at := text.find(said, start, limit)) < 0:
            raise Unrenderable("the chat template changes a reply, so that it cannot be found")
        ends = [found.end() for found in self._ending.finditer(text, at + len(said), limit)]
        if not ends:
            return text.rfind(said, start, limit) + len(said)
        return ends[-1] if alone else ends[0]

    def _render(self, messages: Messages, options: Options) -> Rendered:
        marked, text = _marked(messages), self._chat.text(messages, options=options)
        marked_text = self._chat.text(marked, options=options)
        if _MARK.sub("", marked_text) != text:
            raise Unrenderable("the chat template changes a turn, so that it cannot be found")
        places, replies, end = self._places(messages, marked_text), [], 0
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            said = message["content"].rpartition("</think>")[2].strip()
            if calls := message.get("tool_calls"):
                said = calls[-1]["function"]["name"]
            limit = min((at for n, at in places.items() if n > number), default=len(text))
            if number - 1 in places:
                start = _after(text, places[number - 1], self._opening(marked, number - 1, options))
            else:  # it follows another reply or an empty turn, so go by its own text
                start = max(end, text.rfind(message["content"].strip() or said, end, limit))
            if message.get(SCORED, True):
                alone = number + 1 in places or number + 1 == len(messages)
                replies.append((start, end := self._end(text, start, limit, said, alone)))
        return Rendered(text, replies)

    def render(self, messages: Messages, options: Options) -> Rendered:
        """Render a conversation, or say what of it the template would lose."""
        for feature in _features(messages, options):
            if not self._keeps(feature):
                raise Unrenderable(f"the chat template has no place for its {feature}", feature)
        try:
            return self._render(messages, options)
        except Unrenderable:
            if any(message.get("tool_calls") for message in messages):
                with suppress(Unrenderable):
                    return self._render(_with_call_ids(messages), options)
            if len(shorter := _without_greeting(messages)) == len(messages):
                raise
        self.greetings_dropped += 1
        return self.render(shorter, options)


def _after(text: str, at: int, opening: str) -> int:
    """Return where `text` goes beyond the prompt's `opening`, which follows blanks from `at` on."""
    if opening:
        at = _BLANKS.match(text, at).end()  # type: ignore[union-attr]
    shared = opening[: shared_start(text[at : at + len(opening)], opening)]
    if shared != opening and shared.count(STAND_IN) % 2:  # they part inside a special token
        return at + shared.rindex(STAND_IN)
    return at + len(shared if shared == opening else re.sub(r"<[^<>\s]*$", "", shared))
