"""Which tensors of a checkpoint make each of our weights, and how."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pretrainer.compat.tencentpretrain import model_settings
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.states import State
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, first_line
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader

OUTPUTS = {
    "mlm": "target.mlm.linear_2",
    "lm": "target.lm.output_layer",
    "bilm": "target.bilm.output_layer",
}
_IN_BLOCKS = {
    **{
        f"{ours}.{part}": f"{theirs}.linear_layers.{n}"
        for ours, theirs in (("attention", "self_attn"), ("cross", "context_attn"))
        for n, part in enumerate(("query", "key", "value"))
    },
    "attention.output": "self_attn.final_linear",
    "cross.output": "context_attn.final_linear",
    "ffn.gate": "feed_forward.linear_gate",
    "ffn.up": "feed_forward.linear_1",
    "ffn.output": "feed_forward.linear_2",
}


class Home(NamedTuple):
    """How the names of one stream begin."""

    embedding: str = "embedding."
    encoder: str = "encoder."
    extra_norm: str = "no norm"

    def words(self, medium: str | None) -> str:
        table = "word_patch.language_embedding" if medium == "word_patch" else "word"
        return f"{self.embedding}{table}.embedding.weight"

    def patches(self, medium: str | None) -> str:
        return f"{self.embedding}{medium}.{'vision_embedding.' * (medium == 'word_patch')}"


def homes(settings: Settings) -> list[Home]:
    if settings.encoder != "dual":
        return [Home()]
    return [
        Home(
            f"embedding.embedding_{n}.", f"encoder.encoder_{n}.", f"embedding.stream_{n}_layer_norm"
        )
        for n in range(2)
    ]


def head_of(state: State) -> tuple[str | None, str]:
    """Name a classifier's first layer, if it has two, and its last."""
    if state.has("classifier."):
        return None, "classifier"
    stem = "output_layer" if state.has("output_layer_2.") else "target.cls.linear"
    return f"{stem}_1", f"{stem}_2"


class Link(NamedTuple):
    keys: Sequence[str]
    make: Callable[..., Tensor] = lambda tensor: tensor


