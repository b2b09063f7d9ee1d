"""Turns each parameter's `ParamSpec` into its initial values and its learning-rate scale.

`arch.init` picks the scheme. `normal` draws everything at `USUAL_STD`. `scaled` also shrinks the
output layers by depth, as GPT-2 does. `zero_output` starts output layers at zero, embeddings large
and the other matrices by their fan-in.
"""

import math

import torch
from torch import Tensor

from pretrainer.core.seeds import derive_seed
from pretrainer.models import init_local_attention
from pretrainer.models.architecture import Architecture
from pretrainer.nn.param_spec import ParamSpec

USUAL_STD = 0.02
ZERO_HEAD_LR_SCALE = 1.5  # a head that starts at zero has further to go


def _encoder_of(arch: Architecture, name: str) -> tuple[Architecture, str]:
    """Return the architecture of the encoder that holds a parameter, and its name within it."""
    if arch.second and name.startswith("second."):
        return arch.second, name.removeprefix("second.")
    return arch, name


def _embedding_std(arch: Architecture) -> float:
    """Return the embeddings' standard deviation under `zero_output`.

    Embeddings start large and learn fast, unless they are also the output head.
    """
    if arch.embedding.scaled:
        return arch.embedding_size**-0.5
    also_head = arch.head.tied and not arch.head.scaled
    return USUAL_STD if also_head else 1.0


def arch_for_pretrained_embeddings(arch: Architecture, embeddings: Tensor) -> Architecture:
    """Return the architecture to continue training pretrained `embeddings` with.

    If they are far smaller than `zero_output` would make them, they must not get its high learning
    rate, so the result has `init=normal`.
    """
    if embeddings.std() < _embedding_std(arch) / 4:
        return arch.with_settings(init="normal")
    return arch


def _std(arch: Architecture, spec: ParamSpec, like: Tensor) -> float:
    if arch.init == "scaled" and spec.is_output:
        return USUAL_STD / math.sqrt(2 * arch.layers)
    if arch.init != "zero_output" or spec.is_score_bias:
        return USUAL_STD
    if spec.group == "embedding":
        return _embedding_std(arch)
    if spec.is_output or spec.group == "head":
        return 0.0
    return like.shape[1] ** -0.5 * spec.scale


def _fill_2d_sinusoids(positions: Tensor, rows: int, columns: int, std: float) -> None:
    """Give nearby patches similar position embeddings, which would take many images to learn."""
    count = positions.shape[1] // 4
    patches = torch.arange(rows * columns)[:, None]
    speeds = (math.pi / 2) * (2 * max(rows, columns)) ** -torch.linspace(0, 1, count)
    angles = torch.cat([patches // columns * speeds, patches % columns * speeds], dim=1)
    positions[:, : 4 * count] = std * torch.cat([angles.sin(), angles.cos()], dim=1)


def initial_weight(
    arch: Architecture, name: str, spec: ParamSpec, like: Tensor, seed: int
) -> Tensor:
    """Draw a weight from a CPU generator seeded by its name, so device and mesh do not matter."""
    if spec.constant is not None:
        return torch.full(like.shape, spec.constant)
    seed_name = name
    if spec.seeded_as and arch.init == "zero_output":
        parent, _, key = name.rsplit(".", 2)
        seed_name = f"{parent}.{spec.seeded_as}.{key}"
    generator = torch.Generator().manual_seed(derive_seed(seed, seed_name))
    arch, name = _encoder_of(arch, name)
    std = _std(arch, spec, like)
    local_attention = init_local_attention.applies(arch)
    # Tokens must stand out beside the position signal, yet keep tied logits small.
    token_std = max(_embedding_std(arch), 0.8 * arch.embedding_size**-0.5)
    if local_attention and name == "embedding.tokens.weight":
        std = token_std
    if not std:
        return torch.zeros(like.shape)
    weight = torch.empty(like.shape).normal_(0, std, generator=generator)
    if arch.embedding.patches and name == "embedding.patches.positions.weight":
        _fill_2d_sinusoids(weight[1:], *arch.embedding.patches.grid, std)
    if local_attention:
        init_local_attention.adjust_weight(arch, name, weight, token_std, spec.scale)
    return weight


def lr_scale(arch: Architecture, name: str, spec: ParamSpec, like: Tensor) -> float:
    """Return a parameter's multiple of the learning rate, which follows its initial size."""
    arch, _ = _encoder_of(arch, name)
    if spec.lr_scale is not None:
        return spec.lr_scale
    if spec.group == "embedding":
        return _std(arch, spec, like) / USUAL_STD
    if spec.group == "head" and arch.init == "zero_output":
        return ZERO_HEAD_LR_SCALE
    return spec.scale
