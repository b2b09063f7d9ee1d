"""The steps around a byte-level BPE that a model type of `transformers` insists on."""

import json
from functools import cache
from typing import Any

import tokenizers

Pipeline = str  # the steps' part of a tokenizer.json
_STEPS = ("normalizer", "pre_tokenizer", "decoder")


def imposed_class(model_type: str) -> Any:
    """Return the class that `AutoTokenizer` builds for a model type, whatever its files say."""
    from transformers.models.auto import tokenization_auto as auto

    name = auto.TOKENIZER_MAPPING_NAMES.get(model_type) or "TokenizersBackend"
    if model_type not in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or "Backend" in name:
        return None
    return auto.tokenizer_class_from_name(name.removesuffix("Fast"))


@cache
def required_pipeline(model_type: str) -> Pipeline | None:
    """Return the steps that a new BPE needs, to be read as it was trained under this type."""
    if (kind := imposed_class(model_type)) is None:
        return None
    description = json.loads(kind().backend_tokenizer.to_str())
    steps = json.dumps({name: description[name] for name in _STEPS})
    return steps if description["model"]["type"] == "BPE" and "ByteLevel" in steps else None


def with_steps(backend: tokenizers.Tokenizer, pipeline: Pipeline) -> tokenizers.Tokenizer:
    description = json.loads(backend.to_str()) | json.loads(pipeline)
    return tokenizers.Tokenizer.from_str(json.dumps(description))
