"""A batch of token sequences, with their padding, segments, positions and documents."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Unpadded(NamedTuple):
    """Converts between padded (batch, length, ...) tensors and unpadded (1, tokens, ...) ones."""

    batch_size: int
    length: int
    indices: Tensor  # of the real tokens, in the flattened rows

    def unpad(self, padded: Tensor) -> Tensor:
        padded = padded.expand(self.batch_size, *padded.shape[1:])
        return padded.flatten(0, 1).index_select(0, self.indices)[None]

    def pad(self, real: Tensor) -> Tensor:
        padded = real.new_zeros(self.batch_size * self.length, *real.shape[2:])
        return padded.index_copy(0, self.indices, real.squeeze(0)).unflatten(
            0, (self.batch_size, -1)
        )


class DocumentLimits(NamedTuple):
    """Upper bounds on a batch's documents, known to the host. Padding counts as a document."""

    max_count: int
    max_length: int

    def after_padding(self, rows: int, tokens: int) -> "DocumentLimits":
        """Return the limits after `tokens` more have been appended to each row."""
        return DocumentLimits(self.max_count + rows, self.max_length + tokens)


@dataclass(frozen=True)
class SequenceBatch:
    """Right-padded (batch, length) token ids. All the other fields are optional."""

    tokens: Tensor
    lengths: Tensor | None = None
    indices: Tensor | None = None  # of the real tokens; if given, only attention sees any padding
    segments: Tensor | None = None  # 0 for the first text or the prefix, 1 for the rest
    positions: Tensor | None = None
    documents: Tensor | None = None  # each token's document, which attention stays inside
    document_limits: DocumentLimits | None = None
    mask: Tensor | None = None  # (batch, 1, queries, keys), which replaces all other masks
    media: Tensor | None = None  # pixels or audio frames, for which tokens are placeholders
    frame_lengths: Tensor | None = None  # each row's number of audio frames, without padding
    idle: bool = False  # the batch only keeps its rank in step with the others

    @property
    def token_indices(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @property
    def position_ids(self) -> Tensor:
        return self.token_indices[None] if self.positions is None else self.positions

    @property
    def token_mask(self) -> Tensor | None:
        """A (batch, length) mask that is false for padding, or None if there is no padding."""
        return None if self.lengths is None else self.token_indices < self.lengths[:, None]

    @property
    def unpadded(self) -> Unpadded | None:
        batch_size, length = self.tokens.shape
        return None if self.indices is None else Unpadded(batch_size, length, self.indices)


def unpad(padded: Tensor, unpadded: Unpadded | None) -> Tensor:
    return padded if unpadded is None else unpadded.unpad(padded)


def pad(real: Tensor, unpadded: Unpadded | None) -> Tensor:
    return real if unpadded is None else unpadded.pad(real)
