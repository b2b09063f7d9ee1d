"""Rotary positions, in the Hugging Face layout: dimension i is paired with i + width / 2."""

import math

import torch
from torch import Tensor

from pretrainer.nn.config import Architecture

Rotation = tuple[Tensor, Tensor]


def frequencies(shape: Architecture, base: float, device: torch.device) -> Tensor:
    exponents = torch.arange(0, shape.head_width, 2, dtype=torch.float32, device=device)
    plain = 1.0 / base ** (exponents / shape.head_width)
    scaling = shape.rope_scaling
    if scaling is None:
        return plain
    if scaling.type == "linear":
        return plain / scaling.factor
    # Llama 3 keeps the pairs that turn often within the old context and slows the others.
    turns = plain * (scaling.original_max_position_embeddings or 0) / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return torch.lerp(plain / scaling.factor, plain, ((turns - low) / (high - low)).clamp(0, 1))


def rotation(shape: Architecture, positions: Tensor, base: float) -> Rotation:
    """Return fp32 cosines and signed sines, (batch, length, 1, 2, head_width / 2)."""
    angles = positions[..., None, None].float() * frequencies(shape, base, positions.device)
    cos, sin = angles.cos(), -angles.sin() if shape.rope_reversed else angles.sin()
    return torch.stack([cos, cos], dim=-2), torch.stack([-sin, sin], dim=-2)


def rotate(heads: Tensor, by: Rotation) -> Tensor:
    """Rotate (batch, length, heads, head_width)."""
    cos, sin = by
    halves = heads.unflatten(-1, (2, -1))
    return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2).type_as(heads)
