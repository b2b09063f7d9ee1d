"""Tokenizers from lists: a vocabulary with one token per line and, for BPE, its merges."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.core.text_files import read_text
from pretrainer.tokenization.backends import byte_level, frame_with, whole_entries, word_pieces
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.tokenizer import Tokenizer

USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    **{
        role: (f"[{role.upper()}]", f"<{role}>", f"<|{role}|>")
        for role in ("unk", "pad", "cls", "sep", "mask")
    },
}
_NUMBER = re.compile(r"[-+.\de]+")
LONGEST_WORD = 200  # characters; a longer one is unknown to WordPiece


def usual_roles(vocabulary: Container[str]) -> dict[str, str]:
    """Find the special tokens of a vocabulary that does not say which they are."""
    found = {role: [x for x in names if x in vocabulary] for role, names in USUAL_NAMES.items()}
    return {role: names[0] for role, names in found.items() if names}


def _lines(path: Path) -> list[str]:
    return read_text(path).rstrip("\n").split("\n")


def read_vocabulary(path: Path) -> dict[str, int]:
    """An id is a line's number. A repeated token has its last; earlier lines keep their rows."""
    if path.suffix.lower() == ".json":
        for token, number in (entries := read_json(path)).items():
            if type(number) is not int or number < 0:
                raise UserError(
                    f"{path} does not map tokens to ids, as a vocab.json does: {token!r:.40} has "
                    f"{number!r:.40}. Restore it."
                )
        return entries
    rows = [line.split() or [line] for line in _lines(path)]
    if rows == [[""]]:
        raise UserError(f"{path} is empty. Name a list with one token on each line.")
    counted = [len(row) > 1 and bool(_NUMBER.fullmatch(row[1])) for row in rows]
    if len(rows[0]) > 1 and not counted[0] and 2 * sum(counted) > len(rows):
        raise UserError(f"{path}, line 1: this header would shift every id by one. Remove it.")
    tokens = [row[0] for row in rows]
    last = {token: number for number, token in enumerate(tokens) if token}
    return {
        token if last.get(token) == number else f"[line {number + 1}]": number
        for number, token in enumerate(tokens)
    }


def _merges(path: Path, vocabulary: Mapping[str, int]) -> list[tuple[str, ...]]:
    merges: list[tuple[str, ...]] = []
    for number, line in enumerate(_lines(path), 1):
        pair = tuple(line.split())
        if len(pair) == 2 and all(part in vocabulary for part in (*pair, "".join(pair))):
            merges.append(pair)
        elif pair and number > 1:  # the first line is a header
            raise UserError(
                f"{path}, line {number}: {line[:40]!r} is not two tokens that join into one of the "
                "vocabulary. Use the merges that belong to it."
            )
    joined = [token for token in vocabulary if len(token) > 1 and not token.startswith(("<", "["))]
    made = set(map("".join, merges))
    if len(lost := [token for token in joined if token not in made]) > max(8, len(joined) / 20):
        raise UserError(
            f"{path}: no merge makes {len(lost):,} of the vocabulary's tokens, such as "
            f"{lost[0]!r}. The file is cut short, or belongs to another vocabulary. Replace it."
        )
    return merges


def _cased(path: Path, vocabulary: Mapping[str, int]) -> bool:
    """A few capitalised tokens that someone added do not make a vocabulary cased."""
    upper, lower = (
        [token for token in vocabulary if re.fullmatch(f"(##)?{letters}", token)]
        for letters in ("[A-Z][A-Za-z]*", "[a-z]+")
    )
    if 0 < 20 * len(upper) <= len(lower):
        notice(
            f"Warning: {path} is lower-case but for {len(upper):,} token(s), such as {upper[0]!r}. "
            "Text is lower-cased, so they go unused; tokenizer.lowercase overrides this."
        )
    return 20 * len(upper) > len(lower)


def _kind(path: Path, config: TokenizerConfig, vocabulary: Mapping[str, int]) -> str:
    if config.kind in ("unigram", "xlmroberta"):
        raise UserError(f"{path} is a list, and {config.kind} needs a SentencePiece .model file.")
    if config.kind != "auto":
        return config.kind
    if config.merges or path.suffix.lower() == ".json":
        return "bpe"
    if any(token.startswith("##") for token in vocabulary):
        return "bert"
    raise UserError(f"{path} does not say how to split text. Set kind to bert, char, space or bpe.")


def _bpe(
    path: Path, config: TokenizerConfig, vocabulary: dict[str, int], unknown: str | None
) -> tokenizers.Tokenizer:
    merges = user_path(config.merges) if config.merges else path.with_name("merges.txt")
    if not merges.exists():
        raise UserError(f"bpe needs merges, and {merges} does not exist. Name them with merges.")
    if unknown is None and not vocabulary.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise UserError(f"{path} lacks some bytes and an unknown token, so text would vanish.")
    return byte_level(models.BPE(vocabulary, _merges(merges, vocabulary), unk_token=unknown))


def load_list(path: Path, config: TokenizerConfig) -> Tokenizer:
    vocabulary = read_vocabulary(path)
    kind, special = _kind(path, config, vocabulary), usual_roles(vocabulary)
    special |= {
        k: token for k, token in (config.special_tokens or {}).items() if token in vocabulary
    }
    if kind == "bpe":
        backend = _bpe(path, config, vocabulary, special.get("unk"))
    elif "unk" not in special:
        raise UserError(
            f"{path} has no [UNK] or <unk> for text that it does not cover. Add one, or name it: "
            "special_tokens={unk: TOKEN}."
        )
    elif kind in ("char", "space"):
        backend = whole_entries(kind, vocabulary, special["unk"])
    else:
        lowercase = config.lowercase
        if lowercase == "auto":
            lowercase = kind == "bert" and not _cased(path, vocabulary)
        model = models.WordPiece(
            vocabulary, unk_token=special["unk"], max_input_chars_per_word=LONGEST_WORD
        )
        backend = word_pieces(model, kind == "bert", lowercase)
        if "cls" in special and "sep" in special:
            frame_with(backend, special["cls"], special["sep"])
    sentinels = [token for token in vocabulary if re.fullmatch(r"<extra_id_\d+>", token)]
    backend.add_special_tokens([*special.values(), *sentinels])
    return Tokenizer.from_backend(backend, special)


def virtual() -> Tokenizer:
    """No tokens at all, for a model that reads no text."""
    return Tokenizer.from_backend(tokenizers.Tokenizer(models.WordLevel({}, unk_token="")), {})
