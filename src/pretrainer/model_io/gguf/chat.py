"""Stores a model's chat template, stop tokens and sampling defaults in a GGUF file."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import gguf

from pretrainer.core.console import warn
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.gguf.chat_dialect import for_llama_cpp
from pretrainer.model_io.gguf.chat_probes import (
    QUESTION,
    TemplateProbe,
    conversation,
    probe_of,
    token_variables,
)
from pretrainer.model_io.gguf.stop_tokens import add_stop_tokens
from pretrainer.tokenization.sentencepiece import SPACE
from pretrainer.tokenization.tokenizer import Tokenizer

Metadata = dict[str, gguf.GGUFValue]
_KEYS = gguf.Keys.Tokenizer
_OFF = gguf.GGUFValue(False, gguf.GGUFValueType.BOOL)
# What `transformers` samples with where a generation config is silent.
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_TRANSFORMERS_ORDER = "penalties;temperature;top_k;top_p;min_p"
_NOT_STORABLE = ("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "min_new_tokens")


def add_chat(writer: gguf.GGUFWriter, tokenizer: Tokenizer, generation: Mapping[str, Any]) -> None:
    """Add what a runtime needs to prompt a causal model, to sample from it and to stop it.

    `generation` is the model's generation config. The writer must already have the vocabulary.
    """
    metadata = writer.kv_data[0]
    probe = probe_of(tokenizer.chat_template, tokenizer)
    opening = ""
    if probe:
        # The runtimes encode a chat prompt with the same flags as plain text. Where the two need
        # different flags, a model that has a chat template gets those of the chat.
        _leave_bos_to_template(metadata, tokenizer, probe)
        opening = _leave_prefix_space_to_template(metadata, tokenizer, probe)
    elif tokenizer.chat_template:
        warn("the chat template fails on a simple greeting, so a chat with this model will too.")
    variables = _undefined_variables(metadata, tokenizer)
    writer.add_chat_template(
        [
            {"name": name, "template": for_llama_cpp(source, variables, opening)}
            for name, source in _named_templates(tokenizer).items()
        ]
    )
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


def _undefined_variables(metadata: Metadata, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the special tokens that a template would see otherwise, or not at all, in llama.cpp.

    It defines only `bos_token` and `eos_token`, and those even if the tokenizer has no such token.
    """
    defined = {
        name: tokenizer.id_to_token(metadata[key].value)
        for name, key in (("bos_token", _KEYS.BOS_ID), ("eos_token", _KEYS.EOS_ID))
        if key in metadata
    }
    variables = {"bos_token": ""} | token_variables(tokenizer)
    return {name: token for name, token in variables.items() if defined.get(name) != token}


def _leave_bos_to_template(metadata: Metadata, tokenizer: Tokenizer, probe: TemplateProbe) -> None:
    """Keep the runtimes from adding a BOS or EOS to a chat prompt that had none in training.

    A BOS that the template writes first is not doubled, since llama.cpp removes it from the text.
    """
    metadata[_KEYS.ADD_EOS] = _OFF
    with_system = probe.render(conversation("system user", ["Be brief.", QUESTION]))
    prompts = filter(None, [probe.first_prompt(), with_system])
    bos = tokenizer.id_to_token(metadata[_KEYS.BOS_ID].value) if _KEYS.BOS_ID in metadata else None
    if not bos or not all(prompt.startswith(bos) for prompt in prompts):
        metadata[_KEYS.ADD_BOS] = _OFF


def _leave_prefix_space_to_template(
    metadata: Metadata, tokenizer: Tokenizer, probe: TemplateProbe
) -> str:
    """Turn off SentencePiece's prefix space if the tokenizer has none after a special token.

    llama.cpp puts it after each of them, and many tokenizers only at the very start of a text.
    Return the space that the template must then write first, or "".
    """
    has_prefix = _KEYS.ADD_PREFIX in metadata and metadata[_KEYS.ADD_PREFIX].value
    if not has_prefix or tokenizer.end_id is None:
        return ""
    parsing = tokenizer.with_special_token_parsing()
    if parsing.encode(f"{tokenizer.id_to_token(tokenizer.end_id)}a")[1:] == parsing.encode("a"):
        return ""
    metadata[_KEYS.ADD_PREFIX] = _OFF
    prompt = probe.first_prompt()
    first_token = tokenizer.id_to_token(parsing.encode(prompt)[0]) or ""
    return " " if first_token.startswith(SPACE) and not prompt.startswith(" ") else ""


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
