"""The pipelines around a vocabulary, shared by the tokenizers that we train and that we read."""

from collections.abc import Mapping

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

_BLANK = r"[\s\x1c-\x1f]"  # as Python trims
_TRIM = normalizers.Replace(Regex(rf"\A{_BLANK}+|{_BLANK}+\z"), "")
_WIDE = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes as the characters from 256 on.
_BYTES = {256 + n: b for n, b in enumerate(b for b in range(256) if b not in _PRINTABLE)}


def spelt_bytes(token: str) -> bytes:
    """Return the bytes that a token of a byte-level vocabulary stands for."""
    return token.translate(_BYTES).encode("latin-1", "replace")


def byte_level(model: models.Model, spaced: bool = False) -> tokenizers.Tokenizer:
    """GPT-2's. If `spaced`, a word at the start is spelt as it is after a space."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if spaced:
        no_word = Regex(rf"\A (?![\p{{L}}\p{{N}}\"“‘(])|\A (?=[{_WIDE}])")
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(" "), normalizers.Replace(no_word, "")]
        )
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    return backend


def word_pieces(model: models.Model, clean: bool, lowercase: bool) -> tokenizers.Tokenizer:
    """BERT's. `clean` drops control and format characters."""
    steps = []
    if clean:  # the library's own cleaning would drop private-use characters too
        steps.append(normalizers.Replace(Regex(r"[\x{fffd}\p{Cf}]|(?![\t\n\r])\p{Cc}"), ""))
    if lowercase:  # the library lower-cases letter by letter, and so misses the final sigma
        steps.append(normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"))
    steps.append(normalizers.BertNormalizer(False, True, lowercase, lowercase))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def whole_entries(kind: str, vocabulary: Mapping[str, int], unknown: str) -> tokenizers.Tokenizer:
    """One token per character (`char`), or per run between spaces and line ends (`space`)."""
    backend = tokenizers.Tokenizer(models.WordLevel(dict(vocabulary), unk_token=unknown))
    backend.normalizer = _TRIM
    if kind == "char":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    else:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[ \n]"), "removed")
    return backend


def frame_with(
    backend: tokenizers.Tokenizer, start: str | None, end: str | None, closes: bool = True
) -> None:
    """Make `transformers` put these tokens around its inputs, as they stand in training."""
    named = {name: token for name, token in (("start", start), ("end", end)) if token}
    opened, closed = ["start"] * bool(start), ["end"] * bool(end)
    second = ["$B:1", *["end:1"] * closes] if end else [*opened, "$B"]
    backend.post_processor = processors.TemplateProcessing(
        single=[*opened, "$A", *closed * closes],
        pair=[*opened, "$A", *closed, *second],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
            for name, token in named.items()
        ],
    )
