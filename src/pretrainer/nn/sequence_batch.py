"""How the tokens of a batch lie in its rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Unpadded(NamedTuple):
    """Moves between padded rows and one long row of the real tokens alone."""

    rows: int
    length: int
    indices: Tensor  # of the real tokens, in the flattened rows

    def unpad(self, padded: Tensor) -> Tensor:
        padded = padded.expand(self.rows, *padded.shape[1:])
        return padded.flatten(0, 1).index_select(0, self.indices)[None]

    def pad(self, real: Tensor) -> Tensor:
        padded = real.new_zeros(self.rows * self.length, *real.shape[2:])
        return padded.index_copy(0, self.indices, real.squeeze(0)).unflatten(0, (self.rows, -1))


@dataclass(frozen=True)
class SequenceBatch:
    """Tokens, (batch, length), with padding after them. Only `tokens` is needed."""

    tokens: Tensor
    lengths: Tensor | None = None
    indices: Tensor | None = None  # if given, all but attention skips the padding
    segments: Tensor | None = None  # 0 for the first text or the prefix, 1 for the rest
    positions: Tensor | None = None
    documents: Tensor | None = None  # numbers each token's document, which attention stays inside
    mask: Tensor | None = None  # (batch, 1, queries, keys), in place of all other masks
    media: Tensor | None = None  # the pixels or the frames that some tokens only stand for
    frames: Tensor | None = None  # how many of each row's frames are real

    @property
    def steps(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @property
    def position_ids(self) -> Tensor:
        return self.steps[None] if self.positions is None else self.positions

    @property
    def real(self) -> Tensor | None:
        return None if self.lengths is None else self.steps < self.lengths[:, None]

    @property
    def unpadded(self) -> Unpadded | None:
        rows, length = self.tokens.shape
        return None if self.indices is None else Unpadded(rows, length, self.indices)


def unpad(padded: Tensor, unpadded: Unpadded | None) -> Tensor:
    return padded if unpadded is None else unpadded.unpad(padded)


def pad(real: Tensor, unpadded: Unpadded | None) -> Tensor:
    return real if unpadded is None else unpadded.pad(real)
