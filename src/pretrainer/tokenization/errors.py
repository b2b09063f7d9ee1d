"""The ways in which `tokenizers` fails: by a panic, by a bare Exception, and in silence."""

from collections.abc import Iterator
from contextlib import contextmanager

import tokenizers
from tokenizers import models

from pretrainer.core.errors import UserError, first_line

_RARE = "Zé滷😀"


@contextmanager
def without_panic() -> Iterator[None]:
    """Its panic on some bad files is no Exception, and has no class to import."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError(first_line(error)) from None
        raise


@contextmanager
def encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception or "unk" not in str(error).lower():
            raise
        raise UserError(
            "The tokenizer lacks a part of this text, and has no unknown token to put in its "
            f"place ({first_line(error)}). Use one that has, or let one be trained."
        ) from None


def drops_text(backend: tokenizers.Tokenizer) -> bool:
    """A BPE model without an unknown token leaves out the characters that it lacks."""
    if not isinstance(model := backend.model, models.BPE) or model.unk_token:
        return False
    text = backend.normalizer.normalize_str(_RARE) if backend.normalizer else _RARE
    if backend.pre_tokenizer:
        text = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return not all(map(model.tokenize, text))
