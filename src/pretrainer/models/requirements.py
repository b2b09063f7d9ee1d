"""What an objective needs of a model, and the combinations that are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.media.config import Patches
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import POOLING_HEADS, Encoder, Head, Modality, Problem, Visibility

_ENCODER_KEYS = ("mask", "share_layers", "residual_attention")
_BLOCK_KEYS = (
    *("kv_heads", "head_width", "norm_position", "qk_norm", "attention_scale", "attention_bias"),
    *("gated", "heads", "ffn_width"),
)


@dataclass(frozen=True)
class ModelRequirements:
    objective: str
    vocab_size: int
    positions: int
    heads: tuple[Head, ...] = ("lm",)
    decoder: bool = False
    labels: tuple[str, ...] = ()
    target_vocab_size: int | None = None
    isolated: bool = False  # whether rows hold several documents that must not see each other
    dual_encoder: bool = False  # whether examples can come as two texts, for a dual model
    token_ids: Mapping[str, int | None] = field(default_factory=dict)  # as a config.json has them
    disables_dropout: bool = False  # whether dropout must be off, unless the user asks for it
    noisy: bool = False  # whether it must be on
    modality: Modality = "text"
    patches: Patches | None = None
    bins: int | None = None  # of each frame of speech
    dual: bool = False  # whether it must read them apart
    # As in Architecture:
    export_blocker: str | None = None
    problem: Problem = "single_label"
    groups: tuple[int, ...] = ()
    crf: bool = False
    # What the config's `auto` means:
    family: str = "nanochat"
    encoder: Encoder = "transformer"
    mask: Visibility | None = None
    dropout: float = 0.0


def require_used(given: Mapping[str, Any], arch: Architecture) -> None:
    """Refuse a key that this composition would ignore."""
    transformer, positions = arch.encoder == "transformer", arch.positions.kinds
    attends = transformer or arch.decoder_layers > 0
    wants = {
        **dict.fromkeys(_ENCODER_KEYS, (transformer, "model.encoder=transformer")),
        **dict.fromkeys(_BLOCK_KEYS, (attends, "model.encoder=transformer")),
        **dict.fromkeys(
            ("kernel_size", "block_size"), (arch.encoder == "gatedcnn", "model.encoder=gatedcnn")
        ),
        "bidirectional": (arch.encoder in ("rnn", "lstm", "gru"), "an rnn, lstm or gru encoder"),
        "sinusoids": ("sinusoidal" in positions, "model.positions=sinusoidal"),
        "relative_buckets": ("relative" in positions, "model.positions=relative"),
        "window": (transformer and arch.mask == "causal", "a causal transformer"),
        "rope_base": ("rotary" in positions, "model.positions=rotary"),
        "share_embedding": (arch.decoder_layers > 0, "an objective with a decoder"),
        "activation": (
            attends or bool({"mlm", "cls"} & set(arch.head.kinds)),
            "model.encoder=transformer",
        ),
        "pooling": (bool(POOLING_HEADS & set(arch.head.kinds)), "an objective that classifies"),
        "feature_size": ("clr" in arch.head.kinds, "objective=clip"),
        **dict.fromkeys(
            ("speech_channels", "speech_kernels"), (arch.embedding.speech, "objective=s2t")
        ),
        "segments": (arch.vocab_size > 0 and not arch.embedding.speech, "a text to read"),
    }
    for key, (used, what) in wants.items():
        on_by_default = Architecture.default_settings().get(key) is True
        if (given.get(key) or (on_by_default and key in given)) and not used:
            raise UserError(f"model.{key}: this has no effect without {what}. Remove it.")
    inside = [
        name for name in given.get("positions", ()) if name in ("relative", "rotary", "alibi")
    ]
    if inside and not attends:
        raise UserError(
            f"model.positions: {inside[0]} positions act inside attention, and {arch.encoder} has "
            "none. Use learned, sinusoidal or none."
        )


def _leak(arch: Architecture, needs: ModelRequirements, path: str | None) -> str | None:
    if "bilm" in needs.heads:
        fix = "Set model.encoder to bilstm, bigru or birnn."
        if not arch.is_bidirectional_rnn:
            return (
                f"model.encoder: {needs.objective} predicts each way from a half of the encoder "
                f"that reads only that way, or it would see its own targets; {arch.encoder} has "
                f"no such halves. {fix}"
            )
        if arch.bidirectional and arch.layers > 1:
            return (
                "model.bidirectional: from the second layer on, each direction reads the other, "
                f"so {needs.objective} would see its own targets. Remove it. {fix}"
            )
    if "lm" not in needs.heads or needs.decoder or not arch.sees_ahead:
        return None
    if arch.encoder != "transformer":
        return (
            f"model.encoder: a backward pass over the text lets {needs.objective} see its own "
            "targets. Use rnn, lstm or gru, without model.bidirectional."
        )
    if arch.mask == needs.mask == "causal_with_prefix":
        return None
    if path and arch.mask == "fully_visible":
        return (
            f"objective: {path} reads both ways, so {needs.objective} would see its own targets. "
            "Set objective=mlm to go on with it as an encoder, or model.mask=causal to change it."
        )
    return (
        f"model.mask: under {arch.mask}, {needs.objective} would see its own targets. "
        f"Set model.mask={needs.mask or 'causal'}."
    )


def require_modality(reads: Modality, wanted: Modality, objective: str, path: str) -> None:
    if reads != wanted:
        raise UserError(
            f"{path} reads {reads}, and the objective {objective} gives {wanted}. "
            "Name another objective, or another model."
        )


def _misfit(arch: Architecture, needs: ModelRequirements, path: str | None) -> str | None:
    name = needs.objective
    if needs.decoder != (arch.decoder_layers > 0):
        wants = f"{name} {'needs a' if needs.decoder else 'trains no'} decoder"
        if path:
            has = "none" if needs.decoder else "one"
            return f"model.path: {wants}, and {path} has {has}. Use another model or objective."
        return f"model.decoder_layers: {wants}. Remove model.decoder_layers."
    if "cls" in needs.heads and len(needs.labels) < 1 + (needs.problem != "regression"):
        return f"objective: {name} has a cls head and no classes. Give it the property `labels`."
    if arch.embedding.shared and needs.target_vocab_size and needs.decoder:
        return (
            "model.share_embedding: the two sides have different tokenizers, so they cannot share "
            f"a table. Remove {'model.path' if path else 'it'}, or target_tokenizer."
        )
    if arch.vocab_size < needs.vocab_size:
        return f"model.vocab_size: {name} needs {needs.vocab_size:,} rows. Raise it or remove it."
    if arch.max_positions < needs.positions:
        return f"model.max_positions: examples have up to {needs.positions} tokens. Raise it."
    if arch.dual and not needs.dual_encoder:
        return (
            f"model.encoder: dual reads two texts apart, which {name} does not give. Use siamese."
        )
    if arch.second and arch.second.hidden_size != arch.hidden_size and "clr" not in needs.heads:
        return "model.stream_1: the streams' vectors are compared, so give both the same width."
    if needs.isolated and arch.encoder != "transformer":
        return (
            f"data.isolate_documents: {arch.encoder} carries its state across a row. "
            "Use objective.full_sentences=false instead."
        )
    if arch.mask == "causal_with_prefix" and needs.decoder and arch.encoder == "transformer":
        return f"model.mask: the source of {name} has no prefix. Use fully_visible or causal."
    for stream in (arch, arch.second or arch):
        if stream.first_sees_all:
            continue
        if "sp" in needs.heads:
            return (
                f"model.{'mask' if stream.encoder == 'transformer' else 'encoder'}: {name} judges "
                "a pair from its first token, which here cannot see the second text. Use a "
                "fully_visible transformer or a two-way recurrent encoder."
            )
        if POOLING_HEADS & set(needs.heads) and stream.head.pooling == "first":
            return (
                "model.pooling: this encoder reads from left to right, so its first token misses "
                "what follows. Use last, mean or max."
            )
    return None


def require_fit(arch: Architecture, needs: ModelRequirements, path: str | None = None) -> None:
    """Refuse a model that leaks its targets or cannot work. `path` is where it was loaded from."""
    if reason := _misfit(arch, needs, path) or _leak(arch, needs, path):
        raise UserError(reason)
