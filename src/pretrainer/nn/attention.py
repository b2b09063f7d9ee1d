"""Causal self-attention with grouped queries, on three interchangeable backends."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.cache import LayerCache
from pretrainer.nn.config import Architecture, Kernels
from pretrainer.nn.linear import matmul, project
from pretrainer.nn.norm import rms_norm
from pretrainer.nn.rotary import Rotation, rotate

# None for plain causal attention; else booleans (batch, 1, queries, keys), or flex's BlockMask.
Mask = Any


@cache
def _block_mask_builder() -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return torch.compile(create_block_mask)


def document_mask(documents: Tensor, backend: str) -> Mask:
    """Let each token see the earlier tokens of its own document. `documents` is (batch, length)."""
    batch, length = documents.shape
    if backend == "flex":

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= key) & (documents[row, query] == documents[row, key])

        return _block_mask_builder()(visible, batch, None, length, length, documents.device)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def _ungrouped(shared: Tensor, queries: Tensor) -> Tensor:
    groups = queries.shape[1] // shared.shape[1]
    return shared.repeat_interleave(groups, 1) if groups > 1 else shared


def _by_products(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, drop: float, backend: str
) -> Tensor:
    """Attend with plain products, in bands of queries that skip most of the masked half.

    Compiled, this beats the CPU's fused kernel, which recomputes its scores in the backward pass.
    Its memory is quadratic in the length.
    """
    batch, heads, length, width = queries.shape
    keys, values = _ungrouped(keys, queries), _ungrouped(values, queries)
    queries, keys, values = (x.flatten(0, 1) for x in (queries * width**-0.5, keys, values))
    places = torch.arange(length, device=queries.device)
    band = max(64, -(-length // 4))
    parts = []
    for start in range(0, length, band):
        stop = min(start + band, length)
        if mask is None:
            visible = places[start:stop, None] >= places[:stop]
        else:
            visible = mask[:, :, start:stop, :stop]
        scores = matmul(queries[:, start:stop], keys[:, :stop].mT, backend).float()
        weights = scores.unflatten(0, (batch, heads)).masked_fill(~visible, -torch.inf).softmax(-1)
        weights = F.dropout(weights, drop).flatten(0, 1).type_as(values)
        parts.append(matmul(weights, values[:, :stop], backend))
    return torch.cat(parts, dim=1).unflatten(0, (batch, heads))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, drop: float, kernels: Kernels
) -> Tensor:
    """Mix `values` for each query. All three are (batch, heads, length, head_width)."""
    grouped = queries.shape[1] != keys.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        mixed: Any = flex_attention(queries, keys, values, block_mask=mask, enable_gqa=grouped)
        return mixed
    if kernels.attention == "products":
        return _by_products(queries, keys, values, mask, drop, kernels.matmul)
    if grouped and queries.is_cuda and (mask is not None or queries.dtype == torch.float32):
        # Here only the kernel with quadratic memory would take groups.
        keys, values, grouped = _ungrouped(keys, queries), _ungrouped(values, queries), False
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, drop, is_causal=mask is None, enable_gqa=grouped
    )


class Attention(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.qk_norm_eps = shape.norm_eps if shape.qk_norm else None
        self.dropout = shape.dropout
        inner, shared = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
        self.query = nn.Linear(shape.width, inner, shape.attention_bias)
        self.key = nn.Linear(shape.width, shared, shape.attention_bias)
        self.value = nn.Linear(shape.width, shared, shape.attention_bias)
        self.output = nn.Linear(inner, shape.width, shape.attention_bias)

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        mask: Mask,
        cache: LayerCache | None,
        kernels: Kernels,
    ) -> Tensor:
        queries, keys, values = (
            part.unflatten(-1, (-1, self.head_width))
            for part in project(hidden, (self.query, self.key, self.value), kernels.matmul)
        )
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        if self.qk_norm_eps is not None:
            queries, keys = rms_norm(queries, self.qk_norm_eps), rms_norm(keys, self.qk_norm_eps)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        if cache is not None:
            keys, values = cache.extend(keys, values)
        drop = self.dropout if self.training else 0.0
        mixed = attend(queries, keys, values, mask, drop, kernels)
        return project(mixed.transpose(1, 2).flatten(2), (self.output,), kernels.matmul)[0]
