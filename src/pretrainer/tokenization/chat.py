"""Rendering conversations with a tokenizer's chat template, and tokenizing them.

A conversation is rendered and tokenized in one go, as at inference, and the assistant's replies are
located by their character offsets. Message content is never parsed as special tokens: each special
token that the template itself writes is replaced by a stand-in string, and the encoder recognises
only the stand-ins.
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
from pretrainer.tokenization.tokenizer import Tokenizer, plain_text_backend

Messages = Sequence[Mapping[str, Any]]  # each with a role and a content
SCORED = "_scored"  # the message key that says whether a reply counts towards the loss
# Unicode noncharacters used as markers. OPEN and CLOSE enclose a reply, BREAK splits a special
# token that a message spells out, and a pair of STAND_INs encloses the id of a real special token.
OPEN, CLOSE, BREAK, STAND_IN = MARKER_CHARS = "\ufdd0\ufdd1\ufdd2\ufdd3"
# Some templates print today's date, which would give a resumed run other data.
FIXED_DATE = date(2024, 7, 26)
_PROBE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


class Unrenderable(UserError):
    """The chat template rejects a conversation, or its replies cannot be found in the output."""

    def __init__(self, message: str = "", feature: str = "") -> None:
        super().__init__(message)
        self.feature = feature  # what the template would drop, such as "tool_calls"


class Rendered(NamedTuple):
    """A conversation as text, with stand-ins for its special tokens."""

    text: str
    replies: list[tuple[int, int]]  # character spans, each including the reply's end token


def _strftime_now(pattern: str) -> str:
    return FIXED_DATE.strftime(str(pattern))


def common_prefix_length(*rows: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of `rows`."""
    differing = (n for n, items in enumerate(zip(*rows, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, rows)))


def _mark_reply(message: Mapping[str, str], opening: str) -> Mapping[str, str]:
    """Enclose a reply in `opening` and CLOSE, inside any whitespace, which a template may trim."""
    if message["role"] != "assistant":
        return message
    text = message["content"]
    stripped = text.strip()
    return {**message, "content": text.replace(stripped, f"{opening}{stripped}{CLOSE}", 1)}


