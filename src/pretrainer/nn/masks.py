"""Which keys each query may see."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from pretrainer.nn.sequence_batch import SequenceBatch

# Booleans (batch, 1, queries or 1, keys), or flex's BlockMask. None hides nothing, or in a causal
# stack just the future.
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


def padding_mask(rows: SequenceBatch) -> Mask:
    return None if (real := rows.real) is None else real[:, None, None]


def self_mask(rows: SequenceBatch, kind: str, backend: str) -> Mask:
    if rows.mask is not None:
        return rows.mask
    if kind == "fully_visible":
        return padding_mask(rows)
    # Padding follows the text, so no real query of a causal stack sees it.
    if rows.documents is not None and backend == "flex":
        return _flex_mask(rows.documents)
    if rows.documents is not None:
        return (rows.documents[:, None, :, None] == rows.documents[:, None, None, :]).tril()
    if kind == "causal":
        return None
    earlier = (rows.steps[:, None] >= rows.steps)[None, None]
    if rows.segments is None:
        return earlier
    prefix = rows.segments == 0 if (real := rows.real) is None else (rows.segments == 0) & real
    return earlier | prefix[:, None, None]


def nearby(mask: Mask, ahead: Tensor, distance: int) -> Mask:
    """Narrow `mask` to a window. Padding sees itself, so that no row is left with nothing."""
    window = (ahead.abs() <= distance)[None, None]
    return window if mask is None else (mask & window) | (ahead == 0)
