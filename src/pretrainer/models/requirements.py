"""What an objective needs of a model, and the combinations that are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.media.config import Patches
from pretrainer.nn.config import (
    POOLING_HEADS,
    Architecture,
    Encoder,
    Head,
    Problem,
    Reads,
    Visibility,
)

_ENCODER_KEYS = ("mask", "share_layers", "residual_attention")
_BLOCK_KEYS = (
    *("kv_heads", "head_width", "norm_position", "qk_norm", "attention_scale", "attention_bias"),
    *("gated", "heads", "ffn_width"),
)


@dataclass(frozen=True)
class Needs:
    objective: str
    vocab_size: int
    positions: int
    heads: tuple[Head, ...] = ("lm",)
    decoder: bool = False
    labels: tuple[str, ...] = ()
    target_vocab_size: int | None = None
    isolated: bool = False  # whether rows hold several documents that must not see each other
    streams: bool = False  # whether examples can come as two texts, for a dual model
    token_ids: Mapping[str, int | None] = field(default_factory=dict)  # as a config.json has them
    steady: bool = False  # whether dropout must be off, unless the user asks for it
    noisy: bool = False  # whether it must be on
    reads: Reads = "text"
    patches: Patches | None = None
    bins: int | None = None  # of each frame of speech
    dual: bool = False  # whether it must read them apart
    # As in Architecture:
    unequal: str | None = None
    problem: Problem = "single_label"
    groups: tuple[int, ...] = ()
    crf: bool = False
    # What the config's `auto` means:
    family: str = "nanochat"
    encoder: Encoder = "transformer"
    mask: Visibility | None = None
    dropout: float = 0.0


def require_used(given: Mapping[str, Any], shape: Architecture) -> None:
    """Refuse a key that this composition would ignore."""
    transformer, positions = shape.encoder == "transformer", shape.positions
    attends = transformer or shape.decoder_layers > 0
    wants = {
        **dict.fromkeys(_ENCODER_KEYS, (transformer, "model.encoder=transformer")),
        **dict.fromkeys(_BLOCK_KEYS, (attends, "model.encoder=transformer")),
        **dict.fromkeys(
            ("kernel_size", "block_size"), (shape.encoder == "gatedcnn", "model.encoder=gatedcnn")
        ),
        "bidirectional": (shape.encoder in ("rnn", "lstm", "gru"), "an rnn, lstm or gru encoder"),
        "sinusoids": ("sinusoidal" in positions, "model.positions=sinusoidal"),
        "relative_buckets": ("relative" in positions, "model.positions=relative"),
        "window": (transformer and shape.mask == "causal", "a causal transformer"),
        "rope_base": ("rotary" in positions, "model.positions=rotary"),
        "share_embedding": (shape.decoder_layers > 0, "an objective with a decoder"),
        "activation": (
            attends or bool({"mlm", "cls"} & set(shape.targets)),
            "model.encoder=transformer",
        ),
        "pooling": (bool(POOLING_HEADS & set(shape.targets)), "an objective that classifies"),
        "feature_size": ("clr" in shape.targets, "objective=clip"),
        **dict.fromkeys(("speech_channels", "speech_kernels"), (shape.speech, "objective=s2t")),
        "segments": (shape.vocab_size > 0 and not shape.speech, "a text to read"),
    }
    for key, (used, what) in wants.items():
        on_by_default = getattr(Architecture.model_fields.get(key), "default", None) is True
        if (given.get(key) or (on_by_default and key in given)) and not used:
            raise UserError(f"model.{key}: this has no effect without {what}. Remove it.")
    inside = [
        name for name in given.get("positions", ()) if name in ("relative", "rotary", "alibi")
    ]
    if inside and not attends:
        raise UserError(
            f"model.positions: {inside[0]} positions act inside attention, and {shape.encoder} has "
            "none. Use learned, sinusoidal or none."
        )


def _leak(shape: Architecture, needs: Needs, path: str | None) -> str | None:
    if "bilm" in needs.heads:
        fix = "Set model.encoder to bilstm, bigru or birnn."
        if not shape.two_way:
            return (
                f"model.encoder: {needs.objective} predicts each way from a half of the encoder "
                f"that reads only that way, or it would see its own targets; {shape.encoder} has "
                f"no such halves. {fix}"
            )
        if shape.bidirectional and shape.layers > 1:
            return (
                "model.bidirectional: from the second layer on, each direction reads the other, "
                f"so {needs.objective} would see its own targets. Remove it. {fix}"
            )
    if "lm" not in needs.heads or needs.decoder or not shape.sees_ahead:
        return None
    if shape.encoder != "transformer":
        return (
            f"model.encoder: a backward pass over the text lets {needs.objective} see its own "
            "targets. Use rnn, lstm or gru, without model.bidirectional."
        )
    if shape.mask == needs.mask == "causal_with_prefix":
        return None
    if path and shape.mask == "fully_visible":
        return (
            f"objective: {path} reads both ways, so {needs.objective} would see its own targets. "
            "Set objective=mlm to go on with it as an encoder, or model.mask=causal to change it."
        )
    return (
        f"model.mask: under {shape.mask}, {needs.objective} would see its own targets. "
        f"Set model.mask={needs.mask or 'causal'}."
    )


def require_reads(reads: Reads, wanted: Reads, objective: str, path: str) -> None:
    if reads != wanted:
        raise UserError(
            f"{path} reads {reads}, and the objective {objective} gives {wanted}. "
            "Name another objective, or another model."
        )


def _misfit(shape: Architecture, needs: Needs, path: str | None) -> str | None:
    name = needs.objective
    if needs.decoder != (shape.decoder_layers > 0):
        wants = f"{name} {'needs a' if needs.decoder else 'trains no'} decoder"
        if path:
            has = "none" if needs.decoder else "one"
            return f"model.path: {wants}, and {path} has {has}. Use another model or objective."
        return f"model.decoder_layers: {wants}. Remove model.decoder_layers."
    if "cls" in needs.heads and len(needs.labels) < 1 + (needs.problem != "regression"):
        return f"objective: {name} has a cls head and no classes. Give it the property `labels`."
    if shape.share_embedding and needs.target_vocab_size and needs.decoder:
        return (
            "model.share_embedding: the two sides have different tokenizers, so they cannot share "
            f"a table. Remove {'model.path' if path else 'it'}, or target_tokenizer."
        )
    if shape.vocab_size < needs.vocab_size:
        return f"model.vocab_size: {name} needs {needs.vocab_size:,} rows. Raise it or remove it."
    if shape.max_positions < needs.positions:
        return f"model.max_positions: examples have up to {needs.positions} tokens. Raise it."
    if shape.dual and not needs.streams:
        return (
            f"model.encoder: dual reads two texts apart, which {name} does not give. Use siamese."
        )
    if shape.second and shape.second.width != shape.width and "clr" not in needs.heads:
        return "model.stream_1: the streams' vectors are compared, so give both the same width."
    if needs.isolated and shape.encoder != "transformer":
        return (
            f"data.isolate_documents: {shape.encoder} carries its state across a row. "
            "Use objective.full_sentences=false instead."
        )
    if shape.mask == "causal_with_prefix" and needs.decoder and shape.encoder == "transformer":
        return f"model.mask: the source of {name} has no prefix. Use fully_visible or causal."
    for stream in (shape, shape.second or shape):
        if stream.first_sees_all:
            continue
        if "sp" in needs.heads:
            return (
                f"model.{'mask' if stream.encoder == 'transformer' else 'encoder'}: {name} judges "
                "a pair from its first token, which here cannot see the second text. Use a "
                "fully_visible transformer or a two-way recurrent encoder."
            )
        if POOLING_HEADS & set(needs.heads) and stream.pooling == "first":
            return (
                "model.pooling: this encoder reads from left to right, so its first token misses "
                "what follows. Use last, mean or max."
            )
    return None


def require_fit(shape: Architecture, needs: Needs, path: str | None = None) -> None:
    """Refuse a model that leaks its targets or cannot work. `path` is where it was loaded from."""
    if reason := _misfit(shape, needs, path) or _leak(shape, needs, path):
        raise UserError(reason)
