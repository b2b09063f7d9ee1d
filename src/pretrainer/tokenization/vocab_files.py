"""Building tokenizers from vocabulary files, such as vocab.txt, or vocab.json and merges.txt."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.core.text_files import read_text
from pretrainer.tokenization.backends import (
    byte_level_backend,
    set_special_template,
    word_level_backend,
    wordpiece_backend,
)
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
MAX_WORD_CHARS = 200  # WordPiece maps a longer word to the unknown token


def guess_special_tokens(vocabulary: Container[str]) -> dict[str, str]:
    """Map roles such as `eos` to tokens, by looking for their usual names in the vocabulary."""
    present = {role: [x for x in names if x in vocabulary] for role, names in USUAL_NAMES.items()}
    return {role: names[0] for role, names in present.items() if names}


def _read_lines(path: Path) -> list[str]:
    return read_text(path).rstrip("\n").split("\n")


def read_vocabulary(path: Path) -> dict[str, int]:
    """Read a vocab.json, or a text file in which a token's id is its line number from 0.

    A repeated token gets the id of its last line. Its earlier lines get placeholder tokens, so that
    no id shifts.
    """
    if path.suffix.lower() == ".json":
        entries = read_json(path)
        for token, number in entries.items():
            if type(number) is not int or number < 0:
                raise UserError(
                    f"{path} does not map tokens to ids, as a vocab.json does: {token!r:.40} has "
                    f"{number!r:.40}. Restore it."
                )
        return entries
    rows = [line.split() or [line] for line in _read_lines(path)]
    if rows == [[""]]:
        raise UserError(f"{path} is empty. Name a list with one token on each line.")
    has_count = [len(row) > 1 and bool(_NUMBER.fullmatch(row[1])) for row in rows]
    if len(rows[0]) > 1 and not has_count[0] and 2 * sum(has_count) > len(rows):
        raise UserError(f"{path}, line 1: this header would shift every id by one. Remove it.")
    tokens = [row[0] for row in rows]
    last = {token: number for number, token in enumerate(tokens) if token}
    return {
        token if last.get(token) == number else f"[line {number + 1}]": number
        for number, token in enumerate(tokens)
    }


def _read_merges(path: Path, vocabulary: Mapping[str, int]) -> list[tuple[str, ...]]:
    """Read a BPE merges file, and check that it matches the vocabulary."""
    merges: list[tuple[str, ...]] = []
    for number, line in enumerate(_read_lines(path), 1):
        pair = tuple(line.split())
        if len(pair) == 2 and all(part in vocabulary for part in (*pair, "".join(pair))):
            merges.append(pair)
        elif pair and number > 1:  # the first line is a header
            raise UserError(
                f"{path}, line {number}: {line[:40]!r} is not two tokens that join into one of the "
                "vocabulary. Use the merges that belong to it."
            )
    multi_char = [x for x in vocabulary if len(x) > 1 and not x.startswith(("<", "["))]
    merged = set(map("".join, merges))
    unreachable = [token for token in multi_char if token not in merged]
    if len(unreachable) > max(8, len(multi_char) / 20):
        raise UserError(
            f"{path}: no merge makes {len(unreachable):,} of the vocabulary's tokens, such as "
            f"{unreachable[0]!r}. The file is cut short, or belongs to another vocabulary. "
            "Replace it."
        )
    return merges


def _is_cased(path: Path, vocabulary: Mapping[str, int]) -> bool:
    """Return whether the vocabulary is cased. A few added capitalised tokens do not count."""
    upper = [token for token in vocabulary if re.fullmatch("(##)?[A-Z][A-Za-z]*", token)]
    lower = [token for token in vocabulary if re.fullmatch("(##)?[a-z]+", token)]
    if 0 < 20 * len(upper) <= len(lower):
        warn(
            f"{path} is lower-case but for {len(upper):,} token(s), such as {upper[0]!r}. "
            "Text is lower-cased, so they go unused; tokenizer.lowercase overrides this."
        )
    return 20 * len(upper) > len(lower)


def _detect_kind(path: Path, config: TokenizerConfig, vocabulary: Mapping[str, int]) -> str:
    if config.kind in ("unigram", "xlmroberta"):
        raise UserError(f"{path} is a list, and {config.kind} needs a SentencePiece .model file.")
    if config.kind != "auto":
        return config.kind
    if config.merges or path.suffix.lower() == ".json":
        return "bpe"
    if any(token.startswith("##") for token in vocabulary):
        return "bert"
    raise UserError(f"{path} does not say how to split text. Set kind to bert, char, space or bpe.")


def _load_bpe(
    path: Path, config: TokenizerConfig, vocabulary: dict[str, int], unknown: str | None
) -> tokenizers.Tokenizer:
    merges = user_path(config.merges) if config.merges else path.with_name("merges.txt")
    if not merges.exists():
        raise UserError(f"bpe needs merges, and {merges} does not exist. Name them with merges.")
    if unknown is None and not vocabulary.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise UserError(f"{path} lacks some bytes and an unknown token, so text would vanish.")
    return byte_level_backend(
        models.BPE(vocabulary, _read_merges(merges, vocabulary), unk_token=unknown)
    )


def load_vocab_file(path: Path, config: TokenizerConfig) -> Tokenizer:
    """Build a tokenizer from a vocabulary file, guessing the settings that `config` leaves open."""
    vocabulary = read_vocabulary(path)
    kind = _detect_kind(path, config, vocabulary)
    special = guess_special_tokens(vocabulary)
    configured = config.special_tokens or {}
    special |= {role: token for role, token in configured.items() if token in vocabulary}
    if kind == "bpe":
        backend = _load_bpe(path, config, vocabulary, special.get("unk"))
    elif "unk" not in special:
        raise UserError(
            f"{path} has no [UNK] or <unk> for text that it does not cover. Add one, or name it: "
            "special_tokens={unk: TOKEN}."
        )
    elif kind in ("char", "space"):
        backend = word_level_backend(kind, vocabulary, special["unk"])
    else:
        lowercase = config.lowercase
        if lowercase == "auto":
            lowercase = kind == "bert" and not _is_cased(path, vocabulary)
        model = models.WordPiece(
            vocabulary, unk_token=special["unk"], max_input_chars_per_word=MAX_WORD_CHARS
        )
        backend = wordpiece_backend(model, kind == "bert", lowercase)
        if "cls" in special and "sep" in special:
            set_special_template(backend, special["cls"], special["sep"])
    sentinels = [token for token in vocabulary if re.fullmatch(r"<extra_id_\d+>", token)]
    backend.add_special_tokens([*special.values(), *sentinels])
    return Tokenizer.from_backend(backend, special)
