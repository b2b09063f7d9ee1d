"""Renders sample conversations, to learn what a chat template writes around its messages.

`tokenization.chat` renders with `transformers`, whose import alone takes more memory than an export
may use. This module sets up the same Jinja dialect directly.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from pretrainer.core.errors import first_line
from pretrainer.tokenization.chat import FIXED_DATE, Unrenderable
from pretrainer.tokenization.tokenizer import Tokenizer

# Placeholders for the contents of messages. No template contains these words.
QUESTION, REPLY, FOLLOW_UP = "Quozzle", "Ryzzik", "Fozzwick"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def conversation(roles: str, contents: Sequence[str]) -> list[dict[str, Any]]:
    """Build messages from role names that are separated by spaces, and their contents."""
    pairs = zip(roles.split(), contents, strict=False)
    return [{"role": role, "content": content} for role, content in pairs]


def token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the special tokens that a template can name, such as `bos_token`."""
    ids = {"eos": tokenizer.end_id or 0, **tokenizer.special_ids}
    return {f"{role}_token": tokenizer.id_to_token(id_) or "" for role, id_ in ids.items()}


def _refuse(message: str) -> NoReturn:
    raise Unrenderable(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class TemplateProbe:
    """A compiled chat template. Raises `Unrenderable` if it is not valid Jinja."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        values: dict[str, Any] = {"tools": None, "documents": None, **token_variables(tokenizer)}
        values |= {"raise_exception": _refuse, "strftime_now": FIXED_DATE.strftime}
        # A `generation` block only marks text, so an empty `with` block renders the same.
        source = _GENERATION_TAG.sub(r"\1\2with\3", source)
        try:
            self._template = environment.from_string(source, values)
        except Exception as error:
            raise Unrenderable(first_line(error)) from None

    def render(
        self, messages: Sequence[Mapping[str, Any]], prompt: bool = True, **options: Any
    ) -> str | None:
        """Return a conversation's text, or None if the template refuses it."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt, **options)
        except Exception:  # a template can raise anything
            return None

    def first_prompt(self) -> str:
        """Return the prompt for a conversation that has only the user's message `QUESTION`."""
        return self.render(conversation("user", [QUESTION])) or ""

    def texts_after_reply(self) -> list[str]:
        """Return the text that follows a reply, when it is the last turn and when it is not."""
        turns = conversation("user assistant user", [QUESTION, REPLY, FOLLOW_UP])
        texts = [self.render(turns[:2], prompt=False), self.render(turns)]
        return [(text or "").partition(REPLY)[2].partition(FOLLOW_UP)[0] for text in texts]


def probe_of(source: str | None, tokenizer: Tokenizer) -> TemplateProbe | None:
    """Return a probe of a chat template, or None if there is none or it does not work."""
    if not source:
        return None
    try:
        probe = TemplateProbe(source, tokenizer)
    except Unrenderable:
        return None
    return probe if QUESTION in probe.first_prompt() else None


def special_tokens_in(text: str, tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the special tokens that `text` spells, in order."""
    ids = {tokenizer.id_to_token(id_) or "": id_ for id_ in tokenizer.all_special_ids}
    pattern = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
    return [ids[token] for token in re.findall(pattern, text)]
