"""The training loop, for every objective."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.config import chosen
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError
from pretrainer.core.seeds import derive_seed
from pretrainer.data.config import MEDIA
from pretrainer.models.placed import Placed
from pretrainer.nn.linear import product
from pretrainer.objectives.base import mean_loss
from pretrainer.objectives.batches import Batches
from pretrainer.objectives.collate import Arrays
from pretrainer.optim.optimizer import Optimizer
from pretrainer.optim.schedules import multiplier
from pretrainer.parallel.device import autocast, seed_device, synchronize, to_device
from pretrainer.parallel.team import ALONE, Team
from pretrainer.training.adversarial import Adversary
from pretrainer.training.config import Config
from pretrainer.training.workers import Loader, auto_workers

MOST_SKIPS = 5  # updates in a row whose loss or gradient is not finite
MOST_TIMED = 200  # steps
GPU_RUNS_AHEAD = 8  # steps queued before the host waits to read their results


@dataclass
class State:
    """With the weights and the optimizer, all that a resume needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skips_in_a_row: int = 0
    first_step: int = 0  # where another tool's run was taken over
    judged_by: str = ""  # what the next five go by
    best_step: int = 0
    best_tokens: int = 0
    best_value: float | None = None
    best_loss: float = 0.0  # which decides a tie
    stale: int = 0  # validations since the last gain


class Callback:
    def on_step(self, line: dict[str, Any]) -> None:
        """Receive each step's metrics, in order; on a GPU, a few steps late."""

    def on_validation(self, step: int, metrics: dict[str, Any]) -> None:
        """Receive held-out metrics."""

    def wants_pause(self, step: int) -> bool:
        return False

    def on_pause(self, trainer: "Trainer") -> None:
        """Work on the trainer as it stands after a step. The clock is stopped."""


@dataclass(frozen=True)
class _Update:
    lr: float
    counts: Counter[str]
    values: dict[str, Tensor]  # still on the device


