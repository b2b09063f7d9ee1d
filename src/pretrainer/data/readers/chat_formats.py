"""Parses the record formats that hold a conversation: `messages`, ShareGPT, Alpaca and others."""

import re
from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.io.columns import ignored_fields, normalize_name
from pretrainer.data.readers.chat_turns import (
    REASONING_FIELDS,
    ROLES,
    Message,
    field_error,
    get_field,
    merge_consecutive,
    parse_bool,
    parse_json,
    parse_message,
    parse_text,
)
from pretrainer.tokenization.chat import SCORED

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt", "question")
REPLY_FIELDS = ("output", "completion", "response", "answer")
NOTHING_TO_SCORE = "nothing to score"
_FALLBACK_PROMPT_FIELDS = ("query", "problem", "input")
_PREFERENCE_FIELDS = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
}
_THOUGHT_FIELDS = (*REASONING_FIELDS, "complex_cot", "cot", "chain_of_thought")
_MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
# Fields that belong to a prompt or a reply, but have no standard position in it.
_UNPLACED_FIELDS = re.compile(
    r"passages?|paragraph|article|document|story|premise|evidence|options|choices|schema|table"
    r"|solution|rationale|explanation"
)
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[?\s*\{(?=\s*["'](role|from|content|value)["']).*["'](role|from)["']\s*:\s*["']"""
    rf"""({"|".join(ROLES)})["']""",
    re.DOTALL,
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")  # as in Anthropic's HH-RLHF


class SkipRecord(Exception):
    """The record marks itself as not for training. The message is the reason for the skip count."""


def _has_content(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


class ChatParser:
    """Extracts the conversation, or the preference pair, from one record."""

    def __init__(self, record: Mapping[str, Any], reading: Reading) -> None:
        self._reading = reading
        self._ignored = ignored_fields(reading)
        if isinstance(inner := record.get("input"), dict) and "messages" in inner:  # OpenAI's DPO
            record = {**record, "input": None, **inner}
        self._record = {
            key: value for key, value in record.items() if normalize_name(key) not in self._ignored
        }
        # The non-empty fields, by normalized name.
        self._fields = {
            normalize_name(key): value
            for key, value in self._record.items()
            if value not in (None, "", [])
        }
        for name in _MEDIA_FIELDS:
            if name in self._fields:
                raise field_error(name, "holds media, and a chat is trained on text alone")

    def _lookup(self, names: tuple[str, ...]) -> Any:
        return next((self._fields[name] for name in names if name in self._fields), None)

    def _parse_turns(self, value: Any, role: str) -> list[Message]:
        """Parse a list of turns, one turn, or a bare text, which gets the given `role`."""
        if isinstance(value, str) and _TURNS_AS_TEXT.match(value):
            value = parse_json(value, "a list of turns")
        if value is not None and not isinstance(value, list | dict):
            value = {"role": role, "content": value}
        if not isinstance(value, list):
            value = [value] if value else []
        return [parse_message(turn, self._ignored) for turn in value]

    def _history(self) -> list[Message]:
        """Parse the `history` field, a list of turns or of [question, reply] pairs."""
        history = parse_json(self._lookup(("history",)) or [], "history")
        if isinstance(history, list) and all(isinstance(x, dict) for x in history):
            return self._parse_turns(history, "user")
        if not isinstance(history, list) or any(
            not isinstance(pair, list) or len(pair) != 2 for pair in history
        ):
            problem = "expected [question, reply] pairs in `history`. Correct it"
            raise BadRecord("not a turn", problem)
        messages = []
        for question, reply in history:
            messages += self._parse_turns(question, "user") + self._parse_turns(reply, "assistant")
        return messages

    def _with_system(self, turns: list[Message]) -> list[Message]:
        """Prepend the record's system prompt, unless the turns already start with one."""
        if not turns or turns[0]["role"] == "system":
            return turns
        return self._parse_turns(self._lookup(_SYSTEM_FIELDS), "system") + turns

    def _prompt_turns(self) -> list[Message]:
        """Return the record's turns, except for a reply that is in a separate field."""
        given = get_field(self._record, (*MESSAGE_FIELDS, *PROMPT_FIELDS), self._reading.text_field)
        additions = [name for name in ("context", "input") if name in self._fields]
        if given is None and self._reading.text_field == "auto":
            given = self._lookup(_FALLBACK_PROMPT_FIELDS)
        turns = self._parse_turns(given, "user")
        if len(turns) == 1:
            extra_texts = [
                parse_text(self._fields[name])
                for name in additions[::-1]
                if self._fields[name] is not given
            ]
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], *extra_texts]))
        return self._with_system(self._history() + turns) if turns else []

    def _with_thought(self, replies: list[Message]) -> list[Message]:
        """Attach the record's reasoning field to the last reply, unless it is already there."""
        thought = self._lookup(_THOUGHT_FIELDS)
        if isinstance(thought, str) and thought.strip() and replies:
            last = replies[-1]
            if "reasoning_content" not in last and thought.strip() not in last["content"]:
                return [*replies[:-1], last | {"reasoning_content": parse_text(thought)}]
        return replies

    def _check_unplaced_fields(self, turns: list[Message]) -> None:
        """Reject a field that the reply may depend on, unless its text is already in the turns."""
        if (self._reading.text_field, self._reading.pair_field) != ("auto", "auto"):
            return
        # A list of messages is taken to be complete.
        if self._lookup(MESSAGE_FIELDS) is not None:
            return
        for name in filter(_UNPLACED_FIELDS.fullmatch, self._fields):
            value = self._fields[name]
            parts = value if isinstance(value, list) else [value]
            text = "".join(turn["content"] for turn in turns)
            if not all(str(part).strip() in text for part in parts):
                problem = (
                    f"the field {name!r} would be left out. Join it to the prompt or the reply, "
                    f"name the reply with data.pair_field, set 'data.ignore_fields=[{name}]'"
                )
                raise BadRecord(f"has {name}", problem)

    def _no_prompt_error(self) -> BadRecord:
        return BadRecord(
            "no conversation",
            f"there is no conversation or prompt among the fields {list(self._record)[:12]}. Use "
            "messages, conversations, or a field of its own for the prompt, which data.text_field "
            "can name",
        )

    def _finish(self, turns: list[Message]) -> list[Message]:
        """Validate the turns, and drop those after the last reply that has a loss."""
        turns = merge_consecutive(turns)
        self._check_unplaced_fields(turns)
        first_prompt = next(
            (i for i, turn in enumerate(turns) if turn["role"] == "user"), len(turns)
        )
        replies = [
            i for i, turn in enumerate(turns) if turn["role"] == "assistant" and i > first_prompt
        ]
        if not replies:
            problem = "no reply follows a user's turn, so nothing is scored. Add one"
            raise BadRecord(NOTHING_TO_SCORE, problem)
        if not (scored := [number for number in replies if turns[number][SCORED]]):
            raise SkipRecord("no reply is marked to be learnt")
        if not all(_has_content(turns[number]) for number in scored):
            raise BadRecord("empty reply", "a reply is empty. Fill it in")
        return [*_without_loss(turns[:first_prompt]), *turns[first_prompt : scored[-1] + 1]]

    def conversation(self) -> list[Message]:
        """Return the messages of a record for supervised fine-tuning."""
        for name in ("label", "kto_tag"):  # KTO's fields; any other value is a category
            if str(self._fields.get(name)).lower() in ("false", "0", "0.0"):
                if name == "label" and str(self._fields[name]).lower() != "false":
                    raise field_error(name, "is 0, which may be a category or mark a bad reply")
                raise SkipRecord(f"its {name} is false")
        if "labels" in self._fields and "completions" in self._fields:
            raise field_error("labels", "rates each step of a reply, which is for a reward model")
        if not (turns := self._prompt_turns()):
            raise self._no_prompt_error()
        replies = self._parse_turns(
            get_field(self._record, (*REPLY_FIELDS, "solution"), self._reading.pair_field),
            "assistant",
        )
        is_complete = self._reading.text_field != "auto" or self._lookup(MESSAGE_FIELDS) is not None
        if turns[-1]["role"] == "assistant" and (is_complete or not replies):
            return self._finish(self._with_thought(turns))
        prompt = self._lookup(("prompt",)) if self._lookup(MESSAGE_FIELDS) is None else None
        if isinstance(prompt, list) or _TURNS_AS_TEXT.match(str(prompt)):
            turns = _without_loss(turns)  # as in TRL, only the completion has a loss
        return self._finish(turns + self._with_thought(replies))

    def _preference_side(self, name: str) -> list[Message]:
        """Return the `chosen` or the `rejected` conversation, including its prompt."""
        value = self._lookup(_PREFERENCE_FIELDS[name])
        if isinstance(value, str) and (parts := _SPEAKER.split(value))[:2] == ["", "Human"]:
            turn_pairs = zip(parts[1::2], parts[2::2], strict=True)
            value = [{"role": role, "content": content} for role, content in turn_pairs]
        if not (turns := self._parse_turns(value, "assistant")):
            raise BadRecord("missing field", f"the record has no field {name!r}. Add it")
        if turns[0]["role"] in ("system", "user"):
            return self._finish(self._with_system(turns))
        is_a_side = any(
            normalize_name(self._reading.text_field) in names
            for names in _PREFERENCE_FIELDS.values()
        )
        if is_a_side or not (opening := self._prompt_turns()):
            raise self._no_prompt_error()
        # `messages` may end with a copy of the chosen reply.
        while opening and opening[-1]["role"] == "assistant":
            opening.pop()
        return self._finish(_without_loss(opening) + turns)

    def preference(self) -> list[list[Message]]:
        """Return the chosen and the rejected conversation, with a loss only where they differ."""
        chosen, rejected = sides = [self._preference_side(name) for name in _PREFERENCE_FIELDS]
        if _without_loss(chosen) == _without_loss(rejected):
            raise SkipRecord("chosen equals rejected")
        pairs = zip(_without_loss(chosen), _without_loss(rejected), strict=False)
        shared = next((n for n, (one, other) in enumerate(pairs) if one != other), None)
        if shared is None or any(
            turn["role"] in ("system", "user") for side in sides for turn in side[shared:]
        ):
            problem = "chosen and rejected differ before their last replies. Give them one prompt"
            raise BadRecord("two prompts", problem)
        return [_without_loss(side[:shared]) + side[shared:] for side in sides]

    def template_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `apply_chat_template`, such as `tools`."""
        options = parse_json(self._lookup(("chat_template_kwargs",)) or {}, "chat_template_kwargs")
        if not isinstance(options, dict):
            raise field_error("chat_template_kwargs", "is not an object")
        if "enable_thinking" in self._fields:
            options = options | {
                "enable_thinking": parse_bool(self._fields["enable_thinking"], "enable_thinking")
            }
        for key, names in {"tools": ("tools", "functions"), "documents": ("documents",)}.items():
            if entries := parse_json(self._lookup(names) or [], key):
                if not isinstance(entries, list) or not all(isinstance(x, dict) for x in entries):
                    raise field_error(key, "is not a list of objects")
                options = options | {key: entries}
        # ShareGPT's and OpenAI's older form list bare functions.
        if "tools" in options and ("functions" in self._fields or "conversations" in self._fields):
            bare = [x.get("function", x) for x in options["tools"]]
            options["tools"] = [{"type": "function", "function": function} for function in bare]
        return options


def _without_loss(turns: list[Message]) -> list[Message]:
    return [turn | {SCORED: False} if SCORED in turn else turn for turn in turns]
