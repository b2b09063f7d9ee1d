"""Initialises a new run's weights. A rank draws or reads only its own slices of them."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights, unused_pooler
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import SliceReader, select_box
from pretrainer.models.build import build_on_meta, inherited_weights, random_weights
from pretrainer.models.head_weights import HeadWeight
from pretrainer.models.init import arch_for_pretrained_embeddings
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import TASK_HEADS
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import Slices
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

# An output row counts as untrained if its distance to another row is below this fraction of a
# typical row's distance from the mean.
UNTRAINED_DISTANCE = 0.05


def _build_sharded(
    arch: Architecture, read: SliceReader, mesh: Mesh, precision: str
) -> ParallelModel:
    parallel_model = ParallelModel.allocate(arch, mesh, precision)
    parallel_model.fill(lambda name, spec: read(name, spec.box))
    return parallel_model


def _is_task_scorer(name: str, key: str) -> bool:
    weight = HeadWeight.from_name(name)
    return weight.head in TASK_HEADS and (weight.part, weight.key) == ("scorer", key)


def _random_reader(arch: Architecture, seed: int, bias: np.ndarray | None) -> SliceReader:
    model = build_on_meta(arch)
    read_random = random_weights(model, seed)

    def read(name: str, box: Slices | None = None) -> Tensor:
        shape = model.get_parameter(name).shape
        if bias is not None and bias.shape == shape and _is_task_scorer(name, "bias"):
            return select_box(torch.from_numpy(bias).float(), box)
        return read_random(name, box)

    return read


def from_scratch(
    arch: Architecture,
    mesh: Mesh,
    precision: str,
    seed: int,
    bias: np.ndarray | None,
    fitted: Mapping[str, Tensor] | None = None,
) -> ParallelModel:
    """Build this rank's model with random weights, except for those that are `fitted` already.

    `bias` initialises a task's output layer.
    """
    read_random = _random_reader(arch, seed, bias)

    def read(name: str, box: Slices | None = None) -> Tensor:
        if fitted and name in fitted:
            return select_box(fitted[name], box)
        return read_random(name, box)

    return _build_sharded(arch, read, mesh, precision)


def require_trained_stop_token(
    base: PretrainedSource, arch: Architecture, tokenizer: Tokenizer
) -> None:
    """Raise if the token that ends a chat reply is untrained, and its output row would be frozen.

    A base model often has chat tokens that never occurred in its corpus. Their output rows are
    nearly equal, so no change to the blocks can make the model choose one of them.
    """
    stop_id = Chat(tokenizer).stop_id
    is_new_token = stop_id >= (arch.finetuning.first_new_token or math.inf)
    if arch.finetuning.trainable in ("all", "embeddings") or is_new_token:
        return
    base_model, read = open_weights(replace(base, checked=True))
    weights = map(read, reversed(base_model.vocab_parameters()))
    rows = next(weight for weight in weights if weight.ndim == 2 and min(weight.shape) > 1)
    rows = rows[: tokenizer.size].float()
    nearest = torch.cdist(rows[stop_id][None], rows)[0].topk(2, largest=False).values[1]
    if nearest < UNTRAINED_DISTANCE * (rows - rows.mean(0)).norm(dim=1).median():
        raise UserError(
            f"model.lora: {base.name} never learnt to write {tokenizer.id_to_token(stop_id)}, "
            "which ends a reply, and its row would stay untrained. Add model.trainable=embeddings, "
            "or set objective.template=vicuna."
        )


def _without_rounding(arch: Architecture, read: SliceReader) -> Architecture:
    """Keep in fp32 those frozen matrices that `read` does not give in `arch.frozen_dtype`."""
    if arch.frozen_dtype == "fp32":
        return arch
    weights = build_on_meta(arch.with_settings(fp32_matrices=())).weights()
    names = tuple(
        name
        for name, weight in weights.items()
        if weight.itemsize == 2 and read(name, (range(0),) * weight.ndim).dtype != weight.dtype
    )
    return arch.with_settings(fp32_matrices=names)


def from_pretrained(
    base: PretrainedSource,
    arch: Architecture,
    mesh: Mesh,
    precision: str,
    seed: int,
    bias: np.ndarray | None,
    comm: Comm,
) -> ParallelModel:
    """Load pretrained weights into this rank's model, and initialise any new head."""
    base_model, read = open_weights(base, comm)
    if arch.modality == "text":
        arch = arch_for_pretrained_embeddings(arch, base_model, read)
    else:  # the embeddings of an image or audio model may have any scale
        second = arch.second and arch.second.with_settings(init="normal")
        arch = arch.with_settings(init="normal", second=second)
    read_random = _random_reader(arch, seed, bias)

    def read_missing(name: str, box: Slices | None = None) -> Tensor:
        if _is_task_scorer(name, "weight"):  # zeros would grow too slowly when fine-tuning
            normal_model = build_on_meta(arch.with_settings(init="normal"))
            return random_weights(normal_model, seed)(name, box)
        return read_random(name, box)

    read_inherited = inherited_weights(base_model, read, arch, read_missing)
    pooler = {} if arch.dual else unused_pooler(base)

    def read_with_pooler(name: str, box: Slices | None = None) -> Tensor:
        _, part, key = HeadWeight.from_name(name)
        if part == "pooler" and key in pooler:
            return select_box(pooler[key], box)
        return read_inherited(name, box)

    arch = _without_rounding(arch, read_with_pooler)
    return _build_sharded(arch, read_with_pooler, mesh, precision)