class Trainer:
    def __init__(
        self, config: Config, placed: Placed, batches: Batches, team: Team = ALONE
    ) -> None:
        self.config: Any = config  # resolved: no key is `auto`
        self.placed, self.model, self.grid = placed, placed.model.train(), placed.grid
        self.batches, self.team = batches, team
        precision, times = (
            config.train.precision,
            partial(product, backend=self.model.kernels.matmul),
        )
        self.optimizer = Optimizer(placed.trainables(), config.optim, precision, times, self.grid)
        self.state = State()
        self.callbacks: Sequence[Callback] = ()
        self.loader, self._pipeline = Loader(self._load), None
        attack = config.train.adversarial
        self._adversary = Adversary(placed, attack) if attack else None
        if self.grid.layout.pipeline > 1:
            from pretrainer.training.pipeline import Pipeline

            self._pipeline = Pipeline(placed, batches.objective, precision)

    def rate(self, step: int) -> float:
        return self.config.optim.lr * multiplier(self.config.optim, step, self.config.train.steps)

    def _load(self, step: int) -> list[Arrays]:
        fixed, grid = self.model.kernels.compile or self._pipeline is not None, self.grid
        size = self.config.train.micro_batch_size
        return self.batches.load(step, size, grid.data_rank, grid.layout.data, fixed)

    def _counts(self, parts: Sequence[Arrays]) -> Counter[str]:
        """Return the counts of the whole update, over all ranks."""
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(self.batches.objective.counts(part))
        totals = self.team.add([count * self.grid.scores for count in counts.values()])
        return Counter(dict(zip(counts, totals, strict=True)))

    def _accumulate(self, parts: list[Arrays], counts: Counter[str]) -> dict[str, Tensor]:
        train, objective, device = self.config.train, self.batches.objective, self.model.device
        batches, backward = (to_device(part, device) for part in parts), self.optimizer.backward
        if self._pipeline:
            return self._pipeline.step(list(batches), counts, self.optimizer.loss_scale)
        most = self.batches.micro_batches(train.micro_batch_size, self.grid.layout.data)
        short = self.grid.layout.sharded and len(parts) < most  # and the others need its shards
        idle = [to_device(parts[-1] | {"idle": np.ones(1, bool)}, device)] if short else []
        with autocast(device, train.precision):
            if objective.compares:  # all ranks take one step together
                return objective.step(self.model, [*batches, *idle], counts, backward)
            sums = objective.step(self.model, batches, counts, backward)
            if idle:
                objective.step(self.model, idle, counts, lambda loss: backward(loss * 0))
        return sums

    def gradient(self, step: int) -> tuple[dict[str, Tensor], Counter[str]]:
        """Accumulate the gradient of `step`, and return its sums and their counts."""
        train, grid, parts = self.config.train, self.grid, self.loader(step)
        counts = self._counts(parts)
        # Ranks that share the same examples and layers must drop the same units.
        own = (grid.data_rank, grid.stage) if grid.data_rank or grid.stage else ()
        seed_device(grid.device, derive_seed(train.seed, "dropout", step, *own))

        def once() -> dict[str, Tensor]:
            sums = self._accumulate(parts, counts)
            self.placed.collect_gradients()
            return sums

        sums = once()
        if self._adversary:
            self._adversary.add_gradient(once)
        totals = grid.total(torch.stack(list(sums.values())), grid.scores)
        return dict(zip(sums, totals, strict=True)), counts

    def update(self, step: int, lr: float) -> _Update:
        sums, counts = self.gradient(step)
        loss, scaled = mean_loss(sums, counts), self.optimizer.loss_scale > 1
        norm, skipped = self.optimizer.step(lr, loss)
        values = {name: total / max(counts[name], 1) for name, total in sums.items()}
        # An overflow that a smaller fp16 scale will cure is routine.
        failed = skipped * ~(scaled & loss.isfinite())
        values |= {"loss": loss, "grad_norm": norm, "skipped": skipped, "failed": failed}
        return _Update(lr, counts, values)

    def seconds_per_step(self, seconds: float) -> float:
        """Time real steps at a rate of zero for about `seconds`, leaving no trace of them."""
        times: list[float] = []
        with self._loading(MOST_TIMED):
            while len(times) < 3 or (sum(times[1:]) < seconds and len(times) < MOST_TIMED):
                started = time.perf_counter()
                self.update(len(times) + 1, 0.0)
                synchronize(self.model.device)
                times.append(self.team.gather(time.perf_counter() - started)[0])
        self.optimizer.reset()
        return median(times[1:])

    def run(self, last: int, interrupted: Callable[[], bool]) -> None:
        """Train until step `last`, or until `interrupted` says so, on all ranks alike."""
        with self._loading(last):
            self._run(last, interrupted)

    def _loading(self, last: int) -> AbstractContextManager[None]:
        usual = auto_workers(self.model.device.type, self.team.local_size)
        decodes = self.batches.objective.layout in MEDIA
        return self.loader.ahead(chosen(self.config.data.workers, usual * decodes), last)

    def _run(self, last: int, interrupted: Callable[[], bool]) -> None:
        ahead = 1 if self.model.device.type == "cpu" else GPU_RUNS_AHEAD
        while self.state.step < last and not interrupted():
            started, step = time.perf_counter(), self.state.step
            updates: list[_Update] = []
            pausing: list[Callback] = []
            while step < last and len(updates) < ahead and not pausing:
                step += 1
                updates.append(self.update(step, self.rate(step)))
                pausing = [callback for callback in self.callbacks if callback.wants_pause(step)]
                if interrupted():
                    break
            self._report(updates, started)
            for callback in pausing:
                callback.on_pause(self)

    def _report(self, updates: list[_Update], started: float) -> None:
        state = self.state
        rows = [torch.stack(list(update.values.values())).tolist() for update in updates]
        before, each = state.seconds, (time.perf_counter() - started) / len(updates)
        for update, row in zip(updates, rows, strict=True):
            values = dict(zip(update.values, row, strict=True))
            skipped, failed = values.pop("skipped"), values.pop("failed")
            state.step += 1
            state.tokens += update.counts["tokens"]
            state.seconds += each
            state.skips_in_a_row = state.skips_in_a_row + 1 if failed else 0
            line = {"step": state.step, "loss": None, "lr": update.lr, "tokens": state.tokens}
            line |= {
                name: value if math.isfinite(value) else None for name, value in values.items()
            }
            line |= {"seconds": round(state.seconds, 4)} | ({"skipped": True} if skipped else {})
            for callback in self.callbacks:
                callback.on_step(line)
            if failed:
                notice(f"Step {state.step}: the loss or its gradient is not finite; skipped.")
            if state.skips_in_a_row >= MOST_SKIPS:
                raise diverged(state)
        state.seconds = before + time.perf_counter() - started  # logging counts too


def diverged(state: State) -> PretrainerError:
    return PretrainerError(
        f"Training diverged: the loss or its gradient is not finite at step {state.step}. Earlier "
        "checkpoints are kept. Train again with a lower optim.lr, or with train.precision=fp32."
    )
