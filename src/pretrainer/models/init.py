"""Initial weights, and the rates that go with their sizes."""

import math

import torch
from torch import Tensor

from pretrainer.core.seeds import derive_seed
from pretrainer.models import init_local_attention
from pretrainer.models.architecture import Architecture
from pretrainer.optim.optimizer import ParamGroup

USUAL_STD = 0.02
ZERO_HEAD_RATE = 1.5  # a head that starts at zero has further to go
DISTANCE_RATE = 20.0  # biases by distance act on scores, which are of the order of 1
FIRST_LOGIT_SCALE = math.log(1 / 0.07)
_TABLES = (".tokens", ".positions", ".segments", ".distances", ".first", ".blank", ".modalities")


def _own(arch: Architecture, name: str) -> tuple[Architecture, str]:
    if arch.second and name.startswith("second."):
        return arch.second, name.removeprefix("second.")
    return arch, name


def role(name: str, weight: Tensor) -> ParamGroup:
    """Say what kind of parameter this is, which decides how it is optimized."""
    module = name.rpartition(".")[0]
    if weight.ndim == 1:
        return "vector"
    if module.endswith(_TABLES) or ".offsets." in name:
        return "embedding"
    return "head" if name.startswith("heads.") and not module.endswith("dense") else "hidden"


def _table_std(arch: Architecture) -> float:
    """Tables start large and learn fast, unless they also make the logits."""
    if arch.embedding.scaled:
        return arch.embedding_size**-0.5
    also_head = arch.head.tied and not arch.head.scaled
    return USUAL_STD if also_head else 1.0


def for_loaded(arch: Architecture, table: Tensor) -> Architecture:
    """Anyone else's tables may be far smaller than ours start, and must not learn at our rate."""
    return arch.with_settings(init="normal") if table.std() < _table_std(arch) / 4 else arch


def _own_scale(arch: Architecture, name: str) -> float:
    """Queries take the factor of unscaled attention, and a last convolution undoes its own."""
    if name == "embedding.convolutions.1.weight" and arch.embedding.scaled:
        return 3 * arch.hidden_size**-0.5
    unscaled = name.endswith(".query.weight") and not arch.attention.scaled
    return arch.attention.head_dim**-0.5 if unscaled else 1.0


def _std(arch: Architecture, name: str, weight: Tensor) -> float:
    kind, ends_branch = role(name, weight), name.endswith(".output.weight")
    if arch.init == "scaled" and ends_branch:
        return USUAL_STD / math.sqrt(2 * arch.layers)
    if arch.init != "zero_output" or name.endswith(".distances.weight") or ".offsets." in name:
        return USUAL_STD
    if kind == "embedding":
        return _table_std(arch)
    if ends_branch or kind == "head":
        return 0.0
    return weight.shape[1] ** -0.5 * _own_scale(arch, name)


def _drawn_as(arch: Architecture, name: str) -> str:
    """Cross-attention's queries start as its keys, so a token finds itself in the source.

    After Trockman and Kolter (2023). From independent matrices, a decoder learns for minutes as a
    language model before it begins to copy.
    """
    alike = arch.init == "zero_output" and arch.attention.num_kv_heads == arch.attention.num_heads
    return name.replace(".cross.query.", ".cross.key.") if alike else name


def _add_waves(table: Tensor, rows: int, columns: int, std: float) -> None:
    """Give near patches like vectors, which a model would need many images to find."""
    count, places = table.shape[1] // 4, torch.arange(rows * columns)[:, None]
    speeds = (math.pi / 2) * (2 * max(rows, columns)) ** -torch.linspace(0, 1, count)
    angles = torch.cat([places // columns * speeds, places % columns * speeds], dim=1)
    table[:, : 4 * count] = std * torch.cat([angles.sin(), angles.cos()], dim=1)


def initial_weight(arch: Architecture, name: str, like: Tensor, seed: int) -> Tensor:
    """Draw a weight from its own CPU generator, so that no device or layout changes it."""
    if name.endswith(".logit_scale"):
        return torch.full(like.shape, FIRST_LOGIT_SCALE)
    if like.ndim == 1:
        return torch.full(like.shape, 0.0 if "bias" in name.rpartition(".")[2] else 1.0)
    generator = torch.Generator().manual_seed(derive_seed(seed, _drawn_as(arch, name)))
    arch, name = _own(arch, name)
    std, aimed = _std(arch, name, like), init_local_attention.applies(arch)
    # Tokens must stand out beside the code for the neighbours, yet keep tied logits small.
    table_std = max(_table_std(arch), 0.8 * arch.embedding_size**-0.5)
    if aimed and name == "embedding.tokens.weight":
        std = table_std
    if not std:
        return torch.zeros(like.shape)
    weight = torch.empty(like.shape).normal_(0, std, generator=generator)
    if arch.embedding.patches and name == "embedding.patches.positions.weight":
        _add_waves(weight[1:], *arch.embedding.patches.grid, std)
    if aimed:
        init_local_attention.aim(arch, name, weight, table_std, _own_scale(arch, name))
    return weight


def rate_scale(arch: Architecture, name: str, weight: Tensor) -> float:
    arch, name = _own(arch, name)
    kind = role(name, weight)
    if name.endswith(".distances.weight"):
        return DISTANCE_RATE * (arch.attention.head_dim**0.5 if arch.attention.scaled else 1)
    if ".offsets." in name or name.endswith(".transitions"):
        return DISTANCE_RATE
    if kind == "embedding":
        return _std(arch, name, weight) / USUAL_STD
    if kind == "head" and arch.init == "zero_output":
        return ZERO_HEAD_RATE
    return _own_scale(arch, name)
