"""Initial weights that make a text model's first attention heads look at neighbouring tokens.

From random weights, a masked LM predicts token frequencies for hundreds of steps, until attention
finds the neighbours, and a causal LM lingers at bigrams. Here the first columns of the embedding
carry a position signal: sinusoids or, with rotary positions, a constant. Queries and keys read only
that signal, and each query is rotated by its head's offset. All these weights remain trainable.
"""

import re

import torch
from torch import Tensor

from pretrainer.models.architecture import Architecture
from pretrainer.nn.rotary import frequencies

# The relative positions that the first heads look at, in each of the first two layers.
OFFSETS = {"fully_visible": (1, -1, 2, -2), "causal": (-1, -2, -3, -1)}
COLUMNS = 16
_QUERY_OR_KEY = re.compile(r"encoder\.blocks\.[01]\.attention\.(query|key)\.weight")
_FREQUENCIES = [
    2 * 128 ** (-2 * number / COLUMNS) for number in range(COLUMNS // 2)
]  # radians per token
CONSTANT = [1.0, -1.0] * 4  # its mean is zero, so LayerNorm keeps it


def applies(arch: Architecture) -> bool:
    """Return whether a new model of this architecture gets these initial weights."""
    if arch.mask == "fully_visible":
        predicts_tokens = "mlm" in arch.head.kinds or arch.decoder_layers > 0
    else:
        predicts_tokens = arch.mask == "causal" and "lm" in arch.head.kinds
    return (
        (arch.init, arch.modality, arch.encoder) == ("zero_output", "text", "transformer")
        and predicts_tokens
        and arch.positions.kinds in (("learned",), ("rotary",))
        and min(arch.attention.head_dim, arch.embedding_size // 2, arch.hidden_size // 2) >= COLUMNS
    )


def _read_sinusoids(head: Tensor, offset: float, scale: float) -> None:
    """Make one head's projection read the sinusoids, shifted by `offset` tokens."""
    angles = torch.tensor(_FREQUENCIES) * offset
    cos, sin = angles.cos().diag(), angles.sin().diag()
    head[:, :COLUMNS] = head[:COLUMNS] = 0
    rotation = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
    head[:COLUMNS, :COLUMNS] = 1.2 * scale * rotation


def _read_constant(head: Tensor, offset: float, scale: float, arch: Architecture) -> None:
    """Make one head's projection read the constant, so that RoPE aims it `offset` tokens away."""
    shift = -1.5 * offset if arch.positions.rope_reversed else 1.5 * offset
    head_dim, base = arch.attention.head_dim, arch.positions.rope_base
    angles = shift * frequencies(arch.positions, head_dim, base, torch.zeros(1))[:6, None]
    mean = torch.tensor(CONSTANT) / len(CONSTANT)
    pairs = head.unflatten(0, (2, -1))
    head[:, : len(mean)] = pairs[:, : len(angles)] = 0
    rotation = torch.stack([angles.cos(), angles.sin()])
    pairs[:, : len(angles), : len(mean)] = 1.5 * scale * rotation * mean


def rows_to_adjust(arch: Architecture, name: str, rows: range) -> range | None:
    """Return the rows that `adjust_weight` needs to edit `rows`, or None if they get no edit."""
    if name == "embedding.tokens.weight":
        return rows
    if name == "embedding.positions.weight":
        return range(rows.stop)
    if name == "embedding.projection.weight":
        edited = COLUMNS
    elif match := _QUERY_OR_KEY.fullmatch(name):
        heads = arch.attention.num_kv_heads if match[1] == "key" else arch.attention.num_heads
        edited = min(heads, len(OFFSETS[arch.mask])) * arch.attention.head_dim
    else:
        return None
    return range(max(edited, rows.stop)) if rows.start < edited else None


def adjust_weight(arch: Architecture, name: str, weight: Tensor, std: float, scale: float) -> None:
    """Edit some rows of a random weight in place, which `rows_to_adjust` has chosen.

    `std` is the token embeddings', and `scale` is this weight's.
    """
    learned = "learned" in arch.positions.kinds
    if name == "embedding.positions.weight":
        angles = torch.arange(len(weight))[:, None] * torch.tensor(_FREQUENCIES)
        weight[:, :COLUMNS] = 3 * std * torch.cat([angles.sin(), angles.cos()], dim=1)
    elif name == "embedding.tokens.weight" and not learned:
        weight[:, : len(CONSTANT)] = 2.5 * std * torch.tensor(CONSTANT)
    elif name == "embedding.projection.weight":
        weight[:COLUMNS] = torch.eye(COLUMNS, weight.shape[1])
    elif match := _QUERY_OR_KEY.fullmatch(name):
        heads = weight.split(arch.attention.head_dim)
        for head, offset in zip(heads, OFFSETS[arch.mask], strict=False):
            if match[1] == "key":
                offset = 0
            if learned:
                _read_sinusoids(head.mul_(0.5), offset, scale)
            else:
                _read_constant(head.mul_(0.5), offset, scale, arch)
