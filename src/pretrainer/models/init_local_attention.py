"""Initial weights under which a text model's first heads look at the neighbouring tokens.

From random weights, a masked model predicts token frequencies for hundreds of steps, until its
attention finds out where the neighbours are, and a causal one lingers at pairs of tokens.
Here the first columns of the embedding carry a code: waves of the position or, under rotary
positions, a constant. Queries and keys read only that code, and each query is turned by its head's
offset. All of it goes on learning.
"""

import re

import torch
from torch import Tensor

from pretrainer.models.architecture import Architecture
from pretrainer.nn.rotary import frequencies

# Of the first heads in each of the first two layers.
OFFSETS = {"fully_visible": (1, -1, 2, -2), "causal": (-1, -2, -3, -1)}
COLUMNS = 16
_READER = re.compile(r"encoder\.blocks\.[01]\.attention\.(query|key)\.weight")
_WAVES = [2 * 128 ** (-2 * number / COLUMNS) for number in range(COLUMNS // 2)]  # radians a token
_CONSTANT = [1.0, -1.0] * 4  # its mean is zero, so a layer norm keeps it


def applies(arch: Architecture) -> bool:
    restores = "mlm" in arch.head.kinds or arch.decoder_layers > 0
    return (
        (arch.init, arch.modality, arch.encoder) == ("zero_output", "text", "transformer")
        and {"fully_visible": restores, "causal": "lm" in arch.head.kinds}.get(arch.mask, False)
        and arch.positions.kinds in (("learned",), ("rotary",))
        and min(arch.attention.head_dim, arch.embedding_size // 2, arch.hidden_size // 2) >= COLUMNS
    )


def _read_waves(head: Tensor, offset: float, gain: float) -> None:
    angles = torch.tensor(_WAVES) * offset
    cos, sin = angles.cos().diag(), angles.sin().diag()
    head[:, :COLUMNS] = head[:COLUMNS] = 0
    turn = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
    head[:COLUMNS, :COLUMNS] = 1.2 * gain * turn


def _read_constant(head: Tensor, offset: float, gain: float, arch: Architecture) -> None:
    turn = -1.5 * offset if arch.positions.rope_reversed else 1.5 * offset
    angles = turn * frequencies(arch, arch.positions.rope_base, torch.zeros(1))[:6, None]
    mean, pairs = torch.tensor(_CONSTANT) / len(_CONSTANT), head.unflatten(0, (2, -1))
    head[:, : len(mean)] = pairs[:, : len(angles)] = 0
    pairs[:, : len(angles), : len(mean)] = (
        1.5 * gain * torch.stack([angles.cos(), angles.sin()]) * mean
    )


def aim(arch: Architecture, name: str, weight: Tensor, std: float, gain: float) -> None:
    """Change a drawn weight in place. `std` is the token table's, and `gain` the queries'."""
    learned = "learned" in arch.positions.kinds
    if name == "embedding.positions.weight":
        angles = torch.arange(len(weight))[:, None] * torch.tensor(_WAVES)
        weight[:, :COLUMNS] = 3 * std * torch.cat([angles.sin(), angles.cos()], dim=1)
    elif name == "embedding.tokens.weight" and not learned:
        weight[:, : len(_CONSTANT)] = 2.5 * std * torch.tensor(_CONSTANT)
    elif name == "embedding.projection.weight":
        weight[:COLUMNS] = torch.eye(COLUMNS, weight.shape[1])
    elif reader := _READER.fullmatch(name):
        heads = weight.unflatten(0, (-1, arch.attention.head_dim))
        for head, offset in zip(heads, OFFSETS[arch.mask], strict=False):
            offset *= reader[1] == "query"
            if learned:
                _read_waves(head.mul_(0.5), offset, gain)
            else:
                _read_constant(head.mul_(0.5), offset, gain, arch)
