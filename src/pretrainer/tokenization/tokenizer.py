"""A tokenizer, together with the Hugging Face files that describe it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import DamagedFile

ROLES = ("bos", "eos", "unk", "pad", "cls", "sep", "mask")
PIECE_CHARS = 2**15  # encoding needs about 200 bytes per character, so long texts go in pieces
_CUTS = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_UNREACHABLE = "\U0010fffe"  # a noncharacter


def _for_plain_text(description: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a backend that neither truncates nor finds special tokens in users' text.

    `encode_special_tokens` is not enough for models that match whole entries of their vocabulary:
    they would still find `</s>` there, so those entries are renamed.
    """
    description |= {"truncation": None, "padding": None, "post_processor": None}
    model = description["model"]
    if model.get("dropout"):
        model["dropout"] = None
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


class Tokenizer:
    """Turns text into ids and back. Text that spells a special token stays ordinary text."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        self._backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
        description = json.loads(files["tokenizer.json"])
        settings = json.loads(files["tokenizer_config.json"])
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
        self._encoder = _for_plain_text(description)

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
        return max(self.vocabulary.values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.files["tokenizer.json"]).hexdigest()

    @property
    def end_id(self) -> int | None:
        """The token that closes a document. BERT's tokenizers call it the separator."""
        return self.special.get("eos", self.special.get("sep"))

    @property
    def start_id(self) -> int | None:
        """The token that opens a document: BOS, or else the previous document's end."""
        return self.special.get("bos", self.special.get("cls", self.end_id))

    def require(self, roles: Sequence[str], objective: str) -> None:
        for role in roles:
            if (self.end_id if role == "eos" else self.special.get(role)) is None:
                raise UserError(
                    f"tokenizer.path: the objective {objective} needs the {role} token, and this "
                    f"tokenizer names none. Set {role}_token in its tokenizer_config.json, or "
                    "use another tokenizer."
                )

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as `transformers` starts an input; an empty prompt starts a document."""
        start = [] if self.start_id is None else [self.start_id]
        opens = self._backend.encode("a").ids[:1] == start
        return start * opens + self.encode(text) or start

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
