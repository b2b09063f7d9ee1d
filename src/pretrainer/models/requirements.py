"""What an objective requires of a model, and the checks that reject unworkable combinations."""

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
BALANCING_KEYS = ("load_balancing", "router_z_loss")
EXPERT_KEYS = (
    "active_experts",
    "expert_width",
    "dense_layers",
    "normalize_routing",
    *BALANCING_KEYS,
)


@dataclass(frozen=True)
class ModelRequirements:
    """What an objective and its data require of the model, and the defaults that they suggest."""

    objective: str
    vocab_size: int
    positions: int  # the length of the longest example
    heads: tuple[Head, ...] = ("lm",)  # the output heads
    decoder: bool = False  # the model must be an encoder-decoder
    labels: tuple[str, ...] = ()
    target_vocab_size: int | None = None
    isolated: bool = False  # sequences pack several documents that must not attend to each other
    dual_encoder: bool = False  # examples can come as two texts, so a dual encoder is allowed
    token_ids: Mapping[str, int | None] = field(default_factory=dict)  # by their config.json keys
    disables_dropout: bool = False  # dropout is off, unless the user asks for it
    needs_dropout: bool = False  # dropout must be on
    modality: Modality = "text"
    patches: Patches | None = None
    bins: int | None = None  # the number of features in each audio frame
    dual: bool = False  # the two texts must be encoded separately
    # These are copied to the Architecture:
    export_blocker: str | None = None
    problem: Problem = "single_label"
    groups: tuple[int, ...] = ()
    crf: bool = False
    # These are the defaults for keys that the `model` section leaves open:
    family: str = "qwen3"
    encoder: Encoder = "transformer"
    mask: Visibility | None = None
    dropout: float = 0.0


def require_effective_keys(given: Mapping[str, Any], arch: Architecture) -> None:
    """Raise a UserError if a `given` key of the `model` section has no effect on `arch`."""
    transformer = arch.encoder == "transformer"
    positions = arch.positions.kinds
    has_attention = transformer or arch.decoder_layers > 0
    # key -> (whether it has an effect, what it would need to have one)
    conditions = {
        **dict.fromkeys(_ENCODER_KEYS, (transformer, "model.encoder=transformer")),
        **dict.fromkeys(_BLOCK_KEYS, (has_attention, "model.encoder=transformer")),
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
            has_attention or bool({"mlm", "cls"} & set(arch.head.kinds)),
            "model.encoder=transformer",
        ),
        "pooling": (bool(POOLING_HEADS & set(arch.head.kinds)), "an objective that classifies"),
        "logit_cap": (arch.head_input_size is not None, "an objective that predicts tokens"),
        "feature_size": ("clr" in arch.head.kinds, "objective=clip"),
        **dict.fromkeys(
            ("speech_channels", "speech_kernels"), (arch.embedding.speech, "objective=s2t")
        ),
        "segments": (arch.vocab_size > 0 and not arch.embedding.speech, "a text to read"),
    }
    for key, (used, prerequisite) in conditions.items():
        on_by_default = Architecture.default_settings().get(key) is True
        if (given.get(key) or (on_by_default and key in given)) and not used:
            raise UserError(f"model.{key}: this has no effect without {prerequisite}. Remove it.")
    in_attention = [
        name for name in given.get("positions", ()) if name in ("relative", "rotary", "alibi")
    ]
    if in_attention and not has_attention:
        raise UserError(
            f"model.positions: {in_attention[0]} positions act inside attention, and "
            f"{arch.encoder} has none. Use learned, sinusoidal or none."
        )


def require_experts_for_keys(given: Mapping[str, Any], arch: Architecture) -> None:
    """Raise a UserError if a `given` key needs a built-in mixture, and `arch` is none."""
    keys = [key for key in EXPERT_KEYS if key in given]
    if not keys or arch.moe.num_experts:
        return
    if arch.hf_model:
        raise UserError(
            f"model.{keys[0]}: this model uses the transformers implementation, whose keys are "
            "under model.config, such as router_aux_loss_coef for load balancing. Remove it."
        )
    raise UserError(
        f"model.{keys[0]}: this has no effect without model.experts. Add that, or remove it."
    )


