"""Self- and cross-attention with grouped queries, on four interchangeable backends."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import dropout
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import apply_linear, matmul, project
from pretrainer.nn.masks import Mask
from pretrainer.nn.native.attention import attend
from pretrainer.nn.norm import RmsNorm, rms_norm
from pretrainer.nn.rotary import Rotation, rotate
from pretrainer.nn.sequence_batch import Unpadded, pad, unpad
from pretrainer.nn.tensor_parallel import copy_to_tp_region, reduce_from_tp_region


class AttentionArgs(NamedTuple):
    """What queries see of their keys."""

    causal: bool  # if so, a mask can only narrow that
    mask: Mask = None
    bias: Tensor | None = None  # (batch or 1, heads, queries, keys), added to the scaled scores
    rotation: Rotation | None = None
    queries: Unpadded | None = None
    keys: Unpadded | None = None
    memory: Tensor | None = None  # where cross-attention takes its keys and values from
    first_only: bool = False  # whether each row's first token is the only query
    wanted: Tensor | None = None  # if given, the only tokens that go on after they have attended

    def narrow(self, states: Tensor) -> Tensor:
        if self.wanted is not None:
            return states.flatten(0, 1).index_select(0, self.wanted)[None]
        return states[:, :1] if self.first_only else states


def _ungrouped(shared: Tensor, queries: Tensor) -> Tensor:
    groups = queries.shape[1] // shared.shape[1]
    return shared.repeat_interleave(groups, 1) if groups > 1 else shared


def _by_products(
    parts: tuple[Tensor, ...], view: AttentionArgs, drop: float, backend: str, whole: bool
) -> tuple[Tensor, Tensor]:
    """Attend with plain products, and return the scores too if they are asked for `whole`.

    Otherwise causal queries go in bands that skip most of the masked half. Compiled, this beats
    the CPU's fused kernel, which recomputes its scores in the backward pass. Its memory is
    quadratic in the length.
    """
    batch, heads, length, _ = parts[0].shape
    queries, keys, values = (_ungrouped(part, parts[0]).flatten(0, 1) for part in parts)
    banded = view.causal and not whole and length == keys.shape[1]
    band = max(64, -(-length // 4)) if banded else length
    places = torch.arange(length, device=queries.device)
    mixed = []
    for start in range(0, length, band):
        stop = min(start + band, length)
        seen = stop if banded else keys.shape[1]
        scores = matmul(queries[:, start:stop], keys[:, :seen].mT, backend).float()
        scores = scores.unflatten(0, (batch, heads))
        if view.bias is not None:
            scores = scores + view.bias[:, :, start:stop, :seen]
        weights = scores
        if view.mask is not None:
            weights = scores.masked_fill(~view.mask[:, :, start:stop, :seen], -torch.inf)
        elif view.causal:
            weights = scores.masked_fill(places[start:stop, None] < places[:seen], -torch.inf)
        weights = dropout(weights.softmax(-1), drop).flatten(0, 1).type_as(values)
        mixed.append(matmul(weights, values[:, :seen], backend))
    joined = torch.cat(mixed, dim=1) if len(mixed) > 1 else mixed[0]
    return joined.unflatten(0, (batch, heads)), scores


def _by_pytorch(
    parts: tuple[Tensor, ...], view: AttentionArgs, drop: float, scale: float
) -> Tensor:
    (queries, keys, values), mask = parts, view.mask
    grouped = queries.shape[1] != keys.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        mixed: Any = flex_attention(
            queries, keys, values, block_mask=mask, scale=scale, enable_gqa=grouped
        )
        return mixed
    if view.bias is not None:
        if mask is None and view.causal:
            mask = torch.ones_like(view.bias[0, 0], dtype=torch.bool).tril()
        mask = view.bias if mask is None else torch.where(mask, view.bias, -torch.inf)
        mask = mask.type_as(queries).contiguous()
    if grouped and queries.is_cuda and (mask is not None or queries.dtype == torch.float32):
        # Here only the kernel with quadratic memory would take groups.
        keys, values, grouped = _ungrouped(keys, queries), _ungrouped(values, queries), False
    causal = view.causal and mask is None
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, drop, is_causal=causal, scale=scale, enable_gqa=grouped
    )


class Attention(nn.Module):
    def __init__(self, arch: Architecture, keeps_scores: bool = False) -> None:
        super().__init__()
        self.head_width, self.keeps_scores = arch.attention.head_dim, keeps_scores
        self.scale = arch.attention.score_scale
        self.qk_norm_eps = arch.norm.eps if arch.attention.qk_norm else None
        self.dropout = arch.dropout_at("attention")
        self.mesh: Any = None  # of the ranks that share its heads
        inner, shared = (
            arch.attention.num_heads * arch.attention.head_dim,
            arch.attention.num_kv_heads * arch.attention.head_dim,
        )
        self.query = nn.Linear(arch.hidden_size, inner, arch.attention.bias)
        self.key = nn.Linear(
            arch.hidden_size, shared, arch.attention.bias and arch.attention.key_bias
        )
        self.value = nn.Linear(arch.hidden_size, shared, arch.attention.bias)
        bias = arch.attention.bias and arch.attention.output_bias
        self.output = nn.Linear(inner, arch.hidden_size, bias)
        self.gains = arch.attention.qk_norm and arch.attention.qk_norm_weight
        if self.gains:
            self.query_norm = RmsNorm(arch.attention.head_dim, arch.norm.eps, gain=True)
            self.key_norm = RmsNorm(arch.attention.head_dim, arch.norm.eps, gain=True)

    def _heads(self, flat: Tensor, view: AttentionArgs, part: str, native: bool) -> Tensor:
        """Return the query's, the key's or the value's (batch, heads, length, head_width)."""
        heads, scored = flat.unflatten(-1, (-1, self.head_width)), part != "value"
        if scored and self.gains:
            norm = getattr(self, f"{part}_norm")
            gain = copy_to_tp_region(norm.weight, self.mesh)
            heads = (rms_norm(heads, norm.eps, native) * gain).type_as(heads)
        if scored and view.rotation is not None:
            heads = rotate(heads, view.rotation, native)
        if scored and self.qk_norm_eps is not None and not self.gains:
            heads = rms_norm(heads, self.qk_norm_eps, native)
        return pad(heads, view.queries if part == "query" else view.keys).transpose(1, 2)

    def _parts(
        self, hidden: Tensor, view: AttentionArgs, cache: LayerCache | None, kernels: Kernels
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend, native = kernels.matmul, kernels.native
        if view.first_only:
            queries = apply_linear(self.query, hidden[:, :1], backend)
            keys, values = project(hidden, (self.key, self.value), kernels)
        elif view.memory is None:
            queries, keys, values = project(hidden, (self.query, self.key, self.value), kernels)
        else:
            queries = apply_linear(self.query, hidden, backend)
        queries = self._heads(queries, view, "query", native)
        if view.memory is not None:
            if cache is not None and cache.memory is not None:
                return queries, *cache.memory
            keys, values = project(view.memory, (self.key, self.value), kernels)
        keys = self._heads(keys, view, "key", native)
        values = self._heads(values, view, "value", native)
        if cache is not None and view.memory is None:
            keys, values = cache.extend(keys, values)
        elif cache is not None:
            cache.memory = keys, values
        return queries, keys, values

    def forward(
        self, hidden: Tensor, view: AttentionArgs, cache: LayerCache | None, kernels: Kernels
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, for residual attention, the scores before the softmax."""
        queries, keys, values = self._parts(
            copy_to_tp_region(hidden, self.mesh), view, cache, kernels
        )
        if self.mesh is not None and view.bias is not None:
            shares = copy_to_tp_region(view.bias, self.mesh).split(queries.shape[1], dim=1)
            view = view._replace(bias=shares[self.mesh.get_local_rank()])
        drop, scores = self.dropout if self.training else 0.0, None
        if self.keeps_scores or kernels.attention == "products":
            parts = (queries if self.scale == 1 else queries * self.scale, keys, values)
            mixed, scores = _by_products(parts, view, drop, kernels.matmul, self.keeps_scores)
        elif kernels.attention == "native" and cache is None:
            parts, causal = (queries, keys, values), view.causal and view.mask is None
            mixed = attend(parts, view.mask, view.bias, causal, self.scale, drop)
        else:
            mixed = _by_pytorch((queries, keys, values), view, drop, self.scale)
        mixed = view.narrow(unpad(mixed.transpose(1, 2).flatten(2), view.queries))
        outputs = reduce_from_tp_region(self.output, mixed, self.mesh, kernels.matmul)
        return outputs, scores if self.keeps_scores else None
