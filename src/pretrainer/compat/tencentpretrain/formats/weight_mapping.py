"""Maps each weight of a Pretrainer model to the TencentPretrain tensors that it is made from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import StateDict
from pretrainer.compat.tencentpretrain.model_keys import media_embedding, split_streams
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, first_line
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader

# The layer that projects onto the vocabulary, for each head that has one.
OUTPUT_LAYERS = {
    "mlm": "target.mlm.linear_2",
    "lm": "target.lm.output_layer",
    "bilm": "target.bilm.output_layer",
}
_BLOCK_LAYERS = {
    "attention.query": "self_attn.linear_layers.0",
    "attention.key": "self_attn.linear_layers.1",
    "attention.value": "self_attn.linear_layers.2",
    "attention.output": "self_attn.final_linear",
    "cross.query": "context_attn.linear_layers.0",
    "cross.key": "context_attn.linear_layers.1",
    "cross.value": "context_attn.linear_layers.2",
    "cross.output": "context_attn.final_linear",
    "ffn.gate": "feed_forward.linear_gate",
    "ffn.up": "feed_forward.linear_1",
    "ffn.output": "feed_forward.linear_2",
}
_FIX = "Give the --config_path and the flags that it was trained with."


class Prefixes(NamedTuple):
    """The prefixes of one stream's tensor names in a checkpoint."""

    embedding: str = "embedding."
    encoder: str = "encoder."
    extra_norm: str = "no norm"  # matches no tensor, since only dual encoders have this norm

    def word_embedding(self, media: str | None) -> str:
        module = "word_patch.language_embedding" if media == "word_patch" else "word"
        return f"{self.embedding}{module}.embedding.weight"

    def patch_embedding(self, media: str | None) -> str:
        module = "word_patch.vision_embedding" if media == "word_patch" else media
        return f"{self.embedding}{module}."


def stream_prefixes(settings: Settings) -> list[Prefixes]:
    if settings.encoder != "dual":
        return [Prefixes()]
    patterns = "embedding.embedding_{}.", "encoder.encoder_{}.", "embedding.stream_{}_layer_norm"
    return [Prefixes(*(pattern.format(index) for pattern in patterns)) for index in range(2)]


def classifier_layers(state: StateDict) -> tuple[str | None, str]:
    """Return the names of a classifier's hidden layer, if it has one, and of its output layer."""
    if state.has_prefix("classifier."):
        return None, "classifier"
    stem = "output_layer" if state.has_prefix("output_layer_2.") else "target.cls.linear"
    return f"{stem}_1", f"{stem}_2"


class _Rule(NamedTuple):
    """Makes one weight, by calling `convert` on the checkpoint's tensors named `keys`."""

    keys: Sequence[str]
    convert: Callable[..., Tensor] = lambda tensor: tensor


