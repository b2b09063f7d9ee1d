"""The normalizer, pre-tokenizer and decoder that a new tokenizer needs for some model types."""

import json
from functools import cache
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from pretrainer.tokenization.backends import byte_level_backend

Pipeline = str  # JSON with some or all of the `_STEPS` keys of a tokenizer.json
_STEPS = ("normalizer", "pre_tokenizer", "decoder")
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def imposed_class(model_type: str) -> Any:
    """Return the class that `AutoTokenizer` forces on a model type despite its files, or None."""
    from transformers.models.auto import tokenization_auto as auto

    name = auto.TOKENIZER_MAPPING_NAMES.get(model_type) or "TokenizersBackend"
    if model_type not in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or "Backend" in name:
        return None
    return auto.tokenizer_class_from_name(name.removesuffix("Fast"))


@cache
def required_pipeline(model_type: str) -> Pipeline | None:
    """Return the byte-level BPE pipeline that `AutoTokenizer` imposes on a model type, or None.

    A new tokenizer must be trained with this pipeline to give the same ids after it is exported.
    """
    tokenizer_class = imposed_class(model_type)
    if tokenizer_class is None:
        return None
    spec = json.loads(tokenizer_class().backend_tokenizer.to_str())
    steps = json.dumps({name: spec[name] for name in _STEPS})
    return steps if spec["model"]["type"] == "BPE" and "ByteLevel" in steps else None


def runtime_pipeline(model_type: str, data_version: int) -> Pipeline | None:
    """Return the pre-tokenizer with which local runtimes split a model type's text, or None.

    Ollama splits the text of every Qwen3 by Qwen's pattern, whatever the file says. Unlike Qwen's
    own tokenizer, it does not normalize. Data version 1 keeps GPT-2's pattern for all model types.
    """
    if model_type not in ("qwen3", "qwen3_moe") or data_version == 1:
        return None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return json.dumps({"pre_tokenizer": json.loads(backend.to_str())["pre_tokenizer"]})


def without_prefix_space(pipeline: Pipeline | None = None) -> Pipeline:
    """Return a byte-level pipeline that puts no space before a text, which llama.cpp cannot do."""
    plain = json.loads(byte_level_backend(tokenizers.models.BPE()).to_str())
    return json.dumps({key: plain[key] for key in _STEPS} | json.loads(pipeline or "{}"))


def with_pipeline(backend: tokenizers.Tokenizer, pipeline: Pipeline) -> tokenizers.Tokenizer:
    spec = json.loads(backend.to_str()) | json.loads(pipeline)
    return tokenizers.Tokenizer.from_str(json.dumps(spec))
