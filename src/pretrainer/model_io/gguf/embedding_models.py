"""Lays out a model whose output is one vector for a text, with the pooling that makes it."""

import json

import numpy as np
from gguf import PoolingType

from pretrainer.model_io.gguf.decoders import decoder_layout
from pretrainer.model_io.gguf.encoders import encoder_layout
from pretrainer.model_io.gguf.layout import Layout, refusal
from pretrainer.model_io.gguf.weights import NativeWeights
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.sentence_settings import SentenceSettings, default_pooling
from pretrainer.models.architecture import Architecture

_POOLING_TYPES = {"mean": PoolingType.MEAN, "first": PoolingType.CLS, "last": PoolingType.LAST}
_PRETRAINING_HEADS = {"lm", "mlm", "sp"}  # an embedding does not need these


def embedding_settings(source: PretrainedSource, arch: Architecture) -> SentenceSettings | None:
    """Return how the file will embed a text, or None if the model is not one for embedding.

    An encoder without sentence-transformers files gets the pooling that `embed` would use.
    """
    if arch.modality != "text" or arch.decoder_layers or arch.encoder != "transformer":
        return None
    if source.sentence_settings:
        return source.sentence_settings
    if "lm" in arch.head.kinds:
        return None
    return SentenceSettings(default_pooling(arch))


def _require_plain_pooling(arch: Architecture, settings: SentenceSettings) -> None:
    if arch.dual:
        raise refusal("llama.cpp has no dual encoder")
    if heads := [head for head in arch.head.kinds if head not in _PRETRAINING_HEADS]:
        raise refusal(f"it has a {heads[0]} head, and only generation and embedding are covered")
    if settings.unsupported:
        raise refusal(f"it makes its vectors with {settings.unsupported}, which llama.cpp lacks")
    if settings.pooling not in _POOLING_TYPES:
        raise refusal(
            f"llama.cpp has no {settings.pooling} pooling",
            "Train with objective.pooling=mean, or export it to a folder.",
        )


def _usage_notes(settings: SentenceSettings, arch: Architecture) -> list[str]:
    """Return what a client has to do itself, since a GGUF file cannot ask the runtime to."""
    notes = []
    prefixes = [
        f"{json.dumps(text, ensure_ascii=False)} before each {name}"
        for name, text in settings.prompts.items()
        if text
    ]
    if prefixes:
        notes.append(f"The runtime adds no prefix. Put {', and '.join(prefixes)}.")
    if settings.truncate_dim and settings.truncate_dim < arch.hidden_size:
        notes.append(f"Keep only the first {settings.truncate_dim:,} numbers of each vector.")
    return notes


def embedding_layout(
    arch: Architecture, weights: NativeWeights, settings: SentenceSettings
) -> Layout:
    """Return the layout of an encoder, or of a causal model that is used as one."""
    _require_plain_pooling(arch, settings)
    weights.skip(r"heads\.")
    if arch.mask == "causal":
        # The runtime wants an output head, and the embeddings stand in for it at no cost.
        tied = {"targets": ("lm",), "tie_embeddings": True, "scale_outputs": False}
        layout = decoder_layout(arch.with_settings(**tied), weights)
    else:
        layout = encoder_layout(arch, weights)
    layout.metadata["pooling_type"] = int(_POOLING_TYPES[settings.pooling])
    # A longer text would get another vector than in `embed`, which truncates it at this length.
    layout.context_length = min(layout.context_length, settings.max_length or arch.max_positions)
    if positions := layout.tensors.get("position_embd.weight"):
        layout.tensors["position_embd.weight"] = positions.take(np.arange(layout.context_length))
    if notes := _usage_notes(settings, arch):
        layout.notes += notes
        layout.metadata["/general.description"] = " ".join(notes)
    return layout
