"""Searches one budget for the best model size and learning rate, in few trials.

The trials form a cross: sizes at one learning rate, and learning rates at one size. An arm grows
until its best trial has a worse one on both sides. The learning rates are `auto`'s for each size,
times a power of 2.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrainer.training.scaling_law.runs import Run, Runs
from pretrainer.training.scaling_law.stored import Optimum, format_flops

MAX_TRIALS = 20
MAX_DOUBLINGS = 6  # of the learning rate, up or down
# The sizes are compared again at a learning rate that lowers the loss by more than this share.
LR_GAIN_TO_MOVE = 0.01


class Cell(NamedTuple):
    size: int  # an index into `Runs.sizes`
    doublings: int  # of `auto`'s learning rate


def _parabola(xs: Sequence[float], losses: Sequence[float]) -> tuple[float, float] | None:
    """Return the vertex and the curvature of log(loss) over three points, the middle one lowest."""
    if not all(map(math.isfinite, losses)):
        return None
    curvature, slope, _ = np.polyfit(np.subtract(xs, xs[1]), np.log(losses), 2)
    if curvature < 1e-9:
        return xs[1], 0.0
    return float(xs[1] - slope / (2 * curvature)), float(curvature)


class BudgetSearch:
    """Asks for trials with `next_cells`, and takes their results in `losses`.

    What it asks for depends only on those, so a resumed ladder asks for the same trials again.
    """

    def __init__(self, runs: Runs, budget: float, start: Cell) -> None:
        self.budget = budget
        self.losses: dict[Cell, float] = {}  # infinite for a trial that failed
        self._runs = [runs.at(size, budget) for size in runs.sizes]
        long_enough = (run.steps >= runs.min_steps for run in self._runs)
        self._last_size = last = max(0, sum(long_enough) - 1)
        size = min(max(start.size, 1), last - 1) if last > 1 else 0
        self.center = Cell(size, int(np.clip(start.doublings, -MAX_DOUBLINGS, MAX_DOUBLINGS)))

    def run(self, cell: Cell) -> Run:
        return self._runs[cell.size].with_lr_times(2.0**cell.doublings)

    def name(self, cell: Cell) -> str:
        run = self.run(cell)
        return f"{format_flops(self.budget)}-{run.size}-lr{run.lr:g}"

    def _exists(self, cell: Cell) -> bool:
        return 0 <= cell.size <= self._last_size and abs(cell.doublings) <= MAX_DOUBLINGS

    def size_arm(self) -> list[Cell]:
        return sorted(cell for cell in self.losses if cell.doublings == self.center.doublings)

    def lr_arm(self) -> list[Cell]:
        return sorted(cell for cell in self.losses if cell.size == self.center.size)

    def _lowest(self, cells: Sequence[Cell]) -> Cell:
        """Return the cell with the lowest loss. In a tie, as if all failed, it is the center."""
        return min([self.center, *cells], key=lambda cell: self.losses.get(cell, math.inf))

    def _around_best_size(self) -> list[Cell]:
        size, doublings = self._lowest(self.size_arm())
        return [Cell(size + offset, doublings) for offset in (-1, 0, 1)]

    def _around_best_lr(self) -> list[Cell]:
        size, doublings = self._lowest(self.lr_arm())
        return [Cell(size, doublings + offset) for offset in (-1, 0, 1)]

    def next_cells(self) -> list[Cell]:
        """Return the trials to run next, which are none once the search is over."""
        while True:
            sizes, rates = self._around_best_size(), self._around_best_lr()
            wanted = [x for x in {*sizes, *rates} if self._exists(x) and x not in self.losses]
            if wanted:
                return sorted(wanted)[: MAX_TRIALS - len(self.losses)]
            if self.losses[rates[1]] >= (1 - LR_GAIN_TO_MOVE) * self.losses[self.center]:
                return []
            self.center = rates[1]

    @property
    def best(self) -> Cell:
        return self._lowest(sorted(self.losses))

    def _vertex(self, cells: Sequence[Cell], xs: Sequence[float]) -> tuple[float, float] | None:
        return _parabola(xs, [self.losses.get(cell, math.inf) for cell in cells])

    def optimum(self) -> Optimum | None:
        """Return the result of the search, or None if every trial has failed."""
        best = self.best
        if not math.isfinite(self.losses[best]):
            return None
        sizes, rates = self._around_best_size(), self._around_best_lr()
        log_size, curvature = math.log(self.run(sizes[1]).size.flops_per_token), None
        if all(map(self._exists, sizes)):
            log_sizes = [math.log(self.run(cell).size.flops_per_token) for cell in sizes]
            log_size, curvature = self._vertex(sizes, log_sizes) or (log_size, None)
        vertex = self._vertex(rates, [cell.doublings for cell in rates])
        doublings = vertex[0] if vertex else rates[1].doublings
        run = self.run(best)
        return Optimum(
            budget=self.budget,
            run=self.name(best),
            flops=run.flops,
            loss=self.losses[best],
            layers=run.size.arch.layers,
            width=run.size.arch.hidden_size,
            flops_per_token=math.exp(log_size),
            lr=self._runs[best.size].lr * 2**doublings,
            curvature=curvature,
        )
