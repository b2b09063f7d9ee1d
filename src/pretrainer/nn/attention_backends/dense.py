"""Attention with dense masks and biases, which works on every device and in every dtype."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrainer.nn.attention_backends.args import QKV, AttentionArgs
from pretrainer.nn.dropout import dropout
from pretrainer.nn.linear import matmul

CHUNK_QUERIES = 512


def _repeat_kv(keys_or_values: Tensor, queries: Tensor) -> Tensor:
    groups = queries.shape[1] // keys_or_values.shape[1]
    return keys_or_values.repeat_interleave(groups, 1) if groups > 1 else keys_or_values


def eager_attention(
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


def _with_fusable_heads(qkv: QKV, args: AttentionArgs) -> QKV:
    """Repeat grouped keys and values where only the quadratic math backend would take them."""
    queries, keys, values = qkv
    masked = args.mask is not None or args.bias is not None
    if queries.is_cuda and (masked or args.repeat_kv or queries.dtype == torch.float32):
        return queries, _repeat_kv(keys, queries), _repeat_kv(values, queries)
    return qkv


def sdpa_attention(qkv: QKV, args: AttentionArgs, dropout_p: float, scale: float) -> Tensor:
    """Attend with `scaled_dot_product_attention`."""
    queries, keys, values = _with_fusable_heads(qkv, args)
    mask = args.mask
    if args.bias is not None:
        if mask is None and args.causal:
            mask = torch.ones_like(args.bias[0, 0], dtype=torch.bool).tril()
        mask = args.bias if mask is None else torch.where(mask, args.bias, -torch.inf)
        mask = mask.type_as(queries).contiguous()
    causal = args.causal and mask is None
    grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def chunked_attention(
    qkv: QKV, args: AttentionArgs, dropout_p: float, scale: float, heads: range
) -> Tensor:
    """Attend with SDPA, a chunk of queries at a time, so that memory is linear in the length.

    `args.mask` is a `KeyRanges`. The backward pass builds each chunk's mask and bias again.
    """
    queries, keys, values = _with_fusable_heads(qkv, args)
    ranges, position_bias = args.mask, args.position_bias

    def attend(chunk: Tensor, start: int) -> Tensor:
        rows = range(start, start + chunk.shape[2])
        columns = ranges.reachable(rows, keys.shape[2])
        bias = None if position_bias is None else position_bias.dense(heads, rows, columns)
        chunk_args = AttentionArgs(False, mask=ranges.dense(rows, columns), bias=bias)
        visible = slice(columns.start, columns.stop)
        chunk_qkv = chunk, keys[:, :, visible], values[:, :, visible]
        return sdpa_attention(chunk_qkv, chunk_args, dropout_p, scale)

    run: Callable[..., Tensor] = attend
    if torch.is_grad_enabled():
        run = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=dropout_p > 0)
    chunks = enumerate(queries.split(CHUNK_QUERIES, 2))
    return torch.cat([run(chunk, index * CHUNK_QUERIES) for index, chunk in chunks], dim=2)
