"""A new run's first weights. They do not depend on the layout, and come one tensor at a time."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import Saved
from pretrainer.model_io.load.weights import open_weights, unused_pooler
from pretrainer.models.base import WeightReader
from pretrainer.models.build import drawn, inherited, outline
from pretrainer.models.head_weights import HeadWeight
from pretrainer.models.init import for_loaded, initial_weight
from pretrainer.models.parallelize import Placed
from pretrainer.nn.config import TASK_HEADS, Architecture
from pretrainer.parallel.mesh import Grid
from pretrainer.parallel.shard_spec import slices
from pretrainer.tokenization.chat import Chat
from pretrainer.tokenization.tokenizer import Tokenizer

ALIKE_ROWS = 0.05  # their distance, as a share of a typical row's distance from the mean


def _placed(shape: Architecture, read: WeightReader, grid: Grid, precision: str) -> Placed:
    placed = Placed.allocate(shape, grid, precision)
    placed.fill(lambda name, part: read(name)[slices(part.box)])
    return placed


def _scores_task(name: str, key: str) -> bool:
    own = HeadWeight.named(name)
    return own.head in TASK_HEADS and (own.part, own.key) == ("scorer", key)


def _fresh(shape: Architecture, seed: int, bias: np.ndarray | None) -> WeightReader:
    usual = drawn(outline(shape), seed)

    def read(name: str) -> Tensor:
        values = usual(name)
        fits = bias is not None and bias.shape == values.shape and _scores_task(name, "bias")
        return torch.from_numpy(bias).to(values) if fits else values

    return read


def from_scratch(
    shape: Architecture, grid: Grid, precision: str, seed: int, bias: np.ndarray | None
) -> Placed:
    return _placed(shape, _fresh(shape, seed, bias), grid, precision)


def require_writable_end(base: Saved, shape: Architecture, tokenizer: Tokenizer) -> None:
    """Refuse to freeze the row of the token that ends a reply, if it was never trained.

    A base model often has chat tokens that its corpus never held. Their output rows are alike, so
    no change to the blocks can make the model choose one of them.
    """
    end = Chat(tokenizer).stop_id
    if shape.trainable in ("all", "embeddings") or end >= (shape.first_new_token or math.inf):
        return
    old, read = open_weights(replace(base, checked=True))
    rows = next(x for x in map(read, reversed(old.tables())) if min(x.shape) > 1 and x.ndim == 2)
    rows = rows[: tokenizer.size].float()
    nearest = torch.cdist(rows[end][None], rows)[0].topk(2, largest=False).values[1]
    if nearest < ALIKE_ROWS * (rows - rows.mean(0)).norm(dim=1).median():
        raise UserError(
            f"model.lora: {base.name} never learnt to write {tokenizer.token(end)}, which ends a "
            "reply, and its row would stay untrained. Add model.trainable=embeddings, or set "
            "objective.template=vicuna."
        )


def from_base(
    base: Saved,
    shape: Architecture,
    grid: Grid,
    precision: str,
    seed: int,
    bias: np.ndarray | None,
    check: bool,
) -> Placed:
    """One rank's logit `check` serves all."""
    old, read = open_weights(base if check else replace(base, checked=True))
    if shape.reads == "text":
        shape = for_loaded(shape, read(old.tables()[0]).float())
    else:  # their other tables may be of any size
        second = shape.second and shape.second.replace(init="normal")
        shape = shape.replace(init="normal", second=second)
    fresh = _fresh(shape, seed, bias)

    def lacking(name: str) -> Tensor:
        if _scores_task(name, "weight"):  # at a tuning rate, zeros would grow too slowly
            return initial_weight(shape.replace(init="normal"), name, fresh(name), seed)
        return fresh(name)

    usual = inherited(old, read, shape, lacking)
    pooler = {} if shape.dual else unused_pooler(base)

    def with_pooler(name: str) -> Tensor:
        _, part, key = HeadWeight.named(name)
        return pooler[key] if part == "pooler" and key in pooler else usual(name)

    return _placed(shape, with_pooler, grid, precision)
