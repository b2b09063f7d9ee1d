"""Conversations as tokens, through a tokenizer's chat template.

A conversation is rendered and tokenized once and whole, as at inference. Its replies are found by
their offsets, and what its messages say is never taken for a special token.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from pretrainer.core.errors import UserError, first_line, suggest
from pretrainer.core.files import user_path, value_digest
from pretrainer.core.text_files import read_text
from pretrainer.tokenization.chat_templates import TEMPLATES, Template
from pretrainer.tokenization.tokenizer import Tokenizer, for_plain_text

Messages = Sequence[Mapping[str, Any]]  # each with a role and a content
SCORED = "_scored"  # the key under which a reply says whether it is learnt
# Noncharacters, which stand around a reply, in a special token's text, and around its stand-in.
OPEN, CLOSE, BREAK, STAND_IN = MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3"
# Some templates print today's date, which would give a resumed run other data.
FIXED_DATE = date(2024, 7, 26)
_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


class Unrenderable(UserError):
    """The template refuses a conversation, or hides its replies."""

    def __init__(self, message: str = "", feature: str = "") -> None:
        super().__init__(message)
        self.feature = feature  # what the template would leave out


class Rendered(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # each with the token that ends it


def _strftime_now(pattern: str) -> str:
    return FIXED_DATE.strftime(str(pattern))


def shared_start(*rows: Sequence[Any]) -> int:
    """Return the length of the beginning that all `rows` have."""
    differing = (n for n, items in enumerate(zip(*rows, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, rows)))


def _marked(message: Mapping[str, str], opening: str) -> Mapping[str, str]:
    """The marks go inside any white space, which a template may trim."""
    if message["role"] != "assistant":
        return message
    text, core = message["content"], message["content"].strip()
    start = text.index(core)
    return {
        **message,
        "content": f"{text[:start]}{opening}{core}{CLOSE}{text[start + len(core) :]}",
    }


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template is not None
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        roles = tokenizer.special.items()
        self._named = {f"{role}_token": tokenizer.token(number) for role, number in roles}
        self._named.setdefault("eos_token", tokenizer.token(tokenizer.end_id or 0))
        self._ids = {tokenizer.token(number) or "": number for number in tokenizer.reserved}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.fingerprint = value_digest(self.template, self._named)

    @cached_property
    def _encoder(self) -> tuple[tokenizers.Tokenizer, np.ndarray]:
        """It finds special tokens only by their stand-ins. The array turns those into them."""
        description = json.loads(self.tokenizer.files["tokenizer.json"])
        added = {token["id"]: dict(token) for token in description["added_tokens"]}
        backend, names = for_plain_text(description), {}
        for number in self._ids.values():
            flags = {key: added.get(number, {}).get(key, False) for key in ("lstrip", "rstrip")}
            flags["normalized"] = added.get(number, {}).get("normalized", False)
            names[number] = tokenizers.AddedToken(f"{STAND_IN}{number}{STAND_IN}", **flags)
        backend.add_tokens(list(names.values()))
        stand_ins = {backend.token_to_id(name.content): number for number, name in names.items()}
        ids = np.arange(max([self.tokenizer.size, *stand_ins]) + 1)
        ids[list(stand_ins)] = list(stand_ins.values())
        return backend, ids

    def _escaped(self, value: Any) -> Any:
        """Break up the special tokens that users' strings spell, at any depth."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(x) for key, x in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def text(
        self, messages: Messages, prompt: bool = False, options: Mapping[str, Any] | None = None
    ) -> str:
        """Render messages, with a stand-in for each special token that the template writes."""
        # The public function takes only plain values, and so cannot be given our clock.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        shown = [{key: self._escaped(x[key]) for key in x if key != SCORED} for x in messages]
        for message in shown:
            if "reasoning_content" in message:  # under the name that gpt-oss reads, too
                message["thinking"] = message["reasoning_content"]
        values = {"tools": None, "documents": None, **self._escaped(options or {}), **self._named}
        values |= {"messages": shown, "add_generation_prompt": prompt}
        try:
            template = _compile_jinja_template(self.template)
            text = template.render(values | {"strftime_now": _strftime_now})
        except Exception as error:  # a template is a program
            raise Unrenderable(f"the chat template refuses it: {first_line(error)}") from None
        text = self._special.sub(lambda x: f"{STAND_IN}{self._ids[x[0]]}{STAND_IN}", text)
        return text.replace(BREAK, "")

    @cached_property
    def _around(self) -> tuple[str, str, int]:
        """What a model writes before a reply and after it, and the token that ends that."""
        prompt, whole = self.text(_PROBE[:1], True), self.text([_marked(x, OPEN) for x in _PROBE])
        found = re.search(f"(?s){OPEN}.*{CLOSE}(.*?{STAND_IN}(\\d+){STAND_IN})", whole)
        if not found:
            raise Unrenderable("the chat template does not end a reply with a special token")
        before = whole[len(prompt) : found.start()] if whole.startswith(prompt) else ""
        return before, found[1].lstrip(), int(found[2])

    @property
    def stop_id(self) -> int:
        return self._around[2]

    def _replies(self, messages: Messages, text: str) -> list[tuple[int, int]]:
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for opening in (OPEN, ""):
            marked = self.text([_marked(message, opening) for message in messages])
            marks = [x.start() - n for n, x in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", marked))]
            unchanged = marked.replace(OPEN, "").replace(CLOSE, "") == text
            if unchanged and opening and len(marks) == 2 * len(turns):
                before = self._around[0]
                starts = [x - len(before) * text.endswith(before, 0, x) for x in marks[::2]]
                return list(zip(starts, marks[1::2], strict=True))
            if unchanged and not opening and len(marks) == len(turns):
                # It rewrites how replies begin, so each starts where its prompt ends.
                prompts = (self.text(messages[:turn], True) for turn in turns)
                starts = [shared_start(text, prompt) for prompt in prompts]
                return list(zip(starts, marks, strict=True))
        raise Unrenderable("the chat template changes a reply, so that it cannot be found")

    def render(self, messages: Messages) -> Rendered:
        """Find replies by their own text, as version 1 of the data rules does."""
        text, replies = self.text(messages), []
        closing = re.compile(r"\s*" + re.escape(self._around[1]))
        for start, stop in self._replies(messages, text):
            replies.append((start, closed.end() if (closed := closing.match(text, stop)) else stop))
        return Rendered(text, replies)

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the ids of each, and which of them belong to a reply."""
        (backend, real), results = self._encoder, []
        encodings = backend.encode_batch([x.text for x in conversations], False, False)
        for (_, replies), encoding in zip(conversations, encodings, strict=True):
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            scored = np.zeros(len(starts), bool)
            for start, stop in replies:
                if len(inside := np.flatnonzero((stops > start) & (starts < stop))):
                    scored[inside[0] : inside[-1] + 1] = True
            results.append((real[encoding.ids], scored))
        return results

    def prompt(self, messages: Messages, begun: str | None = None) -> list[int]:
        """Return the tokens after which a model writes its reply, or the rest of one `begun`.

        Even an empty beginning comes after the template's empty thoughts, if it has any.
        """
        plain = [{**x, "content": re.sub(f"[{MARKS}]", "\ufffd", x["content"])} for x in messages]
        text = self.text(plain, True)
        if begun or (begun is not None and self._around[0].strip()):
            text += self._around[0] + begun
        return self.encode([Rendered(text, [])])[0][0].tolist()


@lru_cache(maxsize=4)
def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that end a text or, under a chat template, a reply."""
    ids = [tokenizer.end_id]
    with suppress(Unrenderable):
        ids += [Chat(tokenizer).stop_id] if tokenizer.chat_template else []
    return [number for number in dict.fromkeys(ids) if number is not None]


def with_template(tokenizer: Tokenizer, name: str, key: str) -> Tokenizer:
    """`name` is that of a template or of a Jinja file. `auto` keeps the tokenizer's own."""
    name = {"vicuna_v1.1": "vicuna", "vicuna_v1_1": "vicuna"}.get(name, name)
    if name in ("auto", "tokenizer") and tokenizer.chat_template:
        template = Template(tokenizer.chat_template)
    elif name == "tokenizer":
        raise UserError(f"{key}: the tokenizer has no template. {suggest('', TEMPLATES)}")
    elif name in ("auto", *TEMPLATES):
        # Vicuna's needs no new tokens, whose rows a short run would hardly train.
        whole = (
            k for k, x in TEMPLATES.items() if x.tokens and {*x.tokens} <= {*tokenizer.vocabulary}
        )
        template = TEMPLATES[next(whole, "vicuna") if name == "auto" else name]
    elif user_path(name).is_file():
        template = Template(read_text(user_path(name)))
    else:
        raise UserError(
            f"{key}: {name} is neither a template nor a Jinja file. "
            f"{suggest(name, ['auto', 'tokenizer', *TEMPLATES])}"
        )
    tokenizer = tokenizer.with_chat_template(*template)
    try:
        _ = Chat(tokenizer).stop_id  # renders a conversation, and finds the end of its reply
    except Unrenderable as error:
        raise UserError(f"{key}: on a greeting, {error}. {suggest('', TEMPLATES)}") from None
    return tokenizer