def _flatten_kernel(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor


def _reorder_for_rope(head_dim: int, tensor: Tensor) -> Tensor:
    """Reorder each head's rows from interleaved RoPE pairs to pairs that are half a head apart."""
    return tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _merge_crf_transitions(inner: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Put a CRF's start and end scores in the row and column of its last class, the padding."""
    transitions = inner.clone()
    transitions[-1], transitions[:, -1] = start, end
    return transitions


class _StreamRules:
    """Finds the rule for each weight of one stream.

    In the methods, `meta` is the Pretrainer weight on the meta device, and `param` is the last
    part of its name, such as `weight` or `bias`.
    """

    def __init__(
        self, arch: Architecture, settings: Settings, prefixes: Prefixes, state: StateDict
    ) -> None:
        self.arch = arch
        self.settings = settings
        self.prefixes = prefixes
        self.state = state
        self.media = media_embedding(settings)

    def rule(self, name: str, meta: Tensor) -> _Rule:
        module, _, rest = name.partition(".")
        if module == "heads":
            return self._head(rest, meta)
        if module.endswith("embedding"):
            stem = self.prefixes.embedding if module == "embedding" else "tgt_embedding."
            return self._embedding(rest, meta, stem)
        return self._stack(rest, meta, module == "decoder")

    def _norm(self, layer: str, param: str, size: int, scale: float = 1.0) -> _Rule:
        if self.arch.norm.kind == "layer":
            if param == "weight":
                # TencentPretrain's LayerNorm divides by the unbiased standard deviation.
                scale *= ((size - 1) / size) ** 0.5
            param = {"weight": "gamma", "bias": "beta"}[param]
        elif f"{layer}.gamma" in self.state:
            raise self.settings.unsupported(
                "layernorm",
                f"{self.state.name} has a LayerNorm in {layer}, and a Pretrainer model has only "
                "one kind of norm.",
            )
        return _Rule([f"{layer}.{param}"], lambda tensor: tensor * scale)

    def _patches(self, part: str, param: str, meta: Tensor) -> _Rule:
        if part != "positions":
            names = {"projection": f"projection.{param}", "first": "cls_emb", "blank": "mask_emb"}
            return _Rule([self.prefixes.patch_embedding(self.media) + names[part]], _flatten_kernel)
        start = 0
        if self.media == "word_patch":  # the patches' positions follow those of the padded text
            start = self.settings.seq_length
            if not self.settings.is_set("seq_length"):
                start = min(start, self.arch.max_positions - len(meta))
                notice(
                    f"Assuming texts of {start} tokens before each image. Give --seq_length if the "
                    "model was trained with another length."
                )
        key = f"{self.prefixes.embedding}pos.embedding.weight"
        return _Rule([key], lambda x: x[start : start + len(meta)])

    def _embedding(self, name: str, meta: Tensor, stem: str) -> _Rule:
        part, *rest, param = name.split(".")
        if part == "patches":
            return self._patches(rest[0], param, meta)
        if part in ("norm", "extra_norm"):
            layer = f"{stem}layer_norm" if part == "norm" else self.prefixes.extra_norm
            return self._norm(layer, param, self.arch.embedding_size)
        if part == "convolutions":
            return _Rule([f"{stem}speech.conv.conv_layers.{rest[0]}.0.{param}"], _flatten_kernel)
        if part == "projection":
            return _Rule([f"{self.prefixes.encoder}linear.{param}"])
        if part == "tokens":
            return _Rule([Prefixes(stem).word_embedding(self.media)])
        if part == "positions":
            sinusoids = [
                x for x in (f"{stem}pe", f"{self.prefixes.embedding}pe") if x in self.state
            ]
            key = sinusoids[0] if sinusoids else f"{stem}pos.embedding.weight"
            return _Rule([key], lambda x: x.flatten(0, -2))
        if "seg" not in self.settings.embedding:
            return _Rule([], lambda: torch.zeros(meta.shape))
        return _Rule([f"{stem}seg.embedding.weight"], lambda x: x[1:])  # segment 0 is padding

    def _recurrent(self, direction: str, layer: str, param: str) -> _Rule:
        name = f"{param.removesuffix('0')}{layer}"
        if self.arch.encoder.startswith("bi"):
            return _Rule([f"{self.prefixes.encoder}rnn_{direction[:-1]}.{name}"])
        suffix = "_reverse" if direction == "backwards" else ""
        return _Rule([f"{self.prefixes.encoder}rnn.{name}{suffix}"])

    def _convolution(self, layer: int, part: str, param: str) -> _Rule:
        stem = self.prefixes.encoder + {"value": "conv", "gate": "gate"}[part]
        module = f"{stem}.{layer - 1}" if layer else f"{stem}_1"
        if param == "bias":
            extra_bias = f"{stem}_b.{layer - 1}" if layer else f"{stem}_b1"
            return _Rule([f"{module}.bias", extra_bias], lambda bias, extra: bias + extra.flatten())
        return _Rule([f"{module}.weight"], lambda x: x.transpose(1, 2).flatten(1))

    def _block(self, stem: str, part: str, param: str, is_decoder: bool, meta: Tensor) -> _Rule:
        if part.endswith("_norm"):
            numbers = {"attention_norm": 1, "cross_norm": 2, "ffn_norm": 3 if is_decoder else 2}
            return self._norm(f"{stem}layer_norm_{numbers[part]}", param, self.arch.hidden_size)
        if param == "bias" and self.settings.remove_transformer_bias:
            return _Rule([], lambda: torch.zeros(meta.shape))
        keys = [f"{stem}{_BLOCK_LAYERS[part]}.{param}"]
        if "rotary" in self.arch.positions.kinds and part.endswith(("query", "key")):
            return _Rule(keys, partial(_reorder_for_rope, self.arch.attention.head_dim))
        return _Rule(keys)

    def _relative_bias(self, stem: str, is_decoder: bool) -> _Rule:
        # If the first layer has this bias too, TencentPretrain does not use the encoder's own.
        owners = ["transformer.0.relative_", "transformer.relative_", "relative_"]
        if is_decoder:
            owners = ["self_"]
        keys = [f"{stem}{owner}pos_emb.relative_attention_bias.weight" for owner in owners]
        key = next((key for key in keys if key in self.state), keys[0])
        if not is_decoder and self.arch.mask == "causal":  # half of the buckets look ahead
            return _Rule([key], lambda bias: bias[: len(bias) // 2])
        return _Rule([key])

    def _stack(self, name: str, meta: Tensor, is_decoder: bool) -> _Rule:
        part, *rest, param = name.split(".")
        arch = self.arch
        stem = "decoder." if is_decoder else self.prefixes.encoder
        if part == "norm":
            # This cancels the division by sqrt(hidden size) in T5's tied head.
            scale = arch.hidden_size**0.5 if is_decoder and arch.head.scaled else 1.0
            return self._norm(f"{stem}layer_norm", param, arch.hidden_size, scale)
        if part == "distances":
            return self._relative_bias(stem, is_decoder)
        if part != "blocks":
            return self._recurrent(part, rest[0], param)
        if is_decoder:
            stem += f"transformer_decoder.{rest[0]}."
        elif arch.encoder == "gatedcnn":
            return self._convolution(int(rest[0]), rest[1], param)
        else:
            stem += "transformer." if arch.share_layers else f"transformer.{rest[0]}."
        return self._block(stem, ".".join(rest[1:]), param, is_decoder, meta)

    def _contrastive(self, part: str, meta: Tensor) -> _Rule:
        if part == "logit_scale":
            return _Rule(["target.clr.logit_scale"], lambda scale: scale.reshape(1))
        key = f"target.clr.encoder_{1 if part == 'second_dense' else 0}_projection"
        if key in self.state:
            return _Rule([key], lambda x: x.T)
        return _Rule([], lambda: torch.eye(meta.shape[1]))

    def _head(self, name: str, meta: Tensor) -> _Rule:
        head, *rest, param = name.split(".")
        if head == "clr":
            return self._contrastive(rest[0] if rest else param, meta)
        if param == "transitions":
            keys = ["crf.transitions", "crf.start_transitions", "crf.end_transitions"]
            return _Rule(keys, _merge_crf_transitions)
        if rest[-1:] == ["norm"]:
            return self._norm("target.mlm.layer_norm", param, self.arch.embedding_size)
        if head in OUTPUT_LAYERS:
            layer = "target.mlm.linear_1" if rest else output_layer(self.state, head)
            return _Rule([f"{layer}.{param}"])
        index = 1 if rest[-1] == "output" else 0
        if head == "cls" and rest[0] == "tasks":
            return _Rule([f"output_layers_{1 + index}.{rest[1]}.{param}"])
        if head == "cls":
            return _Rule([f"{classifier_layers(self.state)[index]}.{param}"])
        if head == "sp":
            return _Rule([f"target.sp.linear_{1 + index}.{param}"])
        # The last tag is padding.
        return _Rule([f"output_layer.{param}"], lambda x: x[:-1] if head == "tag" else x)


def output_layer(state: StateDict, head: str) -> str:
    """Return the name of a head's output layer. Older checkpoints store it as the `lm` head's."""
    return OUTPUT_LAYERS[head if state.has_prefix(OUTPUT_LAYERS[head]) else "lm"]


def _abbreviate(keys: Sequence[str]) -> str:
    shown = ", ".join(keys[:4])
    return f"{shown} and {len(keys) - 4} more" if len(keys) > 4 else shown


def _check_shape(rule: _Rule, meta: Tensor, state: StateDict) -> None:
    try:
        weight = rule.convert(*(torch.empty(state.shape(key), device="meta") for key in rule.keys))
        if weight.shape == meta.shape:
            return
        problem = f"it makes {tuple(weight.shape)}, not {tuple(meta.shape)}"
    except (RuntimeError, IndexError) as error:
        problem = first_line(error)
    cause = "it lacks a projection"
    if rule.keys:
        cause = f"{rule.keys[0]} has the shape {state.shape(rule.keys[0])}"
    raise UserError(f"{state.name} does not match its config: {cause}, and {problem}. {_FIX}")


def weight_reader(model: ModelBase, settings: Settings, state: StateDict) -> WeightReader:
    """Return a function that makes each of `model`'s weights from the checkpoint.

    Every name and shape is checked first. Tensors of other heads may be left over, with a notice.
    """
    arch = model.arch
    archs = arch, arch.second or arch
    streams = zip(archs, split_streams(settings), stream_prefixes(settings), strict=False)
    stream_rules = [_StreamRules(*stream, state) for stream in streams]
    weights = model.weights()
    rules = {}
    for name, meta in weights.items():
        stream = stream_rules[1 if name.startswith("second.") else 0]
        rules[name] = stream.rule(name.removeprefix("second."), meta)
    needed = [key for rule in rules.values() for key in rule.keys]
    used = {*needed, *state.duplicates}
    unused = [key for key in state if key not in used and ".relative_pos_emb." not in key]
    body: tuple[str, ...] = ("embedding.", "encoder.")
    if arch.decoder_layers:
        body += ("decoder.", "tgt_embedding.")
    problems = []
    if missing := [key for key in needed if key not in state]:
        problems.append(f"it lacks {_abbreviate(missing)}")
    if unexpected := [key for key in unused if key.startswith(body)]:
        problems.append(f"it has the unused {_abbreviate(unexpected)}")
    if problems:
        raise UserError(f"{state.name} does not match its config: {'; '.join(problems)}. {_FIX}")
    for name, rule in rules.items():
        _check_shape(rule, weights[name], state)
    if unused:
        notice(f"Not importing {_abbreviate(unused)}.")
    return lambda name: rules[name].convert(*(state[key].float() for key in rules[name].keys))
