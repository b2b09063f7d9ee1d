"""Sinusoidal position embeddings, and the position biases that attention adds to its scores."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn.config import PositionConfig, Sinusoids


def sinusoids(positions: Tensor, size: int, style: Sinusoids) -> Tensor:
    """Return an embedding of `size` for each position.

    The style `halves` is from Pegasus, `interleaved` from TencentPretrain and `fairseq` from
    Speech2Text.
    """
    half = size // 2
    steps = torch.arange(half, dtype=torch.float32, device=positions.device)
    if style == "halves":
        angles = positions[..., None] * 10_000.0 ** (-steps / half)
        return torch.cat([angles.sin(), angles.cos()], dim=-1)
    angles = (positions[..., None] + 2) * 10_000.0 ** (-steps / (half - 1))
    waves = [angles.sin(), angles.cos()]
    return torch.cat(waves, -1) if style == "fairseq" else torch.stack(waves, -1).flatten(-2)


def grid_offsets(rows: int, columns: int, query: Tensor, key: Tensor) -> Tensor:
    """Return BEiT's index of the offset between two patches. The class token has the last three."""
    query_patch, key_patch = (query - 1).clamp(min=0), (key - 1).clamp(min=0)
    down = query_patch // columns - key_patch // columns + rows - 1
    across = query_patch % columns - key_patch % columns + columns - 1
    count = (2 * rows - 1) * (2 * columns - 1)
    from_patch = torch.where(key == 0, count + 1, down * (2 * columns - 1) + across)
    return torch.where(query == 0, torch.where(key == 0, count + 2, count), from_patch)


def relative_buckets(config: PositionConfig, offsets: Tensor, bidirectional: bool) -> Tensor:
    """Return T5's bucket for each key position minus query position.

    Half of the buckets hold one distance each, and the others grow logarithmically.
    """
    count = config.relative_buckets // 2 if bidirectional else config.relative_buckets
    distance = offsets.abs() if bidirectional else (-offsets).clamp(min=0)
    exact = count // 2
    fraction = (distance.clamp(min=1) / exact).log() / math.log(config.relative_distance / exact)
    far = (exact + (fraction * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distance < exact, distance, far)
    return buckets + count * (offsets > 0) if bidirectional else buckets


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Return each head's penalty for a unit of distance, as in ALiBi (Press et al., 2022)."""
    power = 1 << (heads.bit_length() - 1)
    number = torch.arange(1, heads + 1, device=device)
    return (torch.where(number <= power, number, number - power - 0.5) * (-8 / power)).exp2()


class PositionBias(NamedTuple):
    """The biases that attention adds to its scaled scores, in memory that is linear in the length.

    The tensors have all heads, even where a rank computes only some.
    """

    slopes: Tensor | None = None  # (heads,), for ALiBi
    by_distance: Tensor | None = None  # (heads, 2 * keys - 1), by a query's position minus a key's
    # The index of distance 0. In a tensor, it does not tie a compiled kernel to one length.
    origin: Tensor | None = None
    by_offset: Tensor | None = None  # (offsets, heads), by `grid_offsets`
    grid: tuple[int, int] = (0, 0)

    def with_distance_table(self, table: Tensor) -> "PositionBias":
        origin = torch.full((), table.shape[1] // 2, dtype=torch.int32, device=table.device)
        return self._replace(by_distance=table.float().contiguous(), origin=origin)

    def at(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Return the bias of one score."""
        terms = []
        if self.slopes is not None:
            terms.append(-self.slopes[head] * (query - key).abs())
        if self.by_distance is not None and self.origin is not None:
            terms.append(self.by_distance[head, query - key + self.origin])
        if self.by_offset is not None:
            terms.append(self.by_offset[grid_offsets(*self.grid, query, key), head])
        return sum(terms[1:], terms[0])

    def _between(self, heads: range, start: int, stop: int) -> Tensor | None:
        """Return the (heads, stop - start) biases of these distances, if any depend on distance."""
        table = None
        if self.by_distance is not None:
            origin = self.by_distance.shape[1] // 2
            table = self.by_distance[heads.start : heads.stop, origin + start : origin + stop]
        if self.slopes is not None:
            distances = torch.arange(start, stop, device=self.slopes.device)
            penalties = -self.slopes[heads.start : heads.stop, None] * distances.abs()
            table = penalties if table is None else table + penalties
        return table

    def distance_table(self, heads: range, keys: int) -> Tensor | None:
        """Return `by_distance` with ALiBi added, for `heads`."""
        return self._between(heads, 1 - keys, keys)

    def dense(self, heads: range, queries: range, keys: range) -> Tensor:
        """Return the bias as a (1, heads, queries, keys) tensor."""
        terms = []
        table = self._between(heads, queries.start - keys.stop + 1, queries.stop - keys.start)
        if table is not None:
            terms.append(table.unfold(1, len(keys), 1).flip(2))
        if self.by_offset is not None:
            device = self.by_offset.device
            query = torch.arange(queries.start, queries.stop, device=device)[:, None]
            key = torch.arange(keys.start, keys.stop, device=device)
            table = self.by_offset[:, heads.start : heads.stop]
            terms.append(F.embedding(grid_offsets(*self.grid, query, key), table).permute(2, 0, 1))
        return sum(terms[1:], terms[0])[None].contiguous()
