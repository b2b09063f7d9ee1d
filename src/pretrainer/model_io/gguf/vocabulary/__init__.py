"""Writes a tokenizer into a GGUF file, so that llama.cpp gives the same token ids."""

import json

import gguf

from pretrainer.model_io.gguf.vocabulary.byte_level import convert_byte_level
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary, token_table
from pretrainer.tokenization.tokenizer import Tokenizer

__all__ = ["Vocabulary", "add_vocabulary"]


def add_vocabulary(
    writer: gguf.GGUFWriter,
    tokenizer: Tokenizer,
    rows: int,
    *,
    embeds: bool = False,
    eos_id: int | None = None,
) -> Vocabulary:
    """Add the tokenizer to the writer's metadata, or raise a UserError."""
    spec = json.loads(tokenizer.files["tokenizer.json"])
    vocabulary = token_table(spec, rows)
    convert_byte_level(spec, vocabulary)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges(vocabulary.merges)
    before, _, after = tokenizer.special_template
    vocabulary.add_bos = before[:1] == [tokenizer.start_id]
    writer.add_bos_token_id(tokenizer.start_id or 0)
    writer.add_eos_token_id((tokenizer.end_id or 0) if eos_id is None else eos_id)
    writer.add_add_bos_token(vocabulary.add_bos)
    writer.add_add_eos_token(embeds and bool(after))
    return vocabulary
