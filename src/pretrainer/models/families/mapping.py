"""What a family's table holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import DropoutSite, Head

NEEDED = object()  # stands for the default of a key that a config must have
Values = dict[str, Any]
# Their module or weight: ours, or several of ours side by side. {} is the layer.
Modules = Mapping[str, str | tuple[str, ...]]
# How they store a weight: as (inputs, outputs); with query, key and value together for each
# head; after rows that no position uses; or as a matrix of one row.
Storage = Literal["transposed", "by_head", "offset", "row"]
# By a pattern of their names, the shape in which they store the entries of a weight of ours.
Forms = Mapping[str, Callable[[Architecture, tuple[int, ...]], tuple[int, ...]]]
# Their key for a dropout rate: its default, and the sites at which it acts. A later key overrides
# an earlier one, unless it is null.
Dropouts = Mapping[str, tuple[float | None, tuple[DropoutSite, ...]]]
BRANCHES: tuple[DropoutSite, ...] = ("attention_output", "ffn_output")
QKV = ("query", "key", "value")


@dataclass(frozen=True)
class Output:
    class_name: str
    marker: str  # a part of a name that a checkpoint has if it holds this head
    modules: Modules


@dataclass(frozen=True)
class Family:
    model_type: str
    # Our field: (their key, its value where a config leaves it out).
    settings: Mapping[str, tuple[str, Any]]
    modules: Modules
    heads: Mapping[Head, Output]
    base_prefix: str = ""  # missing from the names in a checkpoint of the model without its head
    objective: str = "lm"  # what scores a model that does not say how it was trained
    copies: Mapping[str, str] = field(default_factory=dict)  # further keys for a field of ours
    dropouts: Dropouts = field(default_factory=dict)
    storage: Mapping[str, Storage] = field(default_factory=dict)  # by a pattern of their names
    forms: Forms = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)  # a second name that a weight has
    keeps_twins: bool = False  # whether a bias is stored under both, even in a tied head
    unused: str = r"rotary_emb\.inv_freq$|\.position_ids$"  # what checkpoints store needlessly
    offset: Callable[[Mapping[str, Any]], int] = lambda config: 0  # their first position
    counts_offset: bool = False  # whether their length includes the rows before that position
    sinusoid_tables: tuple[str, ...] = ()  # fixed, and yet their class expects to load them
    pooler: str | None = None  # one that checkpoints hold even if no head uses it
    names_cls_and_sep: bool = False  # whether their config has the ids of these tokens
    # For what no pair of keys expresses:
    write: Callable[[Architecture], Values] = lambda arch: {}
    read: Callable[[Mapping[str, Any], list[str]], Values] = lambda config, names: {}
    more_modules: Callable[[Architecture], Modules] = lambda arch: {}
    with_ids: Callable[[Values, Mapping[str, Any]], Values] = lambda config, ids: {**config, **ids}


def hf_value(arch: Architecture, name: str) -> Any:
    """Return a field as `transformers` spells it."""
    value = arch.setting(name)
    return "gelu_new" if value == "gelu_fast" else value


def read_dropouts(table: Dropouts, config: Mapping[str, Any]) -> Values:
    """Return the fields `dropout`, which is the largest rate in the body, and `site_dropouts`."""
    rates = {site: 0.0 for site in get_args(DropoutSite) if site != "classifier"}
    for key, (default, sites) in table.items():
        if (rate := config.get(key, default)) is not None:
            rates |= dict.fromkeys(sites, float(rate))
    largest = max(rate for site, rate in rates.items() if site != "classifier")
    implied = dict.fromkeys(rates, largest) | {"activation": 0.0}
    differing = tuple((site, rate) for site, rate in rates.items() if rate != implied[site])
    return {"dropout": largest, "site_dropouts": differing}


def write_dropouts(table: Dropouts, arch: Architecture) -> Values:
    """Return their keys. One that may be null is null if the keys before it imply its rate."""
    values: Values = {}
    implied: dict[DropoutSite, float] = {}
    for key, (default, sites) in table.items():
        rate = arch.dropout_at(sites[0])
        values[key] = None if default is None and implied.get(sites[0]) == rate else rate
        implied |= dict.fromkeys(sites, rate)
    return values


def in_layers(theirs: str, ours: str, modules: Modules) -> dict[str, str | tuple[str, ...]]:
    """Put the prefix of a layer before both sides of `modules`."""
    return {
        f"{theirs}.{name}": f"{ours}.{own}"
        if isinstance(own, str)
        else tuple(f"{ours}.{x}" for x in own)
        for name, own in modules.items()
    }


def attention(theirs: str, names: str, ours: str = "attention") -> dict[str, str]:
    """`names` are theirs for the query, key, value and output, with spaces between."""
    pairs = zip(names.split(), (*QKV, "output"), strict=True)
    return {f"{theirs}.{name}": f"{ours}.{own}" for name, own in pairs}


JOINED_QKV = tuple(f"attention.{part}" for part in QKV)
ENCODER_BLOCK, DECODER_BLOCK = "encoder.blocks.{}", "decoder.blocks.{}"


def token_heads(name: str, tags: str = "classifier") -> dict[Head, Output]:
    """`name` begins their classes' names."""
    return {
        "tag": Output(
            f"{name}ForTokenClassification", f"{tags}.weight", {tags: "heads.tag.output"}
        ),
        "span": Output(
            f"{name}ForQuestionAnswering", "qa_outputs.", {"qa_outputs": "heads.span.output"}
        ),
    }
