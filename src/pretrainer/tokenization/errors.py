"""Handling three failures of `tokenizers`: Rust panics, bare Exceptions and dropped text."""

from collections.abc import Iterator
from contextlib import contextmanager

import tokenizers
from tokenizers import models

from pretrainer.core.errors import UserError, first_line

_RARE_CHARACTERS = "Zé滷😀"


@contextmanager
def convert_panics() -> Iterator[None]:
    """Re-raise a Rust panic, which some bad tokenizer files cause, as a ValueError.

    `PanicException` does not derive from Exception and cannot be imported, so it is matched by
    name.
    """
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError(first_line(error)) from None
        raise


@contextmanager
def explain_missing_unk() -> Iterator[None]:
    """Turn the library's bare Exception about a missing unknown token into a UserError."""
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
    """Return whether the backend silently drops characters, as BPE without an unknown token can."""
    model = backend.model
    if not isinstance(model, models.BPE) or model.unk_token:
        return False
    text = (
        backend.normalizer.normalize_str(_RARE_CHARACTERS)
        if backend.normalizer
        else _RARE_CHARACTERS
    )
    if backend.pre_tokenizer:
        text = "".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return not all(map(model.tokenize, text))
