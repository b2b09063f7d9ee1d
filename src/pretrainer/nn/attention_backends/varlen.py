"""FlashAttention on sequences of different lengths, through `torch.nn.attention.varlen`.

The rows of a batch are joined, and cut into documents or into texts and their padding. The kernel
attends within each piece. Importing PyTorch's module imports Dynamo, so that is put off.
"""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.attention_backends.args import QKV
from pretrainer.nn.config import AttentionConfig
from pretrainer.nn.masks import Mask
from pretrainer.nn.sequence_batch import Unpadded

MAX_SEQUENCES = 65_535  # the size of a CUDA grid's second dimension


class VarlenLayout(NamedTuple):
    """Where each sequence begins among the joined queries and keys, and where the last one ends."""

    query_offsets: Tensor
    key_offsets: Tensor
    # Empty tensors, whose first sizes bound a sequence's queries and keys. A compiled block can
    # take a size as dynamic, whereas it would be compiled again for each new integer.
    max_queries: Tensor
    max_keys: Tensor
    options: dict[str, Any]  # for `varlen_attn`


@cache
def _parameters() -> frozenset[str]:
    """Return the parameters of `varlen_attn`. PyTorch 2.10 has neither a window nor a scale."""
    from torch.nn.attention.varlen import varlen_attn

    return frozenset(inspect.signature(varlen_attn).parameters)


def supports(mask: Mask, config: AttentionConfig) -> bool:
    """Return whether the installed `varlen_attn` can express this mask and scale."""
    if mask.prefix is not None:
        return False
    if mask.documents is not None:
        if mask.document_limits is None or mask.document_limits.max_count > MAX_SEQUENCES:
            return False
    elif 2 * mask.batch_size > MAX_SEQUENCES:
        return False
    return (mask.window is None and config.scaled) or {"window_size", "scale"} <= _parameters()


def _options(mask: Mask, config: AttentionConfig) -> dict[str, Any]:
    if "window_size" not in _parameters():
        return {"is_causal": mask.causal}
    behind = -1 if mask.window is None else mask.window
    options = {"window_size": (behind, 0 if mask.causal else behind), "scale": config.score_scale}
    if "enable_gqa" in _parameters():  # before it had this flag, it took grouped queries anyway
        options["enable_gqa"] = config.num_kv_heads < config.num_heads
    return options


def _document_offsets(mask: Mask, count: int) -> Tensor:
    """Return the offsets of `count` documents. Those beyond the real ones are empty."""
    numbers = mask.document_starts().flatten().cumsum(0)
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=mask.device))


def _row_offsets(mask: Mask, width: int, cuts: Tensor | int | None) -> Tensor:
    """Return the offsets of rows of `width` tokens, each of which `cuts` may divide in two."""
    offsets = torch.arange(mask.batch_size + 1, device=mask.device) * width
    if cuts is None:
        return offsets
    return F.pad(torch.stack([offsets[:-1] + cuts, offsets[1:]], dim=1).flatten(), (1, 0))


def _without_padding(offsets: Tensor, unpadded: Unpadded | None) -> Tensor:
    return (offsets if unpadded is None else torch.searchsorted(unpadded.indices, offsets)).int()


def build_layout(mask: Mask, config: AttentionConfig, compiled: bool) -> VarlenLayout:
    """Compute the offsets on the device, without making the host wait."""
    max_lengths = mask.queries, mask.keys
    if limits := mask.document_limits:
        query_offsets = key_offsets = _document_offsets(mask, limits.max_count)
        max_lengths = (max(2, limits.max_length),) * 2  # a size of 1 cannot be dynamic
    else:
        query_offsets = key_offsets = _row_offsets(mask, mask.keys, mask.lengths)
        if mask.cross:  # no query is paired with a row's padded keys
            cuts = None if mask.lengths is None else mask.queries
            query_offsets = _row_offsets(mask, mask.queries, cuts)
    tensors = (
        _without_padding(query_offsets, mask.unpadded_queries),
        _without_padding(key_offsets, mask.unpadded_keys),
        torch.empty(max_lengths[0], 0, device=mask.device),
        torch.empty(max_lengths[1], 0, device=mask.device),
    )
    if compiled and limits:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return VarlenLayout(*tensors, _options(mask, config))


def varlen_attention(qkv: QKV, layout: VarlenLayout) -> Tensor:
    """Attend within each sequence of `layout`."""
    from torch.nn.attention.varlen import varlen_attn

    # Autocast does not know this operator, and a QK-norm may have returned fp32.
    queries, keys, values = (
        part.transpose(1, 2).flatten(0, 1).type_as(qkv[2]).contiguous() for part in qkv
    )
    offsets = layout.query_offsets, layout.key_offsets
    max_lengths = layout.max_queries.shape[0], layout.max_keys.shape[0]
    outputs: Any = varlen_attn(queries, keys, values, *offsets, *max_lengths, **layout.options)
    return outputs.unflatten(0, (qkv[0].shape[0], -1)).transpose(1, 2)