class Chat:
    """Renders and tokenizes conversations with one tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template is not None
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template
        roles = tokenizer.special_ids.items()
        self._token_variables = {f"{role}_token": tokenizer.id_to_token(id_) for role, id_ in roles}
        self._token_variables.setdefault("eos_token", tokenizer.id_to_token(tokenizer.end_id or 0))
        self._special_ids = {
            tokenizer.id_to_token(id_) or "": id_ for id_ in tokenizer.all_special_ids
        }
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.fingerprint = value_digest(self.template, self._token_variables)

    @cached_property
    def _encoder(self) -> tuple[tokenizers.Tokenizer, np.ndarray]:
        """A backend that parses the stand-ins, and an array that maps its ids to the real ids."""
        spec = json.loads(self.tokenizer.files["tokenizer.json"])
        added = {token["id"]: dict(token) for token in spec["added_tokens"]}
        backend = plain_text_backend(spec)
        stand_ins = {}
        for token_id in self._special_ids.values():
            original = added.get(token_id, {})
            flags = {key: original.get(key, False) for key in ("lstrip", "rstrip", "normalized")}
            stand_ins[token_id] = tokenizers.AddedToken(f"{STAND_IN}{token_id}{STAND_IN}", **flags)
        backend.add_tokens(list(stand_ins.values()))
        real_ids = {backend.token_to_id(token.content): id_ for id_, token in stand_ins.items()}
        id_map = np.arange(max([self.tokenizer.size, *real_ids]) + 1)
        id_map[list(real_ids)] = list(real_ids.values())
        return backend, id_map

    def _escape(self, value: Any) -> Any:
        """Insert BREAK into each special token that a string spells, recursing into containers."""
        if isinstance(value, str):
            return self._special_pattern.sub(lambda m: m[0][0] + BREAK + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list) else value

    def text(
        self, messages: Messages, prompt: bool = False, options: Mapping[str, Any] | None = None
    ) -> str:
        """Render messages, with a stand-in for each special token that the template writes."""
        # The public rendering function takes only plain values, so it cannot take `_strftime_now`.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        escaped = [{k: self._escape(v) for k, v in m.items() if k != SCORED} for m in messages]
        for message in escaped:
            if "reasoning_content" in message:  # gpt-oss's template reads it as `thinking`
                message["thinking"] = message["reasoning_content"]
        values = {"tools": None, "documents": None, **self._escape(options or {})}
        values |= {**self._token_variables, "messages": escaped, "add_generation_prompt": prompt}
        try:
            template = _compile_jinja_template(self.template)
            text = template.render(values | {"strftime_now": _strftime_now})
        except Exception as error:  # a template can raise anything
            raise Unrenderable(f"the chat template refuses it: {first_line(error)}") from None
        ids = self._special_ids
        text = self._special_pattern.sub(lambda match: f"{STAND_IN}{ids[match[0]]}{STAND_IN}", text)
        return text.replace(BREAK, "")

    @cached_property
    def _reply_delimiters(self) -> tuple[str, str, int]:
        """The text that a model generates before and after a reply, and the reply's end token."""
        prompt = self.text(_PROBE[:1], prompt=True)
        whole = self.text([_mark_reply(message, OPEN) for message in _PROBE])
        match = re.search(f"(?s){OPEN}.*{CLOSE}(.*?{STAND_IN}(\\d+){STAND_IN})", whole)
        if not match:
            raise Unrenderable("the chat template does not end a reply with a special token")
        before = whole[len(prompt) : match.start()] if whole.startswith(prompt) else ""
        return before, match[1].lstrip(), int(match[2])

    @property
    def stop_id(self) -> int:
        return self._reply_delimiters[2]

    def _find_replies(self, messages: Messages, text: str) -> list[tuple[int, int]]:
        """Return each reply's span in `text`, by rendering again with the replies marked."""
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for opening in (OPEN, ""):
            marked = self.text([_mark_reply(message, opening) for message in messages])
            marks = [m.start() - n for n, m in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", marked))]
            unchanged = marked.replace(OPEN, "").replace(CLOSE, "") == text
            if unchanged and opening and len(marks) == 2 * len(turns):
                before = self._reply_delimiters[0]
                starts = [n - len(before) if text.endswith(before, 0, n) else n for n in marks[::2]]
                return list(zip(starts, marks[1::2], strict=True))
            if unchanged and not opening and len(marks) == len(turns):
                # The template rewrites how replies begin, so each starts where its prompt ends.
                prompts = (self.text(messages[:turn], prompt=True) for turn in turns)
                starts = [common_prefix_length(text, prompt) for prompt in prompts]
                return list(zip(starts, marks, strict=True))
        raise Unrenderable("the chat template changes a reply, so that it cannot be found")

    def render(self, messages: Messages) -> Rendered:
        """Render a conversation and find replies by marking their text, as data version 1 does."""
        text = self.text(messages)
        closing = re.compile(r"\s*" + re.escape(self._reply_delimiters[1]))
        replies = []
        for start, stop in self._find_replies(messages, text):
            match = closing.match(text, stop)
            replies.append((start, match.end() if match else stop))
        return Rendered(text, replies)

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each conversation's token ids, and a mask of the tokens that are in replies."""
        backend, id_map = self._encoder
        results = []
        texts = [conversation.text for conversation in conversations]
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        for (_, replies), encoding in zip(conversations, encodings, strict=True):
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            in_reply = np.zeros(len(starts), bool)
            for start, stop in replies:
                inside = np.flatnonzero((stops > start) & (starts < stop))
                if len(inside):
                    in_reply[inside[0] : inside[-1] + 1] = True
            results.append((id_map[encoding.ids], in_reply))
        return results

    def prompt(self, messages: Messages, reply_start: str | None = None) -> list[int]:
        """Return the ids of the generation prompt, optionally followed by the start of the reply.

        `reply_start`, even if it is "", follows the empty reasoning block of some templates.
        """
        cleaned = [
            {**m, "content": re.sub(f"[{MARKER_CHARS}]", "\ufffd", m["content"])} for m in messages
        ]
        text = self.text(cleaned, prompt=True)
        if reply_start or (reply_start is not None and self._reply_delimiters[0].strip()):
            text += self._reply_delimiters[0] + reply_start
        return self.encode([Rendered(text, [])])[0][0].tolist()


@lru_cache(maxsize=4)
def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that stop generation: the end token, and the chat template's end of reply."""
    ids = [tokenizer.end_id]
    if tokenizer.chat_template:
        with suppress(Unrenderable):
            ids.append(Chat(tokenizer).stop_id)
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def with_template(tokenizer: Tokenizer, name: str, key: str) -> Tokenizer:
    """Return a tokenizer with the chat template `name`: a built-in template or a Jinja file.

    `auto` keeps the tokenizer's own template if it has one. `key` is the config key for error
    messages.
    """
    name = {"vicuna_v1.1": "vicuna", "vicuna_v1_1": "vicuna"}.get(name, name)
    if name in ("auto", "tokenizer") and tokenizer.chat_template:
        template = Template(tokenizer.chat_template)
    elif name == "tokenizer":
        raise UserError(f"{key}: the tokenizer has no template. {suggest('', TEMPLATES)}")
    elif name in ("auto", *TEMPLATES):
        # A short run would hardly train the embeddings of new tokens, so `auto` takes a template
        # whose special tokens are in the vocabulary, or else Vicuna's, which needs none.
        known = tokenizer.vocabulary.keys()
        usable = (k for k, v in TEMPLATES.items() if v.tokens and known >= set(v.tokens))
        template = TEMPLATES[next(usable, "vicuna") if name == "auto" else name]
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
