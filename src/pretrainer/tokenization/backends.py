"""Builders of `tokenizers` pipelines, shared by trained tokenizers and vocabulary files."""

from collections.abc import Mapping

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

_WHITESPACE = r"[\s\x1c-\x1f]"  # what Python's `str.strip` removes
_TRIM = normalizers.Replace(Regex(rf"\A{_WHITESPACE}+|{_WHITESPACE}+\z"), "")
_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}"
CONTROL_CHARACTERS = r"[\x{fffd}\p{Cf}]|(?![\t\n\r])\p{Cc}"
FINAL_SIGMA = r"(?<=\p{L})Σ(?!\p{L})"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write the unprintable bytes as the characters from 256 upwards.
_BYTES = {256 + n: b for n, b in enumerate(b for b in range(256) if b not in _PRINTABLE)}


def byte_level_bytes(token: str) -> bytes:
    """Return the bytes that a token of a byte-level vocabulary stands for."""
    return token.translate(_BYTES).encode("latin-1", "replace")


def byte_level_backend(model: models.Model, prefix_space: bool = False) -> tokenizers.Tokenizer:
    """Build GPT-2's byte-level pipeline around `model`.

    With `prefix_space`, a word at the start of the text gets the same tokens as it would after a
    space.
    """
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if prefix_space:
        needless_space = Regex(rf"\A (?![\p{{L}}\p{{N}}\"“‘(])|\A (?=[{_CJK}])")
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(" "), normalizers.Replace(needless_space, "")]
        )
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    return backend


def wordpiece_backend(model: models.Model, clean: bool, lowercase: bool) -> tokenizers.Tokenizer:
    """Build BERT's pipeline around `model`. `clean` drops control and format characters."""
    steps = []
    if clean:  # the library's own cleaning would drop private-use characters too
        steps.append(normalizers.Replace(Regex(CONTROL_CHARACTERS), ""))
    if lowercase:  # the library lower-cases letter by letter, and so misses the final sigma
        steps.append(normalizers.Replace(Regex(FINAL_SIGMA), "ς"))
    steps.append(normalizers.BertNormalizer(False, True, lowercase, lowercase))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def word_level_backend(
    kind: str, vocabulary: Mapping[str, int], unknown: str
) -> tokenizers.Tokenizer:
    """Build a tokenizer with one token per character (`char`) or per word (`space`).

    Words are separated by spaces and newlines.
    """
    backend = tokenizers.Tokenizer(models.WordLevel(dict(vocabulary), unk_token=unknown))
    backend.normalizer = _TRIM
    if kind == "char":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    else:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[ \n]"), "removed")
    return backend


def set_special_template(
    backend: tokenizers.Tokenizer, start: str | None, end: str | None, append_end: bool = True
) -> None:
    """Set the post-processor, so that `transformers` adds the same special tokens as training.

    Without `append_end`, the `end` token only separates the two texts of a pair.
    """
    named = {name: token for name, token in (("start", start), ("end", end)) if token}
    prefix = ["start"] if start else []
    single = [*prefix, "$A"]
    pair = [*single, "end", "$B:1"] if end else [*single, *prefix, "$B"]
    if end and append_end:
        single.append("end")
        pair.append("end:1")
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=pair,
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
            for name, token in named.items()
        ],
    )
