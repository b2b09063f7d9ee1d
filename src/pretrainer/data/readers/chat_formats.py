"""The forms in which a record holds a conversation: `messages`, ShareGPT, Alpaca, or a pair."""

import re
from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import BadRecord
from pretrainer.data.config import Reading
from pretrainer.data.io.columns import field_name, ignored_fields
from pretrainer.data.readers.chat_turns import (
    REASONING_FIELDS,
    ROLES,
    Message,
    field,
    json_of,
    message_of,
    text_of,
    truth_of,
    unsupported,
    with_neighbours_joined,
)
from pretrainer.tokenization.chat import SCORED

LISTS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question")
REPLIES = ("output", "completion", "response", "answer")
NOTHING_TO_SCORE = "nothing to score"
_OTHER_PROMPTS = ("query", "problem", "input")
_SIDES = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
}
_THOUGHTS = (*REASONING_FIELDS, "complex_cot", "cot", "chain_of_thought")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
# Parts of a prompt or a reply that have no agreed place in it.
_LOOSE_PARTS = re.compile(
    r"passages?|paragraph|article|document|story|premise|evidence|options|choices|schema|table"
    r"|solution|rationale|explanation"
)
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[?\s*\{(?=\s*["'](role|from|content|value)["']).*["'](role|from)["']\s*:\s*["']"""
    rf"""({"|".join(ROLES)})["']""",
    re.DOTALL,
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")  # as in Anthropic's HH-RLHF


class Unwanted(Exception):
    """The record itself says that it is not to be learnt. The message is the reason to count."""


def _says_anything(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


class RecordParser:
    """Reads the conversations of one record."""

    def __init__(self, record: Mapping[str, Any], reading: Reading) -> None:
        self._reading, self._ignored = reading, ignored_fields(reading)
        if isinstance(inner := record.get("input"), dict) and "messages" in inner:  # OpenAI's DPO
            record = {**record, "input": None, **inner}
        self._record = {k: x for k, x in record.items() if field_name(k) not in self._ignored}
        self._plain = {field_name(k): x for k, x in self._record.items() if x not in (None, "", [])}
        for name in _MEDIA:
            if name in self._plain:
                raise unsupported(name, "holds media, and a chat is trained on text alone")

    def _first(self, names: tuple[str, ...]) -> Any:
        return next((self._plain[name] for name in names if name in self._plain), None)

    def _turns(self, value: Any, role: str) -> list[Message]:
        """Read a list of turns, one turn, or a bare text, which is then of this `role`."""
        if isinstance(value, str) and _TURNS_AS_TEXT.match(value):
            value = json_of(value, "a list of turns")
        if value is not None and not isinstance(value, list | dict):
            value = {"role": role, "content": value}
        turns = value if isinstance(value, list) else [value] if value else []
        return [message_of(turn, self._ignored) for turn in turns]

    def _history(self) -> list[Message]:
        history = json_of(self._first(("history",)) or [], "history")
        if isinstance(history, list) and all(isinstance(x, dict) for x in history):
            return self._turns(history, "user")
        if not isinstance(history, list) or any(
            not isinstance(pair, list) or len(pair) != 2 for pair in history
        ):
            problem = "expected [question, reply] pairs in `history`. Correct it"
            raise BadRecord("not a turn", problem)
        pairs = (self._turns(ask, "user") + self._turns(x, "assistant") for ask, x in history)
        return [message for pair in pairs for message in pair]

    def _with_system(self, turns: list[Message]) -> list[Message]:
        """Put the record's system text first, unless the turns have their own."""
        if not turns or turns[0]["role"] == "system":
            return turns
        return self._turns(self._first(_SYSTEMS), "system") + turns

    def _opening(self) -> list[Message]:
        """Return the turns, but for any reply that has a field of its own."""
        given = field(self._record, (*LISTS, *PROMPTS), self._reading.text_field)
        additions = [x for x in ("context", "input") if x in self._plain]
        if given is None and self._reading.text_field == "auto":
            given = self._first(_OTHER_PROMPTS)
        turns = self._turns(given, "user")
        if len(turns) == 1:
            more = [text_of(self._plain[x]) for x in additions[::-1] if self._plain[x] is not given]
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], *more]))
        return self._with_system(self._history() + turns) if turns else []

    def _with_thought(self, replies: list[Message]) -> list[Message]:
        thought = self._first(_THOUGHTS)
        if isinstance(thought, str) and thought.strip() and replies:
            last = replies[-1]
            if "reasoning_content" not in last and thought.strip() not in last["content"]:
                return [*replies[:-1], last | {"reasoning_content": text_of(thought)}]
        return replies

    def _require_no_loose_part(self, turns: list[Message]) -> None:
        """Refuse a field that a reply may depend on, unless the turns have its text already."""
        if (self._reading.text_field, self._reading.pair_field) != ("auto", "auto"):
            return
        if self._first(LISTS) is not None:  # such a record has been put together by its makers
            return
        for name in filter(_LOOSE_PARTS.fullmatch, self._plain):
            value = self._plain[name]
            parts = value if isinstance(value, list) else [value]
            said = "".join(turn["content"] for turn in turns)
            if not all(str(part).strip() in said for part in parts):
                problem = (
                    f"the field {name!r} would be left out. Join it to the prompt or the reply, "
                    f"name the reply with data.pair_field, set 'data.ignore_fields=[{name}]'"
                )
                raise BadRecord(f"has {name}", problem)

    def _no_prompt(self) -> BadRecord:
        return BadRecord(
            "no conversation",
            f"there is no conversation or prompt among the fields {list(self._record)[:12]}. Use "
            "messages, conversations, or a field of its own for the prompt, which data.text_field "
            "can name",
        )

    def _finished(self, turns: list[Message]) -> list[Message]:
        """Drop what follows the last scored reply, since it teaches nothing."""
        self._require_no_loose_part(turns := with_neighbours_joined(turns))
        first_prompt = next((n for n, x in enumerate(turns) if x["role"] == "user"), len(turns))
        replies = [n for n, x in enumerate(turns) if x["role"] == "assistant" and n > first_prompt]
        if not replies:
            problem = "no reply follows a user's turn, so nothing is scored. Add one"
            raise BadRecord(NOTHING_TO_SCORE, problem)
        if not (scored := [number for number in replies if turns[number][SCORED]]):
            raise Unwanted("no reply is marked to be learnt")
        if not all(_says_anything(turns[number]) for number in scored):
            raise BadRecord("empty reply", "a reply is empty. Fill it in")
        return [*_unscored(turns[:first_prompt]), *turns[first_prompt : scored[-1] + 1]]

    def conversation(self) -> list[Message]:
        for name in ("label", "kto_tag"):  # of KTO; any other value is a category
            if str(self._plain.get(name)).lower() in ("false", "0", "0.0"):
                if name == "label" and str(self._plain[name]).lower() != "false":
                    raise unsupported(name, "is 0, which may be a category or mark a bad reply")
                raise Unwanted(f"its {name} is false")
        if "labels" in self._plain and "completions" in self._plain:
            raise unsupported("labels", "rates each step of a reply, which is for a reward model")
        if not (turns := self._opening()):
            raise self._no_prompt()
        replies = self._turns(
            field(self._record, (*REPLIES, "solution"), self._reading.pair_field), "assistant"
        )
        is_whole = self._reading.text_field != "auto" or self._first(LISTS) is not None
        if turns[-1]["role"] == "assistant" and (is_whole or not replies):
            return self._finished(self._with_thought(turns))
        prompt = self._first(("prompt",)) if self._first(LISTS) is None else None
        if isinstance(prompt, list) or _TURNS_AS_TEXT.match(str(prompt)):
            turns = _unscored(turns)  # as in TRL, only the completion is learnt
        return self._finished(turns + self._with_thought(replies))

    def _side(self, name: str) -> list[Message]:
        value = self._first(_SIDES[name])
        if isinstance(value, str) and (parts := _SPEAKER.split(value))[:2] == ["", "Human"]:
            value = [
                {"role": x, "content": y} for x, y in zip(parts[1::2], parts[2::2], strict=True)
            ]
        if not (turns := self._turns(value, "assistant")):
            raise BadRecord("missing field", f"the record has no field {name!r}. Add it")
        if turns[0]["role"] in ("system", "user"):
            return self._finished(self._with_system(turns))
        is_a_side = any(field_name(self._reading.text_field) in names for names in _SIDES.values())
        if is_a_side or not (opening := self._opening()):
            raise self._no_prompt()
        while (
            opening and opening[-1]["role"] == "assistant"
        ):  # `messages` may repeat the chosen one
            opening.pop()
        return self._finished(_unscored(opening) + turns)

    def preference(self) -> list[list[Message]]:
        """Return the chosen and the rejected conversation, scored from where they differ."""
        chosen, rejected = sides = [self._side(name) for name in _SIDES]
        if _unscored(chosen) == _unscored(rejected):
            raise Unwanted("chosen equals rejected")
        pairs = zip(_unscored(chosen), _unscored(rejected), strict=False)
        shared = next((n for n, (one, other) in enumerate(pairs) if one != other), None)
        if shared is None or any(
            x["role"] in ("system", "user") for y in sides for x in y[shared:]
        ):
            problem = "chosen and rejected differ before their last replies. Give them one prompt"
            raise BadRecord("two prompts", problem)
        return [_unscored(side[:shared]) + side[shared:] for side in sides]

    def template_options(self) -> dict[str, Any]:
        """Return what `apply_chat_template` takes beside the messages."""
        options = json_of(self._first(("chat_template_kwargs",)) or {}, "chat_template_kwargs")
        if not isinstance(options, dict):
            raise unsupported("chat_template_kwargs", "is not an object")
        if "enable_thinking" in self._plain:
            options = options | {
                "enable_thinking": truth_of(self._plain["enable_thinking"], "enable_thinking")
            }
        for key, names in {"tools": ("tools", "functions"), "documents": ("documents",)}.items():
            if entries := json_of(self._first(names) or [], key):
                if not isinstance(entries, list) or not all(isinstance(x, dict) for x in entries):
                    raise unsupported(key, "is not a list of objects")
                options = options | {key: entries}
        # ShareGPT's and OpenAI's older form list bare functions.
        if "tools" in options and ("functions" in self._plain or "conversations" in self._plain):
            bare = [x.get("function", x) for x in options["tools"]]
            options["tools"] = [{"type": "function", "function": function} for function in bare]
        return options


def _unscored(turns: list[Message]) -> list[Message]:
    return [turn | {SCORED: False} if SCORED in turn else turn for turn in turns]
