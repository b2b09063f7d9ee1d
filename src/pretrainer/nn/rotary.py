"""Rotary positions, in the Hugging Face layout: dimension i is paired with i + width / 2."""

import math

import torch
from torch import Tensor

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import RopeScaling
from pretrainer.nn.native import library
from pretrainer.nn.native.rotary import Rotate

Rotation = tuple[Tensor, Tensor]


def _yarn_slowing(scaling: RopeScaling, pairs: Tensor, base: float) -> Tensor:
    """Return how far each pair is slowed, from 0 to 1 (Peng et al., 2023)."""
    length, width = scaling.original_max_position_embeddings or 0, 2 * len(pairs)
    first, last = (
        len(pairs) * math.log(length / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


def frequencies(arch: Architecture, base: float, positions: Tensor) -> Tensor:
    pairs = torch.arange(arch.attention.head_dim // 2, dtype=torch.float32, device=positions.device)
    exponents, scaling = 2 * pairs / arch.attention.head_dim, arch.positions.rope_scaling
    plain = 1.0 / base**exponents
    if scaling is None:
        return plain
    factor, length = scaling.factor, scaling.original_max_position_embeddings or 0
    if scaling.type == "linear":
        return plain / factor
    if scaling.type == "dynamic":  # NTK, by as much as the batch exceeds the old context
        excess = ((positions.max() + 1) / length - 1).clamp(min=0)
        power = arch.attention.head_dim / (arch.attention.head_dim - 2)
        return 1.0 / (base * (1 + factor * excess) ** power) ** exponents
    if scaling.type == "yarn":
        return torch.lerp(plain, plain / factor, _yarn_slowing(scaling, pairs, base))
    # Llama 3 keeps the pairs that turn often within the old context and slows the others.
    turns = plain * length / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return torch.lerp(plain / factor, plain, ((turns - low) / (high - low)).clamp(0, 1))


def rotation(arch: Architecture, positions: Tensor, base: float) -> Rotation:
    """Return fp32 cosines and signed sines, (batch, length, 1, 2, head_width / 2)."""
    angles = positions[..., None, None].float() * frequencies(arch, base, positions)
    cos, sin = angles.cos(), -angles.sin() if arch.positions.rope_reversed else angles.sin()
    if (
        scaling := arch.positions.rope_scaling
    ) and scaling.type == "yarn":  # which sharpens attention
        gain = scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
        cos, sin = cos * gain, sin * gain
    return torch.stack([cos, cos], dim=-2), torch.stack([-sin, sin], dim=-2)


def rotate(heads: Tensor, by: Rotation, native: bool = False) -> Tensor:
    """Rotate (batch, length, heads, head_width)."""
    cos, sin = by
    if native and library.takes(heads):
        return Rotate.apply(heads, cos, sin)
    halves = heads.unflatten(-1, (2, -1))
    return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2).type_as(heads)
