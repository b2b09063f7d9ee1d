"""Finds the tokenizer of a model that is exported, and loads it in little memory."""

from contextlib import suppress

from pretrainer.checkpoint import store
from pretrainer.model_io.load.locate import resolve_run
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.tokenization.light_load import load_light_tokenizer, read_lazily
from pretrainer.tokenization.load import has_tokenizer
from pretrainer.tokenization.tokenizer import Tokenizer


def tokenizer_of(source: PretrainedSource, tokenizer_name: str | None = None) -> Tokenizer:
    """Return the same tokenizer as `source.require_processor`, without building its encoder."""
    lowercases = source.sentence_settings and source.sentence_settings.lowercase
    if tokenizer_name:
        return load_light_tokenizer(resolve_run(tokenizer_name), source.trusted)
    if store.is_checkpoint(source.folder):
        with suppress(Exception):  # the full loader explains what is wrong with a file
            return read_lazily(source.folder / store.TOKENIZER)
    elif has_tokenizer(source.folder) and not lowercases:
        return load_light_tokenizer(str(source.folder), source.trusted)
    return source.require_tokenizer()
