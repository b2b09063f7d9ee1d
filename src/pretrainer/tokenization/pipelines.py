"""The normalizer, pre-tokenizer and decoder that `transformers` imposes for some model types."""

import json
from functools import cache
from typing import Any

import tokenizers

Pipeline = str  # JSON with the `_STEPS` keys of a tokenizer.json
_STEPS = ("normalizer", "pre_tokenizer", "decoder")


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


def with_pipeline(backend: tokenizers.Tokenizer, pipeline: Pipeline) -> tokenizers.Tokenizer:
    spec = json.loads(backend.to_str()) | json.loads(pipeline)
    return tokenizers.Tokenizer.from_str(json.dumps(spec))
