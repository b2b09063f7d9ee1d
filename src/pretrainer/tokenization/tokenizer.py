"""A tokenizer, and any preprocessing of images or audio, with the files that describe them."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import DamagedFile, parse_record
from pretrainer.media.config import AudioFeatureConfig, Codebook, ImageProcessorConfig
from pretrainer.media.preprocessor_config import PREPROCESSOR, read_settings, write_settings
from pretrainer.tokenization.backends import frame_with, spelt_bytes
from pretrainer.tokenization.errors import drops_text, encoding, without_panic

ROLES = ("bos", "eos", "unk", "pad", "cls", "sep", "mask", "sentinel", "decoder_start")
TARGET = "target/"  # holds the files of the target side, if that has a tokenizer of its own
TEMPLATE = "chat_template.jinja"
IMAGE_WEIGHTS, CODEBOOK, CODEBOOK_VERSION = "image_tokenizer.safetensors", "image_tokenizer.json", 1
MEDIA_FILES = (PREPROCESSOR, IMAGE_WEIGHTS, CODEBOOK)
PIECE_CHARS = 2**15  # encoding needs about 200 bytes per character, so long texts go in pieces
_CUTS = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_UNREACHABLE = "\U0010fffe"  # a noncharacter


def _without_extras(description: dict[str, Any]) -> dict[str, Any]:
    """Switch off truncation, padding, the added special tokens and BPE dropout, in place."""
    description |= {"truncation": None, "padding": None, "post_processor": None}
    if description["model"].get("dropout"):
        description["model"]["dropout"] = None
    return description


def for_plain_text(description: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a backend that neither truncates nor finds special tokens in users' text.

    `encode_special_tokens` is not enough for models that match whole entries of their vocabulary:
    they would still find `</s>` there, so those entries are renamed.
    """
    model = _without_extras(description)["model"]
    if model.get("type") in ("Unigram", "WordLevel") or isinstance(model["vocab"], list):
        special = [token for token in description["added_tokens"] if token["special"]]
        hidden = {token["content"]: _UNREACHABLE + token["content"] for token in special}
        for token in special:
            token["content"] = hidden[token["content"]]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {hidden.get(word, word): i for word, i in model["vocab"].items()}
            model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.encode_special_tokens = True
    return backend


class Frame(NamedTuple):
    """The special tokens before a text, between two, and after the last."""

    before: list[int]
    between: list[int]
    after: list[int]


