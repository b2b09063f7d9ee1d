"""Defines `Family` and `HFMapping`, and the helpers that the families are written with.

One mapping serves both import and export. "Native" means Pretrainer's own implementation, and "HF"
means `transformers`. A *setting* is a flat name of `Architecture`, such as `ffn_width`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import DropoutSite, Head, Modality

REQUIRED = object()  # in place of a default, marks a key that an HF config must have
Values = dict[str, Any]
# HF module or weight -> the native one, or the several that it fuses. "{}" is the layer index.
Modules = Mapping[str, str | tuple[str, ...]]
# How an HF class stores a weight differently:
#   transposed: as (inputs, outputs), like GPT-2's Conv1D
#   by_head: with query, key and value interleaved for each attention head
#   offset: after leading rows that no position uses
#   row: a vector, as a matrix of one row
Storage = Literal["transposed", "by_head", "offset", "row"]
# Regex on HF weight names -> a function from the native weight's shape to the HF shape.
Reshapes = Mapping[str, Callable[[Architecture, tuple[int, ...]], tuple[int, ...]]]
# HF dropout key -> (its default, the sites at which it acts). A later key overrides an earlier
# one, unless it is null.
Dropouts = Mapping[str, tuple[float | None, tuple[DropoutSite, ...]]]
BRANCHES: tuple[DropoutSite, ...] = ("attention_output", "ffn_output")
QKV = ("query", "key", "value")
FUSED_QKV = tuple(f"attention.{part}" for part in QKV)
ENCODER_BLOCK, DECODER_BLOCK = "encoder.blocks.{}", "decoder.blocks.{}"
# The settings that the families from before Llama share.
LAYER_NORM_AND_BIASES = {
    "norm": "layer",
    "norm_eps": 1e-5,
    "attention_bias": True,
    "ffn_bias": True,
}


@dataclass(frozen=True)
class HFHead:
    """The HF class that has a given output head, and the names of the head's weights."""

    class_name: str
    marker: str  # a checkpoint holds this head if one of its weight names starts with this
    modules: Modules


@dataclass(frozen=True)
class HFExperts:
    """The names in a file that has a tensor for each expert, as `save_pretrained` writes it."""

    module: str = "mlp"  # the feed-forward layer, which is always `mlp` in memory
    gate: str = "gate_proj"
    up: str = "up_proj"
    output: str = "down_proj"


@dataclass(frozen=True)
class HFMapping:
    """Maps a family's settings and weight names to those of an HF model type."""

    model_type: str
    settings: Mapping[str, tuple[str, Any]]  # setting -> (HF config key, that key's default)
    modules: Modules  # everything but the output heads
    heads: Mapping[Head, HFHead]
    base_prefix: str = ""  # a checkpoint of the headless base model omits this from its names
    objective: str = "lm"  # evaluates a model that does not record how it was trained
    duplicate_keys: Mapping[str, str] = field(default_factory=dict)  # extra HF key -> setting
    dropouts: Dropouts = field(default_factory=dict)
    storage: Mapping[str, Storage] = field(default_factory=dict)  # by regex on HF weight names
    reshapes: Reshapes = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # HF weight name -> its second name
    stores_aliases: bool = False  # store a bias under both names, even in a tied head
    unused: str = r"rotary_emb\.inv_freq$|\.position_ids$"  # stored tensors that import ignores
    offset: Callable[[Mapping[str, Any]], int] = lambda config: 0  # the row of the first position
    counts_offset: bool = False  # the HF context length includes the rows before that position
    sinusoid_weights: tuple[str, ...] = ()  # constants that the HF class still expects to load
    pooler: str | None = None  # a pooler that checkpoints hold even if no head uses it
    has_cls_and_sep_ids: bool = False  # the HF config has `cls_token_id` and `sep_token_id`
    experts: HFExperts | None = None  # of a mixture of experts

    # Hooks for what the fields above cannot express. `write` returns more config keys, and `read`
    # more settings, given the config and the stored weight names. `extra_modules` returns the
    # modules whose names depend on the settings. `with_ids` adds special token ids to a config.
    write: Callable[[Architecture], Values] = lambda arch: {}
    read: Callable[[Mapping[str, Any], list[str]], Values] = lambda config, names: {}
    extra_modules: Callable[[Architecture], Modules] = lambda arch: {}
    with_ids: Callable[[Values, Mapping[str, Any]], Values] = lambda config, ids: {**config, **ids}