def _explain_leak(arch: Architecture, required: ModelRequirements, path: str | None) -> str | None:
    """Explain how the model would see its own targets, or return None if it would not."""
    if "bilm" in required.heads:
        fix = "Set model.encoder to bilstm, bigru or birnn."
        if not arch.is_bidirectional_rnn:
            return (
                f"model.encoder: {required.objective} predicts each way from a half of the encoder "
                f"that reads only that way, or it would see its own targets; {arch.encoder} has "
                f"no such halves. {fix}"
            )
        if arch.bidirectional and arch.layers > 1:
            return (
                "model.bidirectional: from the second layer on, each direction reads the other, "
                f"so {required.objective} would see its own targets. Remove it. {fix}"
            )
    if "lm" not in required.heads or required.decoder or not arch.sees_ahead:
        return None
    if arch.encoder != "transformer":
        return (
            f"model.encoder: a backward pass over the text lets {required.objective} see its own "
            "targets. Use rnn, lstm or gru, without model.bidirectional."
        )
    if arch.mask == required.mask == "causal_with_prefix":
        return None
    if path and arch.mask == "fully_visible":
        return (
            f"objective: {path} reads both ways, so {required.objective} would see its own "
            "targets. Set objective=mlm to go on with it as an encoder, or model.mask=causal to "
            "change it."
        )
    return (
        f"model.mask: under {arch.mask}, {required.objective} would see its own targets. "
        f"Set model.mask={required.mask or 'causal'}."
    )


def require_modality(actual: Modality, required: Modality, objective: str, path: str) -> None:
    """Raise a UserError if the model at `path` takes other inputs than the objective provides."""
    if actual != required:
        raise UserError(
            f"{path} reads {actual}, and the objective {objective} gives {required}. "
            "Name another objective, or another model."
        )


def _explain_mismatch(
    arch: Architecture, required: ModelRequirements, path: str | None
) -> str | None:
    """Explain why the model cannot serve the objective, or return None if it can."""
    name = required.objective
    if required.decoder != (arch.decoder_layers > 0):
        wants = f"{name} {'needs a' if required.decoder else 'trains no'} decoder"
        if path:
            has = "none" if required.decoder else "one"
            return f"model.path: {wants}, and {path} has {has}. Use another model or objective."
        return f"model.decoder_layers: {wants}. Remove model.decoder_layers."
    min_labels = 1 if required.problem == "regression" else 2
    if "cls" in required.heads and len(required.labels) < min_labels:
        return f"objective: {name} has a cls head and no classes. Give it the property `labels`."
    if arch.embedding.shared and required.target_vocab_size and required.decoder:
        return (
            "model.share_embedding: the two sides have different tokenizers, so they cannot share "
            f"embeddings. Remove {'model.path' if path else 'it'}, or target_tokenizer."
        )
    if arch.vocab_size < required.vocab_size:
        return (
            f"model.vocab_size: {name} needs {required.vocab_size:,} rows. Raise it or remove it."
        )
    if arch.max_positions < required.positions:
        return f"model.max_positions: examples have up to {required.positions} tokens. Raise it."
    if arch.dual and not required.dual_encoder:
        return (
            f"model.encoder: dual reads two texts apart, which {name} does not give. Use siamese."
        )
    if arch.second and arch.second.hidden_size != arch.hidden_size and "clr" not in required.heads:
        return "model.stream_1: the streams' vectors are compared, so give both the same width."
    if required.isolated and arch.encoder != "transformer":
        return (
            f"data.isolate_documents: {arch.encoder} carries its state across a row. "
            "Use objective.full_sentences=false instead."
        )
    if arch.mask == "causal_with_prefix" and required.decoder and arch.encoder == "transformer":
        return f"model.mask: the source of {name} has no prefix. Use fully_visible or causal."
    for stream in (arch, arch.second or arch):
        if stream.first_sees_all:
            continue
        if "sp" in required.heads:
            return (
                f"model.{'mask' if stream.encoder == 'transformer' else 'encoder'}: {name} judges "
                "a pair from its first token, which here cannot see the second text. Use a "
                "fully_visible transformer or a two-way recurrent encoder."
            )
        if POOLING_HEADS & set(required.heads) and stream.head.pooling == "first":
            return (
                "model.pooling: this encoder reads from left to right, so its first token misses "
                "what follows. Use last, mean or max."
            )
    return None


def require_compatible(
    arch: Architecture, required: ModelRequirements, path: str | None = None
) -> None:
    """Raise a UserError if the model cannot serve the objective or would see its own targets.

    `path` is where a pretrained model was loaded from.
    """
    if reason := _explain_mismatch(arch, required, path) or _explain_leak(arch, required, path):
        raise UserError(reason)