class Tokenizer:
    """Turns text into ids and back. Text that spells a special token stays ordinary text."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        with without_panic():
            self._backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
        self._backend.no_padding()
        self._backend.no_truncation()
        description = json.loads(files["tokenizer.json"])
        self.settings = settings = json.loads(files["tokenizer_config.json"])
        self.special: dict[str, int] = {}
        for role in ROLES:
            token = settings.get(f"{role}_token")
            token = token["content"] if isinstance(token, dict) else token
            if token and (found := self._backend.token_to_id(token)) is not None:
                self.special[role] = found
        model = description["model"]
        unknown = model.get("unk_token")
        self.unknown_id: int | None = (
            self._backend.token_to_id(unknown) if unknown else model.get("unk_id")
        )
        added = [token["id"] for token in description["added_tokens"] if token["special"]]
        self.reserved = frozenset([*added, *self.special.values()])  # never ordinary text
        self._encoder = for_plain_text(description)
        # It names the ids that text gets, so the frame, which is gone by now, is no part of it.
        self.fingerprint = hashlib.sha256(json.dumps(description).encode()).hexdigest()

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
        """Open a folder that holds what `save` wrote, and nothing else."""
        try:
            paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
            return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})
        except Exception as error:  # `tokenizers` raises plain Exceptions
            raise DamagedFile(f"{folder} is not a whole tokenizer: {first_line(error)}.") from None

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @cached_property
    def size(self) -> int:
        """The rows that an embedding table needs: the largest id plus one."""
        return max(self.vocabulary.values(), default=-1) + 1

    @cached_property
    def target(self) -> "Tokenizer":
        """The tokenizer of what a decoder writes: this one, unless that side has its own."""
        own = {k.removeprefix(TARGET): v for k, v in self.files.items() if k.startswith(TARGET)}
        return Tokenizer(own) if own else self

    def with_target(self, target: "Tokenizer") -> Self:
        return type(self)(self.files | {TARGET + name: v for name, v in target.files.items()})

    def with_settings(self, **changes: Any) -> Self:
        text = json.dumps(self.settings | changes, indent=2).encode()
        return type(self)(self.files | {"tokenizer_config.json": text})

    @cached_property
    def medium(self) -> ImageProcessorConfig | AudioFeatureConfig | None:
        """How its model takes images or audio, if it does."""
        found = self.files.get(PREPROCESSOR)
        return read_settings(json.loads(found)) if found else None

    @cached_property
    def codebook(self) -> Codebook | None:
        if CODEBOOK not in self.files:
            return None
        record = parse_record(self.files[CODEBOOK], CODEBOOK, "codebook", CODEBOOK_VERSION)
        return Codebook.parse(record, f"{CODEBOOK}: ")

    def with_medium(
        self,
        medium: ImageProcessorConfig | AudioFeatureConfig | None,
        image_tokenizer: Mapping[str, bytes] | None = None,
    ) -> Self:
        """Replace all that is not for text. `image_tokenizer` has the files of one."""
        files = {name: x for name, x in self.files.items() if name not in MEDIA_FILES}
        if medium:
            files[PREPROCESSOR] = json.dumps(write_settings(medium), indent=2).encode()
        files |= image_tokenizer or {}
        return self if files == self.files else type(self)(files)

    @property
    def chat_template(self) -> str | None:
        if TEMPLATE in self.files:
            return self.files[TEMPLATE].decode()
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            return next((x["template"] for x in template if x["name"] == "default"), None)
        return template

    def with_chat_template(self, template: str, tokens: Sequence[str]) -> Self:
        """`tokens` become special, with new ids if they have none."""
        files = self.files | {TEMPLATE: template.encode()}
        if plain := [x for x in tokens if self.vocabulary.get(x) not in self.reserved]:
            backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
            backend.add_special_tokens([tokenizers.AddedToken(x, normalized=False) for x in plain])
            files["tokenizer.json"] = backend.to_str().encode()
        # Readers older than transformers 4.47 look for it only among the settings.
        return type(self)(files).with_settings(chat_template=template)

    def finding_special_tokens(self) -> Self:
        """Return a copy that encodes text which spells a special token as that token."""
        finding = copy.copy(self)
        description = _without_extras(json.loads(self.files["tokenizer.json"]))
        finding._encoder = tokenizers.Tokenizer.from_str(json.dumps(description))
        finding.target = finding if self.target is self else self.target.finding_special_tokens()
        return finding

    def token(self, number: int) -> str | None:
        return self._backend.id_to_token(number)

    def readable_token(self, number: int) -> str:
        """Return a token as text, where a byte-level vocabulary spells `é` as `Ã©`."""
        token = self.token(number) or ""
        if "ByteLevel" not in str(self._backend.decoder) or number in self.reserved:
            return token
        return spelt_bytes(token).decode(errors="backslashreplace")

    @cached_property
    def frame(self) -> Frame:
        """What `transformers` puts around inputs with this tokenizer."""
        if not self.size:
            return Frame([], [], [])
        single, pair = self._backend.encode("a"), self._backend.encode("a", "a")
        size, start = len(self.encode("a")), [*single.special_tokens_mask, 0].index(0)
        before, after = single.ids[:start], single.ids[start + size :]
        return Frame(before, pair.ids[start + size : len(pair.ids) - size - len(after)], after)

    def framed(self) -> Self:
        """Return a tokenizer that closes its inputs: this one, if it does so already."""
        if self.frame.after or self.end_id is None:
            return self
        backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode())
        start = self.special.get("cls", self.special.get("bos"))
        frame_with(backend, None if start is None else self.token(start), self.token(self.end_id))
        return type(self)(self.files | {"tokenizer.json": backend.to_str().encode()})

    def separating(self) -> Self:
        """Return a tokenizer that can join two texts and pad them, but gains no closing token."""
        if self.frame.after or self.end_id is None or {"cls", "sep"} <= self.special.keys():
            return self.framed()
        files, end = self.files, self.token(self.end_id)
        if not self.frame.between:
            backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
            frame_with(backend, next(map(self.token, self.frame.before), None), end, closes=False)
            files = files | {"tokenizer.json": backend.to_str().encode()}
        return type(self)(files).with_settings(
            pad_token=self.token(self.special.get("pad", self.end_id))
        )

    @property
    def decoder_opening(self) -> list[int]:
        """The tokens that a decoder is given before it writes."""
        before, start = self.frame.before, self.special.get("decoder_start")
        if start is None and not before:
            start = self.special.get("pad", self.end_id)
        return before if start is None or before[:1] == [start] else [start, *before]

    @cached_property
    def sentinels(self) -> list[int]:
        """T5's placeholders, looked up by name, since their ids may rise or fall."""
        named = self.token(self.special["sentinel"]) if "sentinel" in self.special else None
        parts = re.fullmatch(r"(.*?)(\d+)(\D*)", named or "<extra_id_0>")
        found: list[int] = []
        while (
            parts
            and (name := f"{parts[1]}{int(parts[2]) + len(found)}{parts[3]}") in self.vocabulary
        ):
            found.append(self.vocabulary[name])
        return found

    @cached_property
    def adds_space(self) -> bool:
        """Whether texts that are encoded apart decode with a space between them."""
        return " " in self.decode(self.encode("a") * 2).strip()

    @property
    def end_id(self) -> int | None:
        """The token that closes a document. BERT's tokenizers call it the separator."""
        return self.special.get("eos", self.special.get("sep"))

    @property
    def start_id(self) -> int | None:
        """The token that opens a document: BOS, or else the previous document's end."""
        return self.special.get("bos", self.special.get("cls", self.end_id))

    @property
    def config_ids(self) -> dict[str, int | None]:
        """The special tokens, under their keys in a model's config.json."""
        ids = {"bos": self.start_id, "eos": self.end_id, "pad": self.special.get("pad")}
        return {f"{role}_token_id": number for role, number in ids.items()}

    def require(self, roles: Sequence[str], objective: str, key: str = "tokenizer") -> None:
        if not self.size:
            raise UserError(
                f"{key}.kind: {objective} reads text, and virtual has no tokens for it."
            )
        for role in roles:
            if role == "sentinel" and len(self.sentinels) < 2:
                raise UserError(
                    f"{key}.path: the objective {objective} needs sentinel tokens, numbered from "
                    f"<extra_id_0> or from {key}.special_tokens.sentinel, and this tokenizer lacks "
                    "them. Use one that has them, or let one be trained."
                )
            if (
                role != "sentinel"
                and (self.end_id if role == "eos" else self.special.get(role)) is None
            ):
                raise UserError(
                    f"{key}.path: the objective {objective} needs the {role} token, and this "
                    f"tokenizer names none. Name one of its tokens with {key}.special_tokens."
                    f"{role}=TOKEN, or use another tokenizer."
                )

    @property
    def drops_text(self) -> bool:
        return drops_text(self._encoder)

    @encoding()
    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    @encoding()
    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found = self._encoder.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as `transformers` starts an input; an empty prompt starts a document."""
        start = [] if self.start_id is None else [self.start_id]
        return start * (self.frame.before[:1] == start) + self.encode(text) or start

    def encode_around(self, text: str, ids: Sequence[int]) -> list[int]:
        """Encode a prompt in which the names of the special tokens `ids` stand for themselves."""
        named = {self.token(number) or "": number for number in ids}
        if not named:
            return self.encode(text)
        # A special token takes the place of a word together with the space before it.
        parts = re.split(f" ?({'|'.join(map(re.escape, named))})", text)
        rows = ([named[part]] if n % 2 else self.encode(part) for n, part in enumerate(parts))
        return [number for row in rows for number in row]

    @encoding()
    def encode_batch(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Encode on all cores, without holding the interpreter's lock."""
        return self._encoder.encode_batch_fast(texts, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """Split a long text only where the parts encode to the same ids as the whole.

        Each part comes with the number of spaces after it that the tokenizer itself restores.
        """
        start = 0
        for near in range(PIECE_CHARS, len(text) - PIECE_CHARS // 2, PIECE_CHARS):
            if cut := self._safe_cut(text, near):
                yield text[start : cut[0]], cut[1] - cut[0]
                start = cut[1]
        yield text[start:], 0

    def _safe_cut(self, text: str, near: int) -> tuple[int, int] | None:
        for match, _ in zip(_CUTS.finditer(text, near, near + 4096), range(8), strict=False):
            at = match.start()
            before, after = text[at - 64 : at], text[at : at + 64]
            whole, left = self.encode(before + after), self.encode(before)
            # A tokenizer that puts a space in front of its input restores one that we leave out.
            for skip in (0, 1) if after[0] == " " else (0,):
                if left + self.encode(after[skip:]) == whole:
                    return at, at + skip
        return None