@dataclass(frozen=True)
class Family:
    """Everything that Pretrainer knows about one value of `model.family`."""

    preset: Values  # the settings that differ from the defaults of `Architecture`
    hf: HFMapping | None = None  # None if `transformers` has no equivalent
    modality: Modality | None = None  # set if the family accepts only this kind of input
    needs_pad_token: bool = False  # the HF class counts positions from the pad token's id
    # More settings for a new model, which affect only training. A loaded model gets them only if
    # its embeddings are as large as these would make them.
    from_scratch: Values = field(default_factory=dict)


def hf_value(arch: Architecture, name: str) -> Any:
    """Return the value of the setting `name`, as an HF config spells it."""
    value = arch.setting(name)
    return "gelu_new" if value == "gelu_fast" else value


def read_dropouts(dropouts: Dropouts, config: Mapping[str, Any]) -> Values:
    """Return the settings `dropout` and `site_dropouts` for an HF config.

    `dropout` is the largest probability outside the classifier.
    """
    rates = {site: 0.0 for site in get_args(DropoutSite) if site != "classifier"}
    for key, (default, sites) in dropouts.items():
        if (rate := config.get(key, default)) is not None:
            rates |= dict.fromkeys(sites, float(rate))
    largest = max(rate for site, rate in rates.items() if site != "classifier")
    implied = dict.fromkeys(rates, largest) | {"activation": 0.0}
    differing = tuple((site, rate) for site, rate in rates.items() if rate != implied[site])
    return {"dropout": largest, "site_dropouts": differing}


def write_dropouts(dropouts: Dropouts, arch: Architecture) -> Values:
    """Return the HF dropout keys. An optional key is null if earlier keys imply its value."""
    values: Values = {}
    implied: dict[DropoutSite, float] = {}
    for key, (default, sites) in dropouts.items():
        rate = arch.dropout_at(sites[0])
        values[key] = None if default is None and implied.get(sites[0]) == rate else rate
        implied |= dict.fromkeys(sites, rate)
    return values


def in_layers(hf_prefix: str, native_prefix: str, modules: Modules) -> Values:
    """Prefix both sides of `modules` with the name of the block that holds them."""
    prefixed: Values = {}
    for hf_name, native in modules.items():
        if isinstance(native, str):
            prefixed[f"{hf_prefix}.{hf_name}"] = f"{native_prefix}.{native}"
        else:
            prefixed[f"{hf_prefix}.{hf_name}"] = tuple(f"{native_prefix}.{part}" for part in native)
    return prefixed


def attention_modules(hf_prefix: str, hf_names: str, native: str = "attention") -> dict[str, str]:
    """Map an attention layer's four projections.

    `hf_names` are the HF names of the query, key, value and output, separated by spaces.
    """
    pairs = zip(hf_names.split(), (*QKV, "output"), strict=True)
    return {f"{hf_prefix}.{name}": f"{native}.{part}" for name, part in pairs}


def token_heads(prefix: str, tag_module: str = "classifier") -> dict[Head, HFHead]:
    """Return the tagging and question answering heads of the classes that start with `prefix`."""
    return {
        "tag": HFHead(
            f"{prefix}ForTokenClassification",
            f"{tag_module}.weight",
            {tag_module: "heads.tag.output"},
        ),
        "span": HFHead(
            f"{prefix}ForQuestionAnswering", "qa_outputs.", {"qa_outputs": "heads.span.output"}
        ),
    }