def _paired_by_halves(width: int, tensor: Tensor) -> Tensor:
    """That tool rotates adjacent rows of a head, and we the rows half a head apart."""
    return tensor.unflatten(0, (-1, width // 2, 2)).transpose(1, 2).flatten(0, 2)


def _as_transitions(inner: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The last class is padding, and its place goes to the edges of the text."""
    table = inner.clone()
    table[-1], table[:, -1] = start, end
    return table


class _Links:
    def __init__(self, arch: Architecture, settings: Settings, home: Home, state: State) -> None:
        self.arch, self.settings, self.home, self.state = arch, settings, home, state
        self.medium = model_settings.medium(settings)

    def _norm(self, theirs: str, kind: str, width: int, gain: float = 1.0) -> Link:
        """Its own norm divides by the unbiased deviation, which a smaller gain makes up for."""
        if self.arch.norm.kind == "layer":
            gain *= ((width - 1) / width) ** 0.5 if kind == "weight" else 1
            kind = {"weight": "gamma", "bias": "beta"}[kind]
        elif f"{theirs}.gamma" in self.state:
            raise self.settings.refusal(
                "layernorm",
                f"{self.state.name} has a normal norm in {theirs}, and a model here has one kind "
                "of norm.",
            )
        return Link([f"{theirs}.{kind}"], lambda tensor: tensor * gain)

    def _patches(self, part: str, kind: str, like: Tensor) -> Link:
        stem, first = self.home.patches(self.medium), 0
        if part != "positions":
            theirs = {"projection": f"projection.{kind}", "first": "cls_emb", "blank": "mask_emb"}
            return Link([stem + theirs[part]], lambda x: x.flatten(1) if x.ndim > 1 else x)
        if self.medium == "word_patch":  # they go on from those of the padded text
            first = self.settings.seq_length
            if not self.settings.given("seq_length"):
                first = min(first, self.arch.max_positions - len(like))
                notice(
                    f"Taking texts of {first} tokens before each image. Give --seq_length, if that "
                    "was another."
                )
        return Link(
            [f"{self.home.embedding}pos.embedding.weight"], lambda x: x[first : first + len(like)]
        )

    def embedding(self, name: str, like: Tensor, stem: str) -> Link:
        (part, *rest, kind), width = name.split("."), self.arch.embedding_size
        if part == "patches":
            return self._patches(rest[0], kind, like)
        if part in ("norm", "extra_norm"):
            return self._norm(
                f"{stem}layer_norm" if part == "norm" else self.home.extra_norm, kind, width
            )
        if part == "convolutions":
            return Link(
                [f"{stem}speech.conv.conv_layers.{rest[0]}.0.{kind}"],
                lambda x: x.flatten(1) if x.ndim > 1 else x,
            )
        if part == "projection":
            return Link([f"{self.home.encoder}linear.{kind}"])
        if part == "tokens":
            return Link([Home(stem).words(self.medium)])
        if part == "positions":
            stored = [key for key in (f"{stem}pe", f"{self.home.embedding}pe") if key in self.state]
            return Link(stored[:1] or [f"{stem}pos.embedding.weight"], lambda x: x.flatten(0, -2))
        if "seg" not in self.settings.embedding:
            return Link([], lambda: torch.zeros(like.shape))
        return Link([f"{stem}seg.embedding.weight"], lambda table: table[1:])  # 0 is padding

    def _recurrent(self, direction: str, layer: str, kind: str) -> Link:
        own = f"{kind.removesuffix('0')}{layer}"
        if self.arch.encoder.startswith("bi"):
            return Link([f"{self.home.encoder}rnn_{direction[:-1]}.{own}"])
        return Link([f"{self.home.encoder}rnn.{own}{'_reverse' * (direction == 'backwards')}"])

    def _convolution(self, layer: int, part: str, kind: str) -> Link:
        stem = self.home.encoder + {"value": "conv", "gate": "gate"}[part]
        own, more = (
            (f"{stem}.{layer - 1}", f"{stem}_b.{layer - 1}")
            if layer
            else (f"{stem}_1", f"{stem}_b1")
        )
        if kind == "bias":
            return Link([f"{own}.bias", more], lambda bias, other: bias + other.flatten())
        return Link([f"{own}.weight"], lambda x: x.transpose(1, 2).flatten(1))

    def _block(self, stem: str, part: str, kind: str, decodes: bool, like: Tensor) -> Link:
        arch = self.arch
        if part.endswith("_norm"):
            number = {"attention_norm": 1, "cross_norm": 2, "ffn_norm": 2 + decodes}[part]
            return self._norm(f"{stem}layer_norm_{number}", kind, arch.hidden_size)
        if kind == "bias" and self.settings.remove_transformer_bias:
            return Link([], lambda: torch.zeros(like.shape))
        keys = [f"{stem}{_IN_BLOCKS[part]}.{kind}"]
        rotated = "rotary" in arch.positions.kinds and part.endswith(("query", "key"))
        return (
            Link(keys, partial(_paired_by_halves, arch.attention.head_dim))
            if rotated
            else Link(keys)
        )

    def stack(self, name: str, like: Tensor, decodes: bool) -> Link:
        (part, *rest, kind), arch = name.split("."), self.arch
        stem = "decoder." if decodes else self.home.encoder
        if part == "norm":
            return self._norm(
                f"{stem}layer_norm",
                kind,
                arch.hidden_size,
                arch.hidden_size ** (0.5 * decodes * arch.head.scaled),
            )
        if part == "distances":  # where a layer has the table too, the stack's own is not used
            owners = (
                ["self_"]
                if decodes
                else ["transformer.0.relative_", "transformer.relative_", "relative_"]
            )
            keys = [f"{stem}{owner}pos_emb.relative_attention_bias.weight" for owner in owners]
            found, half = (
                [key for key in keys if key in self.state] or keys,
                not decodes and arch.mask == "causal",
            )
            return Link(found[:1], lambda table: table[: len(table) // (1 + half)])
        if part != "blocks":
            return self._recurrent(part, rest[0], kind)
        if arch.encoder == "gatedcnn" and not decodes:
            return self._convolution(int(rest[0]), rest[1], kind)
        layer = (
            f"transformer_decoder.{rest[0]}."
            if decodes
            else "transformer."
            if arch.share_layers
            else f"transformer.{rest[0]}."
        )
        return self._block(stem + layer, ".".join(rest[1:]), kind, decodes, like)

    def _contrastive(self, part: str, like: Tensor) -> Link:
        if part == "logit_scale":
            return Link(["target.clr.logit_scale"], lambda scale: scale.reshape(1))
        key = f"target.clr.encoder_{int(part == 'second_dense')}_projection"
        return (
            Link([key], lambda x: x.T)
            if key in self.state
            else Link([], lambda: torch.eye(like.shape[1]))
        )

    def head(self, name: str, like: Tensor) -> Link:
        head, *rest, kind = name.split(".")
        if head == "clr":
            return self._contrastive([*rest, kind][0], like)
        if kind == "transitions":
            return Link([f"crf.{x}transitions" for x in ("", "start_", "end_")], _as_transitions)
        if rest[-1:] == ["norm"]:
            return self._norm("target.mlm.layer_norm", kind, self.arch.embedding_size)
        if head in OUTPUTS:
            output = OUTPUTS[head] if self.state.has(OUTPUTS[head]) else OUTPUTS["lm"]
            return Link([f"{'target.mlm.linear_1' if rest else output}.{kind}"])
        last = int(rest[-1] == "output")
        if head == "cls":
            layer = (
                f"output_layers_{1 + last}.{rest[1]}"
                if rest[0] == "tasks"
                else head_of(self.state)[last]
            )
            return Link([f"{layer}.{kind}"])
        if head == "sp":
            return Link([f"target.sp.linear_{1 + last}.{kind}"])
        return Link([f"output_layer.{kind}"], lambda x: x[:-1] if head == "tag" else x)

    def link(self, name: str, like: Tensor) -> Link:
        module, _, rest = name.partition(".")
        if module == "heads":
            return self.head(rest, like)
        if module.endswith("embedding"):
            return self.embedding(
                rest, like, self.home.embedding if module == "embedding" else "tgt_embedding."
            )
        return self.stack(rest, like, module == "decoder")


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + f" and {len(keys) - 4} more" * (len(keys) > 4)


def _require_shape(link: Link, like: Tensor, state: State, fix: str) -> None:
    try:
        made = link.make(*(torch.empty(state.shape(key), device="meta") for key in link.keys))
        fault = (
            None
            if made.shape == like.shape
            else f"it makes {tuple(made.shape)}, not {tuple(like.shape)}"
        )
    except (RuntimeError, IndexError) as error:
        fault = first_line(error)
    if fault:
        about = (
            f"{link.keys[0]} has the shape {state.shape(link.keys[0])}"
            if link.keys
            else "it lacks a projection"
        )
        raise UserError(f"{state.name} does not match its config: {about}, and {fault}. {fix}")


def reader(model: ModelBase, settings: Settings, state: State) -> WeightReader:
    """Check every name and shape. Tensors of other heads may be left over, with a notice."""
    arch = model.arch
    sides = zip(
        (arch, arch.second or arch),
        model_settings.streams(settings),
        homes(settings),
        strict=False,
    )
    first, *others = (_Links(*side, state) for side in sides)
    links, likes = {}, model.weights()
    for name, like in likes.items():
        own = name.removeprefix("second.")
        links[name] = (first if own == name else others[0]).link(own, like)
    wanted = [key for link in links.values() for key in link.keys]
    missing, used = [key for key in wanted if key not in state], {*wanted, *state.compared}
    unused = [key for key in state if key not in used and ".relative_pos_emb." not in key]
    body = "(embedding|encoder" + "|decoder|tgt_embedding" * bool(arch.decoder_layers) + r")\."
    fix = "Give the --config_path and the flags that it was trained with."
    stray = [key for key in unused if re.match(body, key)]
    if faults := [
        f"{what} {_some(keys)}"
        for what, keys in (("it lacks", missing), ("it has the unused", stray))
        if keys
    ]:
        raise UserError(f"{state.name} does not match its config: {'; '.join(faults)}. {fix}")
    for name, link in links.items():
        _require_shape(link, likes[name], state, fix)
    if unused:
        notice(f"Not importing {_some(unused)}.")
    return lambda name: links[name].make(*(state[key].float() for key in links[name].keys))
