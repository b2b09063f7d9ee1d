"""The Transformer block, and a stack of them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrainer.models.architecture import Architecture
from pretrainer.nn.activations import activate
from pretrainer.nn.attention import Attention, AttentionArgs
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import WIDEST_JOINED, apply_linear, project
from pretrainer.nn.masks import nearby, self_mask
from pretrainer.nn.norm import make_norm, normed
from pretrainer.nn.positions import alibi, grid_offsets, relative_buckets
from pretrainer.nn.rotary import Rotation, rotation
from pretrainer.nn.sequence_batch import SequenceBatch, unpad
from pretrainer.nn.tensor_parallel import copy_to_tp_region, reduce_from_tp_region

Output = tuple[Tensor, Tensor | None]  # the hidden states, and the scores of residual attention
KEPT_ACTIVATIONS = 0.6  # measured at width 576: 38% less memory, in the same time


class FeedForward(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation = arch.ffn.activation
        self.gate = (
            nn.Linear(arch.hidden_size, arch.ffn.intermediate_size, arch.ffn.bias)
            if arch.ffn.gated
            else None
        )
        self.up = nn.Linear(arch.hidden_size, arch.ffn.intermediate_size, arch.ffn.bias)
        self.output = nn.Linear(arch.ffn.intermediate_size, arch.hidden_size, arch.ffn.bias)
        self.dropout = Dropout(arch.dropout_at("activation"))
        self.mesh: Any = None  # of the ranks that share its units

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        hidden = copy_to_tp_region(hidden, self.mesh)
        if self.gate is None:
            inner = activate(
                self.activation, apply_linear(self.up, hidden, kernels.matmul), kernels
            )
        else:
            gate, up = project(hidden, (self.gate, self.up), kernels)
            inner = activate(self.activation, gate, kernels, up)
        return reduce_from_tp_region(self.output, self.dropout(inner), self.mesh, kernels.matmul)


class Block(nn.Module):
    def __init__(self, arch: Architecture, decodes: bool, first: bool) -> None:
        super().__init__()
        self.pre_norm = arch.norm.position == "pre"
        bare = first and self.pre_norm and not arch.norm.before_first_attention
        self.attention_norm = nn.Identity() if bare else make_norm(arch)
        self.attention = Attention(arch, arch.attention.residual and not decodes)
        if decodes:
            self.cross_norm = make_norm(arch)
            self.cross = Attention(arch)
        self.ffn_norm = make_norm(arch)
        self.ffn = FeedForward(arch)
        self.attention_dropout = Dropout(arch.dropout_at("attention_output"))
        self.ffn_dropout = Dropout(arch.dropout_at("ffn_output"))
        self.attention_gain, self.ffn_gain = (
            nn.Parameter(torch.empty(arch.hidden_size)) if arch.layer_scale else None
            for _ in range(2)
        )

    def compute(
        self,
        hidden: Tensor,
        own: AttentionArgs,
        source: AttentionArgs | None,
        cache: LayerCache | None,
        kernels: Kernels,
    ) -> Output:
        def before(hidden: Tensor, norm: nn.Module) -> Tensor:
            return normed(norm, hidden, kernels) if self.pre_norm else hidden

        def after(
            hidden: Tensor, branch: Tensor, norm: nn.Module, gain: Tensor | None, drop: Dropout
        ) -> Tensor:
            hidden = hidden + drop(branch if gain is None else branch * gain)
            return hidden if self.pre_norm else normed(norm, hidden, kernels)

        mixed, scores = self.attention(before(hidden, self.attention_norm), own, cache, kernels)
        drop = self.attention_dropout
        hidden = after(own.narrow(hidden), mixed, self.attention_norm, self.attention_gain, drop)
        if source is not None:
            mixed, _ = self.cross(before(hidden, self.cross_norm), source, cache, kernels)
            hidden = after(hidden, mixed, self.cross_norm, None, drop)
        inner = self.ffn(before(hidden, self.ffn_norm), kernels)
        return after(hidden, inner, self.ffn_norm, self.ffn_gain, self.ffn_dropout), scores

    def forward(
        self,
        hidden: Tensor,
        own: AttentionArgs,
        source: AttentionArgs | None,
        cache: LayerCache | None,
        kernels: Kernels,
    ) -> Output:
        compute = _compiled_block() if kernels.compile else Block.compute
        wide = hidden.shape[-1] > WIDEST_JOINED and hidden.device.type == "cpu"
        if kernels.compile and wide and not kernels.recompute:
            compute = _lean_block
        if kernels.recompute:
            compute = partial(checkpoint, compute, use_reentrant=False)
        return compute(self, hidden, own, source, cache, kernels)


@cache
def _compiled_block() -> Callable[..., Output]:
    """One compiled graph serves every block, so compilation time does not grow with depth."""
    return torch.compile(Block.compute, dynamic=False)


def _lean_block(*inputs: Any) -> Output:
    """Let the compiler recompute what is cheap beside a wide block's products."""
    from torch._functorch import config

    with config.patch(activation_memory_budget=KEPT_ACTIVATIONS):
        return _compiled_block()(*inputs)


def _narrowed(view: AttentionArgs) -> AttentionArgs:
    if view.causal or view.rotation is not None or view.queries is not None:
        return view
    mask, bias = (None if x is None else x[:, :, :1] for x in (view.mask, view.bias))
    return view._replace(mask=mask, bias=bias, first_only=True)


