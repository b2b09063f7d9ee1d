"""Self-attention and cross-attention with grouped queries, on four interchangeable backends."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import BlockConfig
from pretrainer.nn.dropout import dropout
from pretrainer.nn.kernels import KernelModule, c_attention, use_c_kernel
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import Linear, matmul, project
from pretrainer.nn.masks import Mask
from pretrainer.nn.norm import QKNorm
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.rotary import Rotation, rotate
from pretrainer.nn.sequence_batch import Unpadded, pad, unpad

QKV = tuple[Tensor, Tensor, Tensor]  # each is (batch, heads, length, head_dim)


class AttentionArgs(NamedTuple):
    """What an attention layer needs beside the hidden states: masks, positions and padding."""

    causal: bool  # if true, a mask may only hide further keys
    mask: Mask = None
    bias: Tensor | None = None  # (batch or 1, heads, queries, keys), added to the scaled scores
    rotation: Rotation | None = None
    unpadded_queries: Unpadded | None = None
    unpadded_keys: Unpadded | None = None
    memory: Tensor | None = None  # the encoder's states, for cross-attention
    first_only: bool = False  # each row's first token is the only query
    output_indices: Tensor | None = None  # if given, only these tokens are kept after attention

    def select_outputs(self, states: Tensor) -> Tensor:
        """Drop the tokens whose outputs are not needed."""
        if self.output_indices is not None:
            return states.flatten(0, 1).index_select(0, self.output_indices)[None]
        return states[:, :1] if self.first_only else states


def _repeat_kv(keys_or_values: Tensor, queries: Tensor) -> Tensor:
    groups = queries.shape[1] // keys_or_values.shape[1]
    return keys_or_values.repeat_interleave(groups, 1) if groups > 1 else keys_or_values


def _eager_attention(
    qkv: QKV, args: AttentionArgs, dropout_p: float, backend: str, full_scores: bool
) -> tuple[Tensor, Tensor]:
    """Attend with explicit matmuls. Return the outputs, and scores that `full_scores` makes whole.

    Without `full_scores`, causal queries go in bands that skip most of the masked half. Compiled,
    this beats the CPU's fused kernel, which recomputes its scores in the backward pass. The memory
    is quadratic in the length.
    """
    batch, heads, length, _ = qkv[0].shape
    queries, keys, values = (_repeat_kv(part, qkv[0]).flatten(0, 1) for part in qkv)
    banded = args.causal and not full_scores and length == keys.shape[1]
    band = max(64, -(-length // 4)) if banded else length
    positions = torch.arange(length, device=queries.device)
    outputs = []
    for start in range(0, length, band):
        stop = min(start + band, length)
        num_keys = stop if banded else keys.shape[1]
        scores = matmul(queries[:, start:stop], keys[:, :num_keys].mT, backend).float()
        scores = scores.unflatten(0, (batch, heads))
        if args.bias is not None:
            scores = scores + args.bias[:, :, start:stop, :num_keys]
        masked = scores
        if args.mask is not None:
            masked = scores.masked_fill(~args.mask[:, :, start:stop, :num_keys], -torch.inf)
        elif args.causal:
            future = positions[start:stop, None] < positions[:num_keys]
            masked = scores.masked_fill(future, -torch.inf)
        probs = dropout(masked.softmax(-1), dropout_p).flatten(0, 1).type_as(values)
        outputs.append(matmul(probs, values[:, :num_keys], backend))
    joined = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
    return joined.unflatten(0, (batch, heads)), scores


def _fused_attention(qkv: QKV, args: AttentionArgs, dropout_p: float, scale: float) -> Tensor:
    """Attend with FlexAttention if the mask is a BlockMask, and otherwise with SDPA."""
    queries, keys, values = qkv
    mask = args.mask
    grouped = queries.shape[1] != keys.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        outputs: Any = flex_attention(*qkv, block_mask=mask, scale=scale, enable_gqa=grouped)
        return outputs
    if args.bias is not None:
        if mask is None and args.causal:
            mask = torch.ones_like(args.bias[0, 0], dtype=torch.bool).tril()
        mask = args.bias if mask is None else torch.where(mask, args.bias, -torch.inf)
        mask = mask.type_as(queries).contiguous()
    if grouped and queries.is_cuda and (mask is not None or queries.dtype == torch.float32):
        # In these cases only SDPA's math backend, with quadratic memory, supports grouped queries.
        keys, values = _repeat_kv(keys, queries), _repeat_kv(values, queries)
        grouped = False
    causal = args.causal and mask is None
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped
    )


class Attention(KernelModule):
    """Multi-head or grouped-query attention, with optional QK-norm and rotary positions."""

    column_parallel = ("query", "key", "value")
    row_parallel = ("output",)
    first_head = 0  # of the consecutive query heads that this rank computes

    def __init__(self, config: BlockConfig, cross: bool = False) -> None:
        super().__init__()
        attention, hidden_size = config.attention, config.hidden_size
        self.head_dim = attention.head_dim
        self.scale = attention.score_scale
        self.returns_scores = attention.residual and not config.cross_attention
        self.dropout_p = config.dropout["attention"]
        query_size = attention.num_heads * attention.head_dim
        kv_size = attention.num_kv_heads * attention.head_dim
        self.query = Linear(hidden_size, query_size, attention.bias)
        self.key = Linear(hidden_size, kv_size, attention.bias and attention.key_bias)
        self.value = Linear(hidden_size, kv_size, attention.bias)
        self.output = Linear(query_size, hidden_size, attention.bias and attention.output_bias)
        self.norm_before_rope = attention.qk_norm and attention.qk_norm_weight
        self.query_norm, self.key_norm = (
            QKNorm(attention.head_dim, config.norm.eps, attention.qk_norm_weight)
            if attention.qk_norm
            else None
            for _ in range(2)
        )
        # Where the scores are not divided by sqrt(head_dim), the queries take that factor.
        query_scale = 1.0 if attention.scaled else attention.head_dim**-0.5
        # Cross-attention's queries start equal to its keys, so that a token finds itself in the
        # source (Trockman and Kolter, 2023). With independent matrices, a decoder learns as a
        # plain language model for minutes before it begins to copy.
        seeded_as = "key" if cross and query_size == kv_size else None
        self.param_specs = {
            "query.weight": ParamSpec("hidden", scale=query_scale, seeded_as=seeded_as),
            "output.weight": ParamSpec("hidden", is_output=True),
        }

    def _split_heads(self, projected: Tensor, args: AttentionArgs, part: str) -> Tensor:
        """Turn the `query`, `key` or `value` projection into (batch, heads, length, head_dim)."""
        heads = projected.unflatten(-1, (-1, self.head_dim))
        if part != "value":
            norm = self.query_norm if part == "query" else self.key_norm
            if norm is not None and self.norm_before_rope:
                heads = norm(heads)
            if args.rotation is not None:
                heads = rotate(heads, args.rotation, use_c_kernel(self.kernels, heads))
            if norm is not None and not self.norm_before_rope:
                heads = norm(heads)
        unpadded = args.unpadded_queries if part == "query" else args.unpadded_keys
        return pad(heads, unpadded).transpose(1, 2)

    def _qkv(self, hidden: Tensor, args: AttentionArgs, cache: LayerCache | None) -> QKV:
        """Return the queries, keys and values, and update the KV cache."""
        if args.first_only:
            queries = self.query(hidden[:, :1])
            keys, values = project(hidden, (self.key, self.value))
        elif args.memory is None:
            queries, keys, values = project(hidden, (self.query, self.key, self.value))
        else:
            queries = self.query(hidden)
        queries = self._split_heads(queries, args, "query")
        if args.memory is not None:
            if cache is not None and cache.cross_kv is not None:
                return queries, *cache.cross_kv
            keys, values = project(args.memory, (self.key, self.value))
        keys = self._split_heads(keys, args, "key")
        values = self._split_heads(values, args, "value")
        if cache is not None and args.memory is None:
            keys, values = cache.extend(keys, values)
        elif cache is not None:
            cache.cross_kv = keys, values
        return queries, keys, values

    def forward(
        self, hidden: Tensor, args: AttentionArgs, cache: LayerCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, for residual attention, the scores before the softmax."""
        kernels = self.kernels
        queries, keys, values = qkv = self._qkv(hidden, args, cache)
        if args.bias is not None and args.bias.shape[1] > queries.shape[1]:
            args = args._replace(bias=args.bias.narrow(1, self.first_head, queries.shape[1]))
        dropout_p = self.dropout_p if self.training else 0.0
        scores = None
        if self.returns_scores or kernels.attention == "eager":
            qkv = queries if self.scale == 1 else queries * self.scale, keys, values
            heads, scores = _eager_attention(
                qkv, args, dropout_p, kernels.matmul, self.returns_scores
            )
        elif kernels.attention == "native" and cache is None:
            causal = args.causal and args.mask is None
            heads = c_attention(qkv, args.mask, args.bias, causal, self.scale, dropout_p)
        else:
            heads = _fused_attention(qkv, args, dropout_p, self.scale)
        merged = unpad(heads.transpose(1, 2).flatten(2), args.unpadded_queries)
        return self.output(args.select_outputs(merged)), scores if self.returns_scores else None
