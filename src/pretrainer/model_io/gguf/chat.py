"""Stores a model's chat template, stop tokens and sampling defaults in a GGUF file."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import gguf

from pretrainer.core.console import warn
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.gguf.chat_probes import TemplateProbe, probe_of, token_variables
from pretrainer.model_io.gguf.stop_tokens import add_stop_tokens
from pretrainer.tokenization.tokenizer import Tokenizer

_KEYS = gguf.Keys.Tokenizer
# What `transformers` samples with where a generation config is silent.
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_TRANSFORMERS_ORDER = "penalties;temperature;top_k;top_p;min_p"
_NOT_STORABLE = ("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "min_new_tokens")


def add_chat(writer: gguf.GGUFWriter, tokenizer: Tokenizer, generation: Mapping[str, Any]) -> None:
    """Add what a runtime needs to prompt a causal model, to sample from it and to stop it.

    `generation` is the model's generation config. The writer must already have the vocabulary.
    """
    probe = probe_of(tokenizer)
    if templates := _named_templates(tokenizer):
        metadata = writer.kv_data[0]
        writer.add_chat_template(
            [
                {"name": name, "template": _for_llama_cpp(source, tokenizer, metadata)}
                for name, source in templates.items()
            ]
        )
    if probe:
        _leave_special_tokens_to_template(writer, tokenizer, probe)
    elif tokenizer.chat_template:
        warn("the chat template fails on a simple greeting, so a chat with this model will too.")
    defaults = GenerationDefaults.parse(generation)
    add_stop_tokens(writer, tokenizer, probe, defaults.eos_token_id)
    _add_sampling(writer, defaults, generation.get("do_sample"))


def _named_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the tokenizer's templates by name. llama.cpp uses `default` and `tool_use`."""
    listed = tokenizer.settings.get("chat_template")
    templates = {x["name"]: x["template"] for x in listed} if isinstance(listed, list) else {}
    for name, content in tokenizer.files.items():
        if (path := PurePosixPath(name)).match("additional_chat_templates/*.jinja"):
            templates[path.stem] = content.decode()
    if tokenizer.chat_template:
        templates["default"] = tokenizer.chat_template
    return templates


def _for_llama_cpp(
    source: str, tokenizer: Tokenizer, metadata: Mapping[str, gguf.GGUFValue]
) -> str:
    """Return a template that renders in llama.cpp as `source` does in `transformers`.

    llama.cpp defines only `bos_token` and `eos_token`, and defines them even for a tokenizer that
    has no such token, so the template is given its own definitions where they would differ.
    """
    definitions = ""
    for name, token in ({"bos_token": ""} | token_variables(tokenizer)).items():
        stored = metadata.get(f"tokenizer.ggml.{name}_id")
        is_defined = name in ("bos_token", "eos_token") and stored is not None
        if stored and is_defined and tokenizer.id_to_token(stored.value) == token:
            continue
        if re.search(rf"\b{name}\b", source):
            definitions += f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}"
    if definitions and source[:1].isspace():  # Jinja would trim a newline after the last tag
        definitions += "{{ '' }}"
    return definitions + source


def _leave_special_tokens_to_template(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, probe: TemplateProbe
) -> None:
    """Keep the runtimes from adding anything to a chat prompt that training did not add.

    They encode a chat prompt with the same flags as plain text. Where the two need different flags,
    a model that has a chat template gets those of the chat.
    """
    metadata = writer.kv_data[0]

    def turn_off(key: str) -> None:
        metadata[key] = gguf.GGUFValue(False, gguf.GGUFValueType.BOOL)

    turn_off(_KEYS.ADD_EOS)
    bos = metadata.get(_KEYS.BOS_ID)
    # A BOS that the template writes first is not doubled, since llama.cpp removes it from the text.
    if not bos or not probe.first_prompt().startswith(tokenizer.id_to_token(bos.value) or ""):
        turn_off(_KEYS.ADD_BOS)
    # llama.cpp puts SentencePiece's prefix space after every special token. Many tokenizers put it
    # only at the very start of a text.
    if _KEYS.ADD_PREFIX in metadata and tokenizer.end_id is not None:
        end = tokenizer.id_to_token(tokenizer.end_id)
        after_special = tokenizer.with_special_token_parsing().encode(f"{end}a")[1:]
        if after_special != tokenizer.encode("a"):
            turn_off(_KEYS.ADD_PREFIX)


def _add_sampling(
    writer: gguf.GGUFWriter, defaults: GenerationDefaults, do_sample: bool | None
) -> None:
    """Store the sampling settings. A model that states none gets those of each runtime."""
    stated = defaults.model_dump(include=set(_TRANSFORMERS_SAMPLING), exclude_none=True)
    if do_sample is False:
        writer.add_sampling_temp(0.0)
    elif do_sample or stated:
        values = _TRANSFORMERS_SAMPLING | stated
        writer.add_sampling_sequence(_TRANSFORMERS_ORDER)
        writer.add_sampling_temp(values["temperature"])
        writer.add_sampling_top_k(max(int(values["top_k"]), 0))
        writer.add_sampling_top_p(values["top_p"])
        writer.add_sampling_min_p(values["min_p"])
    if defaults.repetition_penalty != 1:
        writer.add_sampling_penalty_repeat(defaults.repetition_penalty)
        # `transformers` penalizes every earlier token, and the runtimes only the last 64.
        context = writer.kv_data[0][gguf.Keys.LLM.CONTEXT_LENGTH.format(arch=writer.arch)]
        writer.add_sampling_penalty_last_n(context.value)
    if ignored := [key for key in _NOT_STORABLE if getattr(defaults, key)]:
        warn(f"a GGUF file has no place for {' and '.join(ignored)} of the generation config.")