def _spread(states: Tensor, places: Tensor, layout: torch.Size) -> Tensor:
    """Put each state at its place, which may be named twice."""
    order = torch.arange(len(places), device=places.device)
    sources = places.new_zeros(layout[:2].numel()).scatter_reduce(0, places, order, "amax")
    return states[0].index_select(0, sources).view(layout)


class Transformer(nn.Module):
    """An encoder or, if it `decodes`, a causal stack that also attends to a source."""

    def __init__(self, arch: Architecture, decodes: bool = False) -> None:
        super().__init__()
        self.arch = arch
        self.depth = arch.decoder_layers if decodes else arch.layers
        self.span = range(self.depth)  # the layers that are here, and not in another stage
        self.visibility = "causal" if decodes else arch.mask
        self.local = arch.attention.local_layers if self.visibility == "fully_visible" else ()
        count = 1 if arch.share_layers and not decodes else self.depth
        self.blocks = nn.ModuleList(
            Block(arch, decodes, first=index == 0 and count == self.depth) for index in range(count)
        )
        relative = "relative" in arch.positions.kinds
        self.distances = (
            nn.Embedding(arch.positions.relative_buckets, arch.attention.num_heads)
            if relative
            else None
        )
        self.offsets = nn.ModuleList()
        if arch.embedding.patches and "grid" in arch.positions.kinds:
            rows, columns = arch.embedding.patches.grid
            for _ in range(self.depth if arch.positions.grid_per_layer else 1):
                self.offsets.append(
                    nn.Embedding((2 * rows - 1) * (2 * columns - 1) + 3, arch.attention.num_heads)
                )
        self.norm = make_norm(arch) if arch.norm.position == "pre" else nn.Identity()

    def _bias(self, ahead: Tensor) -> Tensor:
        arch, biases = self.arch, []
        if self.distances is not None:
            table = self.distances(relative_buckets(arch, ahead, self.visibility != "causal"))
            biases.append(table.permute(2, 0, 1) * arch.attention.score_scale)
        if "alibi" in arch.positions.kinds:
            biases.append(alibi(arch.attention.num_heads, ahead))
        return torch.stack(biases).sum(0, keepdim=True).contiguous()

    def _with_offsets(self, view: AttentionArgs, layer: int, device: torch.device) -> AttentionArgs:
        assert self.arch.embedding.patches is not None
        table = self.offsets[layer % len(self.offsets)]
        bias = table(grid_offsets(*self.arch.embedding.patches.grid, device)).permute(2, 0, 1)[None]
        return view._replace(bias=bias.contiguous() if view.bias is None else bias + view.bias)

    def _rotation(self, rows: SequenceBatch, base: float) -> Rotation | None:
        if "rotary" not in self.arch.positions.kinds:
            return None
        return rotation(self.arch, unpad(rows.position_ids, rows.unpadded), base)

    def _views(
        self, rows: SequenceBatch, past: int, backend: str
    ) -> tuple[AttentionArgs, AttentionArgs]:
        """Return what the global and the local layers see, after `past` cached tokens."""
        arch, unpadded = self.arch, rows.unpadded
        mask = self_mask(rows, self.visibility, backend)
        turn = self._rotation(rows, arch.positions.rope_base)
        view = AttentionArgs(self.visibility == "causal", mask, None, turn, unpadded, unpadded)
        windowed = (
            arch.attention.sliding_window is not None
            and past + rows.tokens.shape[1] > arch.attention.sliding_window
        )
        if not arch.positions.has_attention_bias and not self.local and not windowed:
            return view, view
        keys = torch.arange(past + rows.tokens.shape[1], device=rows.tokens.device)
        ahead = keys - keys[past:, None]
        if arch.attention.sliding_window is not None and windowed:
            earlier = (ahead <= 0)[None, None] if mask is None else mask
            view = view._replace(mask=nearby(earlier, ahead, arch.attention.sliding_window - 1))
        if arch.positions.has_attention_bias:
            view = view._replace(bias=self._bias(ahead))
        if not self.local:
            return view, view
        turn = self._rotation(rows, arch.positions.local_rope_base)
        return view, view._replace(
            mask=nearby(mask, ahead, arch.attention.local_distance), rotation=turn
        )

    def forward(
        self,
        hidden: Tensor,
        rows: SequenceBatch,
        kernels: Kernels,
        cache: Sequence[LayerCache] | None = None,
        source: AttentionArgs | None = None,
        first_only: bool = False,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Under `first_only`, the last block may leave out every state but each row's first.

        Given the `wanted` places in the flattened `hidden`, the states at the others mean nothing.
        """
        layout = hidden.shape
        views = self._views(rows, cache[0].length if cache else 0, kernels.attention)
        scores = None
        for index in self.span:
            view = views[index in self.local]
            if self.offsets:
                view = self._with_offsets(view, index, hidden.device)
            if scores is not None:
                view = view._replace(bias=scores if view.bias is None else scores + view.bias)
            if first_only and index == self.depth - 1 and not self.arch.mean_first:
                view = _narrowed(view)
            if index == self.depth - 1:
                view = view._replace(wanted=wanted)
            block = self.blocks[index % len(self.blocks)]
            hidden, scores = block(hidden, view, source, cache[index] if cache else None, kernels)
        if self.arch.mean_first:
            hidden = torch.cat([hidden[:, 1:].mean(1, keepdim=True), hidden[:, 1:]], dim=1)
        hidden = normed(self.norm, hidden, kernels)
        return hidden if wanted is None else _spread(hidden, wanted, layout)
