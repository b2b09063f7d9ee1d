"""Sinusoidal position embeddings, and the position biases that attention adds to its scores."""

import math

import torch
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


def grid_offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return BEiT's index of the offset between two patches. The class token has the last three."""
    patches = torch.arange(rows * columns, device=device)
    down, across = (x[:, None] - x for x in (patches // columns, patches % columns))
    count = (2 * rows - 1) * (2 * columns - 1)
    indices = patches.new_full((1 + len(patches),) * 2, count + 2)
    indices[1:, 1:] = (down + rows - 1) * (2 * columns - 1) + across + columns - 1
    indices[0, 1:], indices[1:, 0] = count, count + 1
    return indices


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


def alibi(heads: int, offsets: Tensor) -> Tensor:
    """Return ALiBi's penalty for distance, as (heads, queries, keys) (Press et al., 2022)."""
    power = 1 << (heads.bit_length() - 1)
    number = torch.arange(1, heads + 1, device=offsets.device)
    exponents = torch.where(number <= power, number, number - power - 0.5) * (-8 / power)
    return -exponents.exp2()[:, None, None] * offsets.abs()
