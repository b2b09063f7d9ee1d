"""Describes which keys each query sees, in memory that is linear in the length."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.sequence_batch import DocumentLimits, SequenceBatch, Unpadded


class KeyRanges(NamedTuple):
    """The keys from `first` up to `stop` that each query sees. Both are (batch or 1, queries)."""

    first: Tensor
    stop: Tensor
    prefix: Tensor | None  # (batch, keys); if given, a later key in the range must also be in this
    # Bounds that the host knows: no query sees a key that is further behind it, or ahead of it.
    behind: int | None
    ahead: int | None

    def dense(self, queries: range, keys: range) -> Tensor:
        """Return a boolean (batch or 1, 1, queries, keys) mask that is true for a visible key."""
        rows, device = slice(queries.start, queries.stop), self.first.device
        key = torch.arange(keys.start, keys.stop, device=device)
        visible = (self.first[:, rows, None] <= key) & (key < self.stop[:, rows, None])
        if self.prefix is not None:
            query = torch.arange(queries.start, queries.stop, device=device)[:, None]
            visible = visible & ((key <= query) | self.prefix[:, None, keys.start : keys.stop])
        return visible[:, None]

    def reachable(self, queries: range, num_keys: int) -> range:
        """Return the keys that any of `queries` might see."""
        start = 0 if self.behind is None else max(0, queries.start - self.behind)
        stop = num_keys if self.ahead is None else min(num_keys, queries.stop + self.ahead)
        return range(start, stop)


@dataclass(frozen=True)
class Mask:
    """The structure of an attention mask, from which each backend builds what it needs.

    A query at a padded position gets some finite output, which depends on the backend.
    """

    batch_size: int
    queries: int
    keys: int
    device: torch.device
    causal: bool = False
    window: int | None = None  # the greatest distance between a query and a key that it sees
    lengths: Tensor | None = None  # each row's number of real keys, if the mask is not causal
    documents: Tensor | None = None  # (batch, keys); attention stays inside a run of equal values
    document_limits: DocumentLimits | None = None
    prefix: Tensor | None = None  # (batch, keys), true for keys that causality does not hide
    explicit: Tensor | None = None  # a dense mask, for decoding rows that are padded on the left
    past: int = 0  # the number of keys before the first query, which are in the KV cache
    cross: bool = False  # the queries and the keys come from different sequences
    unpadded_queries: Unpadded | None = None
    unpadded_keys: Unpadded | None = None

    @property
    def is_causal(self) -> bool:
        """Whether no query sees a later key."""
        return self.causal and self.prefix is None

    @property
    def is_irregular(self) -> bool:
        """Whether the mask is more than a causal flag or a list of padded keys."""
        parts = self.window, self.documents, self.prefix, self.explicit
        return any(part is not None for part in parts) or (self.causal and self.past > 0)

    def with_window(self, window: int | None) -> Self:
        return self if window is None or window >= self.keys - 1 else replace(self, window=window)

    def document_starts(self) -> Tensor:
        """Return a (batch, keys) tensor that is true where a document begins."""
        assert self.documents is not None
        return F.pad(self.documents[:, 1:] != self.documents[:, :-1], (1, 0), value=True)

    def key_ranges(self) -> KeyRanges:
        """Return each query's range of keys. This ignores an `explicit` mask."""
        query = torch.arange(self.past, self.past + self.queries, device=self.device)[None]
        first = torch.zeros_like(query)
        stop = query + 1 if self.causal else torch.full_like(query, self.keys)
        if self.lengths is not None:
            stop = torch.minimum(stop, self.lengths[:, None])
        if self.prefix is not None:
            stop = torch.maximum(stop, torch.where(self.prefix, stop, 0).amax(1, keepdim=True))
        if self.documents is not None:
            first = torch.where(self.document_starts(), query, 0).cummax(1).values
        if self.window is not None:
            first = torch.maximum(first, query - self.window)
            stop = torch.minimum(stop, query + self.window + 1)
            stop = torch.maximum(stop, first + 1)  # the softmax is not defined over no keys
        ahead = 0 if self.is_causal else self.window
        return KeyRanges(first, stop, self.prefix, self.window, ahead)

    def dense(self) -> Tensor | None:
        """Return a boolean (batch or 1, 1, queries or 1, keys) mask, or None if none is needed."""
        if not self.is_irregular:
            if self.lengths is None:
                return None
            return torch.arange(self.keys, device=self.device) < self.lengths[:, None, None, None]
        if self.explicit is not None and self.window is None:
            return self.explicit
        visible = self.key_ranges().dense(range(self.queries), range(self.keys))
        return visible if self.explicit is None else visible & self.explicit


def self_attention_mask(sequences: SequenceBatch, visibility: str, past: int = 0) -> Mask:
    """Return the mask for a `Visibility`, after `past` tokens in the KV cache."""
    batch_size, length = sequences.tokens.shape
    unpadded = sequences.unpadded
    mask = Mask(
        batch_size,
        length,
        past + length,
        sequences.tokens.device,
        causal=visibility != "fully_visible" and sequences.mask is None,
        explicit=sequences.mask,
        past=past,
        unpadded_queries=unpadded,
        unpadded_keys=unpadded,
    )
    if sequences.mask is not None:
        return mask
    if visibility == "fully_visible":
        return replace(mask, lengths=sequences.lengths)
    # Padding follows the text, so no real query of a causal stack sees it.
    if sequences.documents is not None:
        limits = sequences.document_limits
        return replace(mask, documents=sequences.documents, document_limits=limits)
    if visibility == "causal" or sequences.segments is None:
        return mask
    prefix = sequences.segments == 0
    if (real := sequences.token_mask) is not None:
        prefix = prefix & real
    return replace(mask, prefix=prefix)


def cross_attention_mask(sequences: SequenceBatch, source: SequenceBatch) -> Mask:
    """Return the mask under which each query sees all the real tokens of its row of `source`."""
    batch_size, length = sequences.tokens.shape
    return Mask(
        batch_size,
        length,
        source.tokens.shape[1],
        sequences.tokens.device,
        lengths=source.lengths,
        cross=True,
        unpadded_queries=sequences.unpadded,
        unpadded_keys=source.unpadded,
    )
