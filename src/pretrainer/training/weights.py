"""A new run's first weights. They do not depend on the layout, and come one tensor at a time."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pretrainer.hf.load import open_weights, unused_pooler
from pretrainer.hf.locate import Saved
from pretrainer.models.base import Reader
from pretrainer.models.build import drawn, inherited, outline
from pretrainer.models.init import for_loaded, initial_weight
from pretrainer.models.placed import Placed
from pretrainer.nn.config import Architecture
from pretrainer.parallel.grid import Grid
from pretrainer.parallel.parts import slices

Biases = Mapping[str, np.ndarray]

_POOLER = re.compile(r"heads\.(sp|cls|choice|cls\.tasks\.\d+)\.dense\.(weight|bias)")
_SCORER = re.compile(r"heads\.(cls|choice|tag|span|cls\.tasks\.\d+)\.output\.weight")


def _placed(shape: Architecture, read: Reader, grid: Grid, precision: str) -> Placed:
    placed = Placed.allocate(shape, grid, precision)
    placed.fill(lambda name, part: read(name)[slices(part.box)])
    return placed


def _fresh(shape: Architecture, seed: int, biases: Biases) -> Reader:
    usual = drawn(outline(shape), seed)

    def read(name: str) -> Tensor:
        values = usual(name)
        fits = name in biases and biases[name].shape == values.shape
        return torch.from_numpy(biases[name]).to(values) if fits else values

    return read


def from_scratch(
    shape: Architecture, grid: Grid, precision: str, seed: int, biases: Biases
) -> Placed:
    return _placed(shape, _fresh(shape, seed, biases), grid, precision)


def from_base(
    base: Saved,
    shape: Architecture,
    grid: Grid,
    precision: str,
    seed: int,
    biases: Biases,
    check: bool,
) -> Placed:
    """One rank's logit `check` serves all."""
    old, read = open_weights(base if check else replace(base, checked=True))
    if shape.reads == "text":
        shape = for_loaded(shape, read(old.tables()[0]).float())
    else:  # their other tables may be of any size
        second = shape.second and shape.second.replace(init="normal")
        shape = shape.replace(init="normal", second=second)
    fresh = _fresh(shape, seed, biases)

    def lacking(name: str) -> Tensor:
        if _SCORER.fullmatch(name):  # at a tuning rate, zeros would grow too slowly
            return initial_weight(shape.replace(init="normal"), name, fresh(name), seed)
        return fresh(name)

    usual = inherited(old, read, shape, lacking)
    pooler = {} if shape.dual else unused_pooler(base)

    def with_pooler(name: str) -> Tensor:
        part = _POOLER.fullmatch(name)
        return pooler[part[2]] if part and part[2] in pooler else usual(name)

    return _placed(shape, with_pooler, grid, precision)
