"""Turns each parameter's `ParamSpec` into its initial values and its learning-rate scale.

`arch.init` picks the scheme. `normal` draws everything at `USUAL_STD`. `scaled` also shrinks the
output layers by depth, as GPT-2 does. `zero_output` starts output layers at zero, embeddings large
and the other matrices by their fan-in.
"""

import math
from functools import partial

import torch
from torch import Tensor

from pretrainer.core.seeds import derive_seed
from pretrainer.models import init_local_attention
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, SliceReader
from pretrainer.models.tiled_random import draw
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.parallel.shard_spec import Slices, slices, volume, whole_box

USUAL_STD = 0.02
ZERO_HEAD_LR_SCALE = 1.5  # a head that starts at zero has further to go
# The last norm's initial weight if large embeddings are also the head, to keep the logits small.
TIED_HEAD_GAIN = 0.25
# The size of pretrained embeddings is estimated from this many values, in evenly spaced bands.
SAMPLE_VALUES = 2**20
SAMPLE_BANDS = 16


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
    also_head = arch.head.tied and not arch.head.scaled and not arch.regularization
    return USUAL_STD if also_head else arch.embedding_std


def _sample_embeddings(model: ModelBase, read: SliceReader) -> Tensor:
    """Read some rows of the token embeddings. They are the same rows on every rank."""
    name = model.vocab_parameters()[0]
    rows, columns = model.get_parameter(name).shape
    if rows * columns <= SAMPLE_VALUES:
        return read(name, (range(rows), range(columns)))
    count = max(1, SAMPLE_VALUES // (SAMPLE_BANDS * columns))
    starts = (band * rows // SAMPLE_BANDS for band in range(SAMPLE_BANDS))
    return torch.cat([read(name, (range(x, x + count), range(columns))) for x in starts])


def arch_for_pretrained_embeddings(
    arch: Architecture, pretrained: ModelBase, read: SliceReader
) -> Architecture:
    """Return the architecture to continue training `pretrained` with, whose weights `read` gives.

    If its embeddings are far smaller than `zero_output` would make them, they must not get its high
    learning rate, so the result has `init=normal`.
    """
    if arch.init == "normal":
        return arch
    if _sample_embeddings(pretrained, read).float().std() < _embedding_std(arch) / 4:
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
    arch: Architecture, name: str, spec: ParamSpec, like: Tensor, seed: int, box: Slices | None
) -> Tensor:
    """Draw a weight, or its part `box`. The values depend only on the seed and on its name."""
    whole = whole_box(like.shape)
    box = box or whole
    if name == "encoder.norm.weight" and arch.regularization and arch.head.tied:
        return torch.full(tuple(map(len, box)), TIED_HEAD_GAIN)
    if spec.constant is not None or not volume(box):
        return torch.full(tuple(map(len, box)), spec.constant or 0.0)
    seed_name = name
    if spec.seeded_as and arch.init == "zero_output":
        parent, _, key = name.rsplit(".", 2)
        seed_name = f"{parent}.{spec.seeded_as}.{key}"
    arch, name = _encoder_of(arch, name)
    std = _std(arch, spec, like)
    local_attention = init_local_attention.applies(arch)
    # Tokens must stand out beside the position signal, yet keep tied logits small.
    token_std = max(_embedding_std(arch), 0.8 * arch.embedding_size**-0.5)
    if local_attention and name == "embedding.tokens.weight":
        std = token_std
    if not std:
        return torch.zeros(tuple(map(len, box)))
    normal = partial(Tensor.normal_, mean=0, std=std)
    draw_part = partial(draw, normal, derive_seed(seed, seed_name), like.shape)
    if arch.embedding.patches and name == "embedding.patches.positions.weight":
        weight = draw_part(whole)
        _fill_2d_sinusoids(weight[1:], *arch.embedding.patches.grid, std)
        return weight[slices(box)]
    if local_attention and (rows := init_local_attention.rows_to_adjust(arch, name, box[0])):
        weight = draw_part((rows, *whole[1:]))
        init_local_attention.adjust_weight(arch, name, weight, token_std, spec.scale)
        return weight.narrow(0, box[0].start - rows.start, len(box[0]))[:, *slices(box[1:])]
    return draw_part(box)


def lr_scale(arch: Architecture, name: str, spec: ParamSpec, like: Tensor) -> float:
    """Return a parameter's multiple of the learning rate, which follows its initial size."""
    arch, _ = _encoder_of(arch, name)
    if spec.lr_scale is not None:
        return spec.lr_scale
    if spec.group == "embedding":
        return arch.vocab_lr_factor * _std(arch, spec, like) / USUAL_STD
    if spec.group == "head" and arch.init == "zero_output":
        return arch.vocab_lr_factor * ZERO_HEAD_LR_SCALE
    return spec.scale
