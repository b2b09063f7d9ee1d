"""Writes a tokenizer into a GGUF file, so that llama.cpp gives the same token ids.

llama.cpp does not run a tokenizer.json. It has four fixed algorithms with a few options, so each
module here accepts only the pipelines that one of them reproduces, and refuses the rest.
"""

import json
import re

import gguf

from pretrainer.model_io.gguf.vocabulary.byte_level import convert_byte_level
from pretrainer.model_io.gguf.vocabulary.pipeline import Spec, steps_of, unsupported
from pretrainer.model_io.gguf.vocabulary.sentencepiece import convert_bpe, convert_unigram
from pretrainer.model_io.gguf.vocabulary.special_tokens import assign_roles, check_added_tokens
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary, token_table
from pretrainer.model_io.gguf.vocabulary.wordpiece import convert_wordpiece
from pretrainer.tokenization.tokenizer import Tokenizer, model_type_of

__all__ = ["Vocabulary", "add_vocabulary"]

# llama.cpp changes how it tokenizes, or fails to load, if the model's name contains one of these.
_RESERVED_NAMES = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)


def _convert_model(spec: Spec, vocabulary: Vocabulary) -> None:
    model = spec["model"]
    model_type = model_type_of(model)
    is_byte_level = any(x["type"] == "ByteLevel" for x in steps_of(spec.get("pre_tokenizer")))
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model_type == "WordPiece":
        convert_wordpiece(spec, vocabulary)
    elif model_type == "BPE" and marks_words:
        raise unsupported("its BPE tokens mark the middle or the end of a word")
    elif model_type == "BPE" and is_byte_level:
        convert_byte_level(spec, vocabulary)
    elif model_type == "BPE":
        convert_bpe(spec, vocabulary)
    elif model_type == "Unigram" and is_byte_level:
        raise unsupported("it is a Unigram model over bytes, as tokenizer.kind=unigram trains")
    elif model_type == "Unigram":
        convert_unigram(spec, vocabulary)
    else:
        raise unsupported("it has one token per character or word, as tokenizer.kind=char or space")


def _write(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    keys, types = gguf.Keys.Tokenizer, gguf.GGUFValueType
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    for key, values, item_type in (
        (keys.LIST, vocabulary.tokens, types.STRING),
        (keys.TOKEN_TYPE, vocabulary.types, types.INT32),
        (keys.SCORES, vocabulary.scores, types.FLOAT32),
        (keys.MERGES, vocabulary.merges, types.STRING),
        (keys.PRECOMPILED_CHARSMAP, vocabulary.character_map, types.UINT8),
    ):
        if values:  # with the type given, the writer does not inspect each item
            writer.add_key_value(key, values, types.ARRAY, item_type)
    for role, token_id in vocabulary.special_ids.items():
        writer.add_uint32(getattr(keys, f"{role.upper()}_ID"), token_id)
    writer.add_add_bos_token(vocabulary.add_bos)
    writer.add_add_eos_token(vocabulary.add_eos)
    writer.add_add_sep_token(vocabulary.add_sep)
    if vocabulary.model in ("llama", "t5"):
        writer.add_add_space_prefix(vocabulary.add_space_prefix)
    if vocabulary.model == "t5":
        writer.add_remove_extra_whitespaces(vocabulary.remove_extra_whitespaces)


def add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, rows: int, *, embeds: bool = False
) -> Vocabulary:
    """Add a tokenizer to the writer's metadata, or raise a UserError if llama.cpp lacks its kind.

    `rows` is the number of rows in the model's embedding. With `embeds`, llama.cpp puts the special
    tokens on both sides of a text, and otherwise it starts a prompt as `generate` does. Call this
    after `add_name`, since the model's name can affect the tokenizer.
    """
    spec = json.loads(tokenizer.files["tokenizer.json"])
    vocabulary = token_table(tokenizer, spec, rows)
    vocabulary.serves_chats = bool(tokenizer.chat_template) and not embeds
    _convert_model(spec, vocabulary)
    assign_roles(tokenizer, vocabulary, embeds)
    check_added_tokens(tokenizer, spec, vocabulary)
    del spec
    vocabulary.make_unique()
    _write(writer, vocabulary)
    if name := writer.kv_data[0].get(gguf.Keys.General.NAME):
        name.value = _RESERVED_NAMES.sub(lambda x: "_".join(filter(None, x.groups())), name.value)
    return vocabulary
