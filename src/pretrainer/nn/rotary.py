"""Rotary positions (RoPE). As in `transformers`, dimension i pairs with i + head_dim / 2."""

import math

import torch
from torch import Tensor

from pretrainer.nn.config import PositionConfig, RopeScaling
from pretrainer.nn.kernels import c_rotate

Rotation = tuple[Tensor, Tensor]


def _yarn_ramp(scaling: RopeScaling, pairs: Tensor, base: float) -> Tensor:
    """Return YaRN's weight of interpolation for each pair, from 0 to 1 (Peng et al., 2023)."""
    length = scaling.original_max_position_embeddings or 0
    first, last = (
        len(pairs) * math.log(length / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


def frequencies(config: PositionConfig, head_dim: int, base: float, positions: Tensor) -> Tensor:
    """Return each pair's angle per token, after any RoPE scaling."""
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device=positions.device)
    exponents = 2 * pairs / head_dim
    scaling = config.rope_scaling
    unscaled = 1.0 / base**exponents
    if scaling is None:
        return unscaled
    factor = scaling.factor
    length = scaling.original_max_position_embeddings or 0
    if scaling.type == "linear":
        return unscaled / factor
    if scaling.type == "dynamic":  # NTK, by as much as the batch exceeds the old context
        excess = ((positions.max() + 1) / length - 1).clamp(min=0)
        power = head_dim / (head_dim - 2)
        return 1.0 / (base * (1 + factor * excess) ** power) ** exponents
    if scaling.type == "yarn":
        return torch.lerp(unscaled, unscaled / factor, _yarn_ramp(scaling, pairs, base))
    # Llama 3 keeps the pairs that turn often within the old context and slows the others.
    turns = unscaled * length / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return torch.lerp(unscaled / factor, unscaled, ((turns - low) / (high - low)).clamp(0, 1))


def rotation(config: PositionConfig, head_dim: int, base: float, positions: Tensor) -> Rotation:
    """Return fp32 cosines and signed sines, each (batch, length, 1, 2, head_dim / 2)."""
    angles = positions[..., None, None].float() * frequencies(config, head_dim, base, positions)
    cos = angles.cos()
    sin = -angles.sin() if config.rope_reversed else angles.sin()
    scaling = config.rope_scaling
    if scaling and scaling.type == "yarn":  # YaRN also sharpens attention
        factor = scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
        cos, sin = cos * factor, sin * factor
    return torch.stack([cos, cos], dim=-2), torch.stack([-sin, sin], dim=-2)


def rotate(heads: Tensor, angles: Rotation, c_kernel: bool = False) -> Tensor:
    """Apply RoPE to (batch, length, heads, head_dim) queries or keys."""
    cos, sin = angles
    if c_kernel:
        return c_rotate(heads, cos, sin)
    halves = heads.unflatten(-1, (2, -1))
    return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2).type_as(heads)
