"""A new run's first weights. They do not depend on the layout, and come one tensor at a time."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pretrainer.hf.load import load_weights, open_weights
from pretrainer.hf.locate import Saved
from pretrainer.models.init import for_loaded, initial_weight
from pretrainer.models.placed import TABLE, Placed
from pretrainer.nn.config import Architecture
from pretrainer.parallel.grid import Grid
from pretrainer.parallel.parts import Part, slices


def _drawn(shape: Architecture, seed: int) -> Callable[[str, Part], Tensor]:
    def values(name: str, part: Part) -> Tensor:
        like = torch.empty(part.shape, device="meta")
        return initial_weight(shape, name, like, seed)[slices(part.box)]

    return values


def from_scratch(shape: Architecture, grid: Grid, precision: str, seed: int) -> Placed:
    placed = Placed.allocate(shape, grid, precision)
    placed.fill(_drawn(shape, seed))
    return placed


def from_base(
    base: Saved, shape: Architecture, grid: Grid, precision: str, seed: int, check: bool
) -> Placed:
    """One rank's logit `check` serves all."""
    base = base if check else replace(base, checked=True)
    if not grid.layout.split:
        model = load_weights(base, grid.device)
        return Placed(model.reconfigured(for_loaded(shape, model.weights()[TABLE]), seed), grid)
    outline, read = open_weights(base)
    shape = for_loaded(shape, read(TABLE).float())
    placed, heirs, drawn = (
        Placed.allocate(shape, grid, precision),
        outline.heirs(shape),
        _drawn(shape, seed),
    )
    placed.fill(lambda x, part: read(heirs[x])[slices(part.box)] if x in heirs else drawn(x, part))
    return placed
