"""Locating the assistant's replies in the text that a chat template renders.

A template may wrap a reply in reasoning and tool calls, so a reply is located from the turns around
it. It starts where its generation prompt would end, and it ends with the last end-of-reply token
before the next turn.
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
    common_prefix_length,
)

Options = Mapping[str, Any]
_MARK = re.compile(rf"{OPEN}(\d+){CLOSE}")
_SPECIAL = re.compile(rf"{STAND_IN}\d+{STAND_IN}")
_WHITESPACE = re.compile(r"\s*")
_PROBE_WORD = "Zyzzyva"  # no template contains this word
_ASK, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
_FUNCTION = {"description": "Looks.", "parameters": {"type": "object", "properties": {}}}


def _tool_call(name: str, content: str = "") -> dict[str, Any]:
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _tools(name: str) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": {"name": name, **_FUNCTION}}]}


# For each feature that a template may drop, a conversation with _PROBE_WORD only in that feature.
_PROBES: dict[str, tuple[Messages, Options]] = {
    "tools": ([_ASK, _ANSWER], _tools(_PROBE_WORD)),
    "documents": ([_ASK, _ANSWER], {"documents": [{"title": _PROBE_WORD, "text": _PROBE_WORD}]}),
    "tool_calls": ([_ASK, _tool_call(_PROBE_WORD)], _tools("look")),
    "text beside tool_calls": ([_ASK, _tool_call("look", _PROBE_WORD)], _tools("look")),
    "reasoning_content": ([_ASK, _ANSWER | {"reasoning_content": _PROBE_WORD}], {}),
    "<think>": ([_ASK, _ANSWER | {"content": f"<think>\n{_PROBE_WORD}\n</think>\n\nHello"}], {}),
}


def _used_features(messages: Messages, options: Options) -> Iterator[str]:
    """Yield the keys of `_PROBES` that a conversation uses."""
    yield from (name for name in ("tools", "documents") if options.get(name))
    for message in (x for x in messages if x["role"] == "assistant"):
        yield from (name for name in ("tool_calls", "reasoning_content") if message.get(name))
        if message.get("tool_calls") and message["content"].strip():
            yield "text beside tool_calls"
        if message.get(SCORED, True) and "</think>" in message["content"]:
            yield "<think>"


def _mark_turns(messages: Messages) -> Messages:
    """Append its index to each non-assistant turn, inside whitespace that a template may trim."""
    marked = list(messages)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and message["content"].strip():
            text = message["content"]
            end = len(text.rstrip())
            marked[index] = {**message, "content": f"{text[:end]}{OPEN}{index}{CLOSE}{text[end:]}"}
    return marked


def _with_call_ids(messages: Messages) -> Messages:
    """Give each tool call and its result a nine-character id, which Mistral's templates require."""
    result = []
    waiting: list[str] = []  # ids of the calls that have no result yet
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [f"call{count + number:05}" for number in range(len(calls))]
            named = [call | {"id": name} for call, name in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": named}
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            message = {**message, "tool_call_id": waiting.pop(0)}
        result.append(message)
    return result


def _without_greeting(messages: Messages) -> Messages:
    """Drop the turns before the first user turn, except for system turns."""
    first = next(n for n, turn in enumerate(messages) if turn["role"] == "user")
    return [turn for n, turn in enumerate(messages) if n >= first or turn["role"] == "system"]


class ReplyFinder:
    """Renders conversations and locates their replies, including reasoning and tool calls."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._supports = cache(self._probe)
        self._generation_prompts: dict[str, str] = {}
        self.greetings_dropped = 0

    def _probe(self, feature: str) -> bool:
        """Return whether the template renders `feature`, a key of `_PROBES`."""
        messages, options = _PROBES[feature]
        with suppress(Unrenderable):
            return _PROBE_WORD in self._chat.text(messages, options=options)
        return False

    @cached_property
    def _end_pattern(self) -> re.Pattern[str]:
        """A pattern for the tokens that end the last reply, an earlier reply or a tool call."""
        stop_tokens = {f"{STAND_IN}{self._chat.stop_id}{STAND_IN}"}
        two_replies: Messages = [_ASK, _ANSWER | {"content": _PROBE_WORD}, _ASK, _ANSWER]
        probes: list[tuple[Messages, Options]] = [(two_replies, {}), _PROBES["tool_calls"]]
        for messages, options in probes:
            with suppress(Unrenderable):
                rest = self._chat.text(messages, options=options).partition(_PROBE_WORD)[2]
                tokens = _SPECIAL.findall(rest)
                if "tools" not in options:
                    stop_tokens.update(tokens[:1])
                elif not stop_tokens.intersection(tokens):
                    stop_tokens.update(tokens[-1:])
        stop_pattern = f"(?:{'|'.join(stop_tokens)})"
        end = f"{STAND_IN}{self._chat.tokenizer.end_id}{STAND_IN}"
        if end in stop_tokens:
            return re.compile(f"(?<!{end}){stop_pattern}")  # a second EOS opens the next turn
        return re.compile(f"{stop_pattern}(?:{end})?")

    def _generation_prompt(self, marked: Messages, index: int, options: Options) -> str:
        """Return the text that a generation prompt has after the content of turn `index`."""
        system = marked[0]["content"] if marked[0]["role"] == "system" else None
        key = json.dumps([marked[index]["role"], index > 1, system, options])
        if key not in self._generation_prompts:
            if len(self._generation_prompts) > 64:
                self._generation_prompts.clear()
            prompt = self._chat.text(marked[: index + 1], True, options)
            self._generation_prompts[key] = prompt.rpartition(f"{OPEN}{index}{CLOSE}")[2].lstrip()
        return self._generation_prompts[key]

    def _find_turn_ends(self, messages: Messages, marked_text: str) -> dict[int, int]:
        """Map the index of each marked turn to where its content ends in the unmarked text."""
        turn_ends = {}
        removed = 0
        for match in _MARK.finditer(marked_text):
            turn_ends[int(match[1])] = match.start() - removed
            removed += len(match[0])
        for index, message in enumerate(messages):
            is_marked = message["role"] != "assistant" and message["content"].strip()
            if is_marked and index not in turn_ends:
                raise Unrenderable(f"the chat template leaves out its {message['role']} turn")
        return turn_ends

    def _find_reply_end(self, text: str, start: int, limit: int, anchor: str, alone: bool) -> int:
        """Return the end offset of the reply that contains `anchor` between `start` and `limit`.

        `alone` says that no other turn lies before `limit`, so the last end token there is the
        reply's.
        """
        at = text.find(anchor, start, limit)
        if at < 0:
            raise Unrenderable("the chat template changes a reply, so that it cannot be found")
        ends = [match.end() for match in self._end_pattern.finditer(text, at + len(anchor), limit)]
        if not ends:
            return text.rfind(anchor, start, limit) + len(anchor)
        return ends[-1] if alone else ends[0]

    def _render(self, messages: Messages, options: Options) -> Rendered:
        marked = _mark_turns(messages)
        text = self._chat.text(messages, options=options)
        marked_text = self._chat.text(marked, options=options)
        if _MARK.sub("", marked_text) != text:
            raise Unrenderable("the chat template changes a turn, so that it cannot be found")
        turn_ends = self._find_turn_ends(messages, marked_text)
        replies = []
        end = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            anchor = message["content"].rpartition("</think>")[2].strip()
            if calls := message.get("tool_calls"):
                anchor = calls[-1]["function"]["name"]
            limit = min((at for n, at in turn_ends.items() if n > index), default=len(text))
            if index - 1 in turn_ends:
                prompt = self._generation_prompt(marked, index - 1, options)
                start = _skip_prompt(text, turn_ends[index - 1], prompt)
            else:  # the reply follows another reply or an empty turn, so search for its content
                start = max(end, text.rfind(message["content"].strip() or anchor, end, limit))
            if message.get(SCORED, True):
                alone = index + 1 in turn_ends or index + 1 == len(messages)
                end = self._find_reply_end(text, start, limit, anchor, alone)
                replies.append((start, end))
        return Rendered(text, replies)

    def render(self, messages: Messages, options: Options) -> Rendered:
        """Render a conversation, or raise Unrenderable if the template would drop a part of it.

        After a failure it retries with ids on the tool calls, and then without the assistant's
        opening greeting.
        """
        for feature in _used_features(messages, options):
            if not self._supports(feature):
                raise Unrenderable(f"the chat template has no place for its {feature}", feature)
        try:
            return self._render(messages, options)
        except Unrenderable:
            if any(message.get("tool_calls") for message in messages):
                with suppress(Unrenderable):
                    return self._render(_with_call_ids(messages), options)
            shorter = _without_greeting(messages)
            if len(shorter) == len(messages):
                raise
        self.greetings_dropped += 1
        return self.render(shorter, options)


def _skip_prompt(text: str, at: int, prompt: str) -> int:
    """Return the offset at which `text` stops matching `prompt`, starting from `at`.

    Whitespace at `at` is skipped first. The result never falls inside a special token or a `<tag>`.
    """
    if prompt:
        at = _WHITESPACE.match(text, at).end()  # type: ignore[union-attr]
    shared = prompt[: common_prefix_length(text[at : at + len(prompt)], prompt)]
    if shared != prompt and shared.count(STAND_IN) % 2:  # they diverge inside a special token
        return at + shared.rindex(STAND_IN)
    return at + len(shared if shared == prompt else re.sub(r"<[^<>\s]*$", "", shared))
