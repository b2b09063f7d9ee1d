"""The `Tokenizer`: a `tokenizers` backend, together with the files that it is stored in."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import tokenizers

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import DamagedFile, write_files
from pretrainer.tokenization.backends import byte_level_bytes, set_special_template
from pretrainer.tokenization.errors import convert_panics, drops_text, explain_missing_unk

ROLES = ("bos", "eos", "unk", "pad", "cls", "sep", "mask", "sentinel", "decoder_start")
CHAT_TEMPLATE_FILE = "chat_template.jinja"
CHUNK_CHARS = 2**15  # encoding needs about 200 bytes per character, so long texts are split
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_UNREACHABLE = "\U0010fffe"  # a Unicode noncharacter, which real text does not contain
T = TypeVar("T")


def _disable_extras(spec: dict[str, Any]) -> dict[str, Any]:
    """Turn off truncation, padding, post-processing and BPE dropout in a parsed tokenizer.json."""
    spec |= {"truncation": None, "padding": None, "post_processor": None}
    if spec["model"].get("dropout"):
        spec["model"]["dropout"] = None
    return spec


def model_type_of(model: dict[str, Any]) -> str:
    """Return the type of a tokenizer.json's model, which old files do not state."""
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def _lookup_backend(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a backend with the vocabulary, the decoder and the post-processor, but no algorithm.

    Merges and a Unigram model's trie take most of a backend's memory, and only encoding needs them.
    """
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": ""}
    if len(vocabulary) != len(spec["model"]["vocab"]):  # repeated pieces each keep their id
        model = spec["model"]
    return tokenizers.Tokenizer.from_str(json.dumps(spec | {"model": model}))


def _plain_text_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Modify a parsed tokenizer.json in place for `plain_text_backend`, and return it.

    `encode_special_tokens` is not enough for Unigram and WordLevel models, which would still match
    `</s>` as an ordinary vocabulary entry, so those entries are renamed.
    """
    model = _disable_extras(spec)["model"]
    if model.get("type") in ("Unigram", "WordLevel") or isinstance(model["vocab"], list):
        special = [token for token in spec["added_tokens"] if token["special"]]
        renamed = {token["content"]: _UNREACHABLE + token["content"] for token in special}
        for token in special:
            token["content"] = renamed[token["content"]]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {renamed.get(word, word): i for word, i in model["vocab"].items()}
            model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    return spec


def plain_text_backend(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a backend that never truncates, and never parses special tokens in the text.

    `spec` is a parsed tokenizer.json, and is modified in place.
    """
    backend = tokenizers.Tokenizer.from_str(json.dumps(_plain_text_spec(spec)))
    backend.encode_special_tokens = True
    return backend


def read_tokenizer_folder(folder: Path, parse: Callable[[dict[str, bytes]], T]) -> T:
    """Call `parse` with every file in `folder`, by relative path. A failure is a `DamagedFile`."""
    try:
        paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
        return parse({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})
    except Exception as error:  # `tokenizers` raises plain Exceptions
        raise DamagedFile(f"{folder} is not a whole tokenizer: {first_line(error)}.") from None


class SpecialTokenTemplate(NamedTuple):
    """The ids of the special tokens before a text, between two texts, and after the last."""

    before: list[int]
    between: list[int]
    after: list[int]


class Tokenizer:
    """Converts between text and token ids, and keeps the files from which it was built.

    Text that spells a special token, such as `</s>`, is encoded as ordinary text. The `with_*`
    methods never modify the tokenizer; they return one with the change. With `lazy`, the encoder
    is neither built nor checked until it is needed, which saves most of the memory.
    """

    def __init__(self, files: Mapping[str, bytes], lazy: bool = False) -> None:
        self.files = dict(files)
        spec = json.loads(files["tokenizer.json"])
        with convert_panics():
            try:
                self._backend = _lookup_backend(spec)
            except Exception:  # the file itself gives an error with the right line and column
                tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
                raise
        self.settings = settings = json.loads(files["tokenizer_config.json"])
        self.special_ids: dict[str, int] = {}  # by role, such as "eos"
        for role in ROLES:
            token = settings.get(f"{role}_token")
            token = token["content"] if isinstance(token, dict) else token
            if token and (token_id := self._backend.token_to_id(token)) is not None:
                self.special_ids[role] = token_id
        model = spec["model"]
        unknown = model.get("unk_token")
        self.unknown_id: int | None = (
            self._backend.token_to_id(unknown) if unknown else model.get("unk_id")
        )
        added = [token["id"] for token in spec["added_tokens"] if token["special"]]
        self.all_special_ids = frozenset([*added, *self.special_ids.values()])
        if not lazy:
            with convert_panics():
                self._encoder = plain_text_backend(spec)

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        return plain_text_backend(json.loads(self.files["tokenizer.json"]))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of how text maps to ids. It does not cover the post-processor."""
        spec = _plain_text_spec(json.loads(self.files["tokenizer.json"]))
        return hashlib.sha256(json.dumps(spec).encode()).hexdigest()

    @classmethod
    def from_backend(cls, backend: tokenizers.Tokenizer, special: Mapping[str, str]) -> Self:
        """Wrap a `tokenizers` object; `special` maps roles such as `eos` to their tokens."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **{f"{role}_token": token for role, token in special.items()},
        }
        return cls(
            {
                "tokenizer.json": backend.to_str().encode(),
                "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
            }
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Load a tokenizer from a folder that holds only the files that `save` wrote."""
        return read_tokenizer_folder(folder, cls)

    def save(self, folder: Path) -> None:
        write_files(self.files, folder)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @cached_property
    def size(self) -> int:
        """The number of rows that an embedding matrix needs: the largest id plus one."""
        return max(self.vocabulary.values(), default=-1) + 1

    def with_settings(self, **changes: Any) -> Self:
        """Return a tokenizer with these keys of tokenizer_config.json changed."""
        text = json.dumps(self.settings | changes, indent=2).encode()
        return type(self)(self.files | {"tokenizer_config.json": text})

    @property
    def chat_template(self) -> str | None:
        if CHAT_TEMPLATE_FILE in self.files:
            return self.files[CHAT_TEMPLATE_FILE].decode()
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            return next((x["template"] for x in template if x["name"] == "default"), None)
        return template

    def with_chat_template(self, template: str, tokens: Sequence[str]) -> Self:
        """Return a tokenizer with this chat template, adding `tokens` as special tokens."""
        files = self.files | {CHAT_TEMPLATE_FILE: template.encode()}
        new = [token for token in tokens if self.vocabulary.get(token) not in self.all_special_ids]
        if new:
            backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
            backend.add_special_tokens([tokenizers.AddedToken(x, normalized=False) for x in new])
            files["tokenizer.json"] = backend.to_str().encode()
        # Before version 4.47, transformers looks for the template only in tokenizer_config.json.
        return type(self)(files).with_settings(chat_template=template)

    def with_special_token_parsing(self) -> Self:
        """Return a copy that parses special tokens in the text, as `transformers` does."""
        clone = copy.copy(self)
        spec = _disable_extras(json.loads(self.files["tokenizer.json"]))
        clone._encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return clone

    def id_to_token(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def readable_token(self, token_id: int) -> str:
        """Return a token for display, undoing the byte-level encoding that shows `é` as `Ã©`."""
        token = self.id_to_token(token_id) or ""
        if "ByteLevel" not in str(self._backend.decoder) or token_id in self.all_special_ids:
            return token
        return byte_level_bytes(token).decode(errors="backslashreplace")

    @cached_property
    def special_template(self) -> SpecialTokenTemplate:
        """The special tokens that `transformers` adds to inputs with `add_special_tokens=True`."""
        if not self.size:
            return SpecialTokenTemplate([], [], [])
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
        probe.post_processor = self._backend.post_processor
        single, pair = probe.encode("a"), probe.encode("a", "a")
        start = [*single.special_tokens_mask, 0].index(0)
        before, after = single.ids[:start], single.ids[start + 1 :]
        return SpecialTokenTemplate(before, pair.ids[start + 1 : -1 - len(after)], after)

    def with_end_token(self) -> Self:
        """Return a tokenizer that appends EOS or SEP to inputs: this one, if it already does."""
        if self.special_template.after or self.end_id is None:
            return self
        backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode())
        start = self.special_ids.get("cls", self.special_ids.get("bos"))
        start_token = None if start is None else self.id_to_token(start)
        set_special_template(backend, start_token, self.id_to_token(self.end_id))
        return type(self)(self.files | {"tokenizer.json": backend.to_str().encode()})

    def with_separator(self) -> Self:
        """Return a tokenizer that has a separator for text pairs and a padding token.

        EOS fills either role if it is vacant, but is not appended to inputs. A tokenizer with both
        CLS and SEP gets BERT's template instead.
        """
        if (
            self.special_template.after
            or self.end_id is None
            or {"cls", "sep"} <= self.special_ids.keys()
        ):
            return self.with_end_token()
        files = self.files
        if not self.special_template.between:
            backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
            start = (
                self.id_to_token(self.special_template.before[0])
                if self.special_template.before
                else None
            )
            set_special_template(backend, start, self.id_to_token(self.end_id), append_end=False)
            files = files | {"tokenizer.json": backend.to_str().encode()}
        pad_id = self.special_ids.get("pad", self.end_id)
        return type(self)(files).with_settings(pad_token=self.id_to_token(pad_id))

    @property
    def decoder_start_ids(self) -> list[int]:
        """The token ids with which the decoder's input begins in an encoder-decoder model."""
        before = self.special_template.before
        start = self.special_ids.get("decoder_start")
        if start is None and not before:
            start = self.special_ids.get("pad", self.end_id)
        return before if start is None or before[:1] == [start] else [start, *before]

    @cached_property
    def sentinels(self) -> list[int]:
        """The ids of T5's `<extra_id_N>` tokens, looked up by name since ids may rise or fall."""
        first = (
            self.id_to_token(self.special_ids["sentinel"])
            if "sentinel" in self.special_ids
            else None
        )
        match = re.fullmatch(r"(.*?)(\d+)(\D*)", first or "<extra_id_0>")
        if not match:
            return []
        names = (f"{match[1]}{number}{match[3]}" for number in count(int(match[2])))
        return [self.vocabulary[name] for name in takewhile(self.vocabulary.__contains__, names)]

    @cached_property
    def adds_space(self) -> bool:
        """Whether decoding puts a space between two texts that were encoded separately."""
        return " " in self.decode(self.encode("a") * 2).strip()

    @property
    def end_id(self) -> int | None:
        """The id of the token that ends a document: EOS, or else SEP as in BERT."""
        return self.special_ids.get("eos", self.special_ids.get("sep"))

    @property
    def start_id(self) -> int | None:
        """The id of the token that starts a document: BOS, CLS, or else the end token."""
        return self.special_ids.get("bos", self.special_ids.get("cls", self.end_id))

    def require(self, roles: Sequence[str], objective: str, key: str = "tokenizer") -> None:
        """Raise a UserError unless there is a special token for each of the objective's `roles`."""
        for role in roles:
            if role == "sentinel" and len(self.sentinels) < 2:
                raise UserError(
                    f"{key}.path: the objective {objective} needs sentinel tokens, numbered from "
                    f"<extra_id_0> or from {key}.special_tokens.sentinel, and this tokenizer lacks "
                    "them. Use one that has them, or let one be trained."
                )
            token_id = self.end_id if role == "eos" else self.special_ids.get(role)
            if role != "sentinel" and token_id is None:
                raise UserError(
                    f"{key}.path: the objective {objective} needs the {role} token, and this "
                    f"tokenizer names none. Name one of its tokens with {key}.special_tokens."
                    f"{role}=TOKEN, or use another tokenizer."
                )

    @property
    def drops_text(self) -> bool:
        return drops_text(self._encoder)

    @explain_missing_unk()
    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    @explain_missing_unk()
    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._encoder.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, with BOS if `transformers` would add it or if the prompt is empty."""
        ids = self.encode(text)
        if self.start_id is not None and (
            not ids or self.special_template.before[:1] == [self.start_id]
        ):
            return [self.start_id, *ids]
        return ids

    def encode_with_placeholders(self, text: str, ids: Sequence[int]) -> list[int]:
        """Encode a prompt in which only the special tokens `ids`, such as the mask, are parsed."""
        placeholders = {self.id_to_token(token_id) or "": token_id for token_id in ids}
        if not placeholders:
            return self.encode(text)
        # A special token takes the place of a word together with the space before it.
        parts = re.split(f" ?({'|'.join(map(re.escape, placeholders))})", text)
        rows = (
            [placeholders[part]] if n % 2 else self.encode(part) for n, part in enumerate(parts)
        )
        return [token_id for row in rows for token_id in row]

    @explain_missing_unk()
    def encode_batch(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Encode several texts in parallel on all cores, without holding the GIL."""
        return self._encoder.encode_batch_fast(texts, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def split_long_text(self, text: str) -> Iterator[tuple[str, int]]:
        """Split a long text into chunks that encode to the same ids as the whole text.

        Each chunk is yielded with the number of spaces that were dropped after it, because the
        tokenizer adds them back as a prefix of the next chunk.
        """
        start = 0
        for near in range(CHUNK_CHARS, len(text) - CHUNK_CHARS // 2, CHUNK_CHARS):
            if cut := self._safe_cut(text, near):
                yield text[start : cut[0]], cut[1] - cut[0]
                start = cut[1]
        yield text[start:], 0

    def _safe_cut(self, text: str, near: int) -> tuple[int, int] | None:
        """Find a cut soon after `near` that changes no id: a chunk's end, and the next's start."""
        for match in islice(_WORD_END.finditer(text, near, near + 4096), 8):
            at = match.start()
            before, after = text[at - 64 : at], text[at : at + 64]
            whole, left = self.encode(before + after), self.encode(before)
            if left + self.encode(after) == whole:
                return at, at
            # A tokenizer that adds a prefix space restores the one that is dropped here.
            if after[0] == " " and left + self.encode(after[1:]) == whole:
                return at, at + 1
        return None


def empty_tokenizer() -> Tokenizer:
    """Return the tokenizer of the kind `virtual`, which has no tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({}, unk_token=""))
    return Tokenizer.from_backend(backend, {})
