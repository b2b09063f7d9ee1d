"""Attention masks."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.sequence_batch import SequenceBatch

# A boolean (batch, 1, queries or 1, keys) tensor that is true for a visible key, or a BlockMask of
# FlexAttention. None hides nothing or, in a causal stack, only the future.
Mask = Any


@cache
def _block_mask_builder() -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return torch.compile(create_block_mask)


def _flex_mask(documents: Tensor) -> Mask:
    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (documents[row, query] == documents[row, key])

    batch, length = documents.shape
    return _block_mask_builder()(visible, batch, None, length, length, documents.device)


def padding_mask(sequences: SequenceBatch) -> Mask:
    real = sequences.token_mask
    return None if real is None else real[:, None, None]


def self_attention_mask(sequences: SequenceBatch, visibility: str, backend: str) -> Mask:
    """Return the self-attention mask for a `Visibility`, in the form that `backend` takes."""
    if sequences.mask is not None:
        return sequences.mask
    if visibility == "fully_visible":
        return padding_mask(sequences)
    # Padding follows the text, so no real query of a causal stack sees it.
    if sequences.documents is not None and backend == "flex":
        return _flex_mask(sequences.documents)
    if sequences.documents is not None:
        documents = sequences.documents
        return (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    if visibility == "causal":
        return None
    causal = (sequences.token_indices[:, None] >= sequences.token_indices)[None, None]
    if sequences.segments is None:
        return causal
    prefix = sequences.segments == 0
    if (real := sequences.token_mask) is not None:
        prefix = prefix & real
    return causal | prefix[:, None, None]


def window_mask(mask: Mask, distances: Tensor, max_distance: int) -> Mask:
    """Restrict `mask` to keys near their query. Padding sees itself, so that no row is empty."""
    window = (distances.abs() <= max_distance)[None, None]
    return window if mask is None else (mask & window) | (distances == 0)
