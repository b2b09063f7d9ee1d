"""Sinusoids for the embeddings, and the biases that attention adds by distance."""

import math

import torch
from torch import Tensor

from pretrainer.models.architecture import Architecture


def sinusoids(arch: Architecture, positions: Tensor) -> Tensor:
    """`halves` is Pegasus's table, `interleaved` TencentPretrain's and `fairseq` Speech2Text's."""
    half = arch.embedding_size // 2
    steps = torch.arange(half, dtype=torch.float32, device=positions.device)
    if arch.positions.sinusoids == "halves":
        angles = positions[..., None] * 10_000.0 ** (-steps / half)
        return torch.cat([angles.sin(), angles.cos()], dim=-1)
    angles = (positions[..., None] + 2) * 10_000.0 ** (-steps / (half - 1))
    waves = [angles.sin(), angles.cos()]
    return (
        torch.cat(waves, -1)
        if arch.positions.sinusoids == "fairseq"
        else torch.stack(waves, -1).flatten(-2)
    )


def grid_offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Number each offset between two patches, as BEiT does. The class vector has the last three."""
    places = torch.arange(rows * columns, device=device)
    down, across = (x[:, None] - x for x in (places // columns, places % columns))
    count = (2 * rows - 1) * (2 * columns - 1)
    numbers = places.new_full((1 + len(places),) * 2, count + 2)
    numbers[1:, 1:] = (down + rows - 1) * (2 * columns - 1) + across + columns - 1
    numbers[0, 1:], numbers[1:, 0] = count, count + 1
    return numbers


def relative_buckets(arch: Architecture, ahead: Tensor, two_sided: bool) -> Tensor:
    """T5's bucket for a key that is `ahead` of its query: half are exact, half logarithmic."""
    count = arch.positions.relative_buckets // (1 + two_sided)
    distance = ahead.abs() if two_sided else (-ahead).clamp(min=0)
    exact = count // 2
    share = (distance.clamp(min=1) / exact).log() / math.log(
        arch.positions.relative_distance / exact
    )
    far = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distance < exact, distance, far)
    return buckets + count * (ahead > 0) if two_sided else buckets


def alibi(heads: int, ahead: Tensor) -> Tensor:
    """Return (heads, queries, keys): a penalty that grows with distance (Press et al., 2022)."""
    power = 1 << (heads.bit_length() - 1)
    number = torch.arange(1, heads + 1, device=ahead.device)
    exponents = torch.where(number <= power, number, number - power - 0.5) * (-8 / power)
    return -exponents.exp2()[:, None, None] * ahead.abs()
