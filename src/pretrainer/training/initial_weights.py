"""A new run's first weights. They do not depend on the layout, and come one tensor at a time."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights, unused_pooler
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import WeightReader
from pretrainer.models.build import build_on_meta, inherited_weights, random_weights
from pretrainer.models.head_weights import HeadWeight
from pretrainer.models.init import for_loaded, initial_weight
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import TASK_HEADS
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import slices
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

ALIKE_ROWS = 0.05  # their distance, as a share of a typical row's distance from the mean


def _placed(arch: Architecture, read: WeightReader, mesh: Mesh, precision: str) -> ParallelModel:
    parallel_model = ParallelModel.allocate(arch, mesh, precision)
    parallel_model.fill(lambda name, part: read(name)[slices(part.box)])
    return parallel_model


def _scores_task(name: str, key: str) -> bool:
    own = HeadWeight.named(name)
    return own.head in TASK_HEADS and (own.part, own.key) == ("scorer", key)


def _fresh(arch: Architecture, seed: int, bias: np.ndarray | None) -> WeightReader:
    usual = random_weights(build_on_meta(arch), seed)

    def read(name: str) -> Tensor:
        values = usual(name)
        fits = bias is not None and bias.shape == values.shape and _scores_task(name, "bias")
        return torch.from_numpy(bias).to(values) if fits else values

    return read


def from_scratch(
    arch: Architecture, mesh: Mesh, precision: str, seed: int, bias: np.ndarray | None
) -> ParallelModel:
    return _placed(arch, _fresh(arch, seed, bias), mesh, precision)


def require_writable_end(base: PretrainedSource, arch: Architecture, tokenizer: Tokenizer) -> None:
    """Refuse to freeze the row of the token that ends a reply, if it was never trained.

    A base model often has chat tokens that its corpus never held. Their output rows are alike, so
    no change to the blocks can make the model choose one of them.
    """
    end = Chat(tokenizer).stop_id
    if arch.finetuning.trainable in ("all", "embeddings") or end >= (
        arch.finetuning.first_new_token or math.inf
    ):
        return
    old, read = open_weights(replace(base, checked=True))
    rows = next(
        x for x in map(read, reversed(old.vocab_parameters())) if min(x.shape) > 1 and x.ndim == 2
    )
    rows = rows[: tokenizer.size].float()
    nearest = torch.cdist(rows[end][None], rows)[0].topk(2, largest=False).values[1]
    if nearest < ALIKE_ROWS * (rows - rows.mean(0)).norm(dim=1).median():
        raise UserError(
            f"model.lora: {base.name} never learnt to write {tokenizer.token(end)}, which ends a "
            "reply, and its row would stay untrained. Add model.trainable=embeddings, or set "
            "objective.template=vicuna."
        )


def from_base(
    base: PretrainedSource,
    arch: Architecture,
    mesh: Mesh,
    precision: str,
    seed: int,
    bias: np.ndarray | None,
    check: bool,
) -> ParallelModel:
    """One rank's logit `check` serves all."""
    old, read = open_weights(base if check else replace(base, checked=True))
    if arch.modality == "text":
        arch = for_loaded(arch, read(old.vocab_parameters()[0]).float())
    else:  # their other tables may be of any size
        second = arch.second and arch.second.with_settings(init="normal")
        arch = arch.with_settings(init="normal", second=second)
    fresh = _fresh(arch, seed, bias)

    def lacking(name: str) -> Tensor:
        if _scores_task(name, "weight"):  # at a tuning rate, zeros would grow too slowly
            return initial_weight(arch.with_settings(init="normal"), name, fresh(name), seed)
        return fresh(name)

    usual = inherited_weights(old, read, arch, lacking)
    pooler = {} if arch.dual else unused_pooler(base)

    def with_pooler(name: str) -> Tensor:
        _, part, key = HeadWeight.named(name)
        return pooler[key] if part == "pooler" and key in pooler else usual(name)

    return _placed(arch, with_pooler, mesh, precision)
