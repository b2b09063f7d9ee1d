"""The training loop, for every objective."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError
from pretrainer.core.seeds import derive_seed
from pretrainer.data.sampling.collate import Arrays
from pretrainer.data.schemas import schema_of
from pretrainer.models.costs import count_flops
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.linear import raw_matmul
from pretrainer.objectives.base import mean_loss
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.optim.optimizer import Optimizer
from pretrainer.optim.schedules import multiplier
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import (
    autocast,
    peak_memory,
    reset_peak_memory,
    seed_device,
    synchronize,
    to_device,
)
from pretrainer.parallel.hangs import mark_blocks
from pretrainer.training.config import Config
from pretrainer.training.dataloader import Loader, auto_workers
from pretrainer.training.step.adversarial import Adversary
from pretrainer.training.step.load_balancing import Balancing

MAX_SKIPS = 5  # updates in a row whose loss or gradient is not finite
MAX_TIMED = 200  # steps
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

    def flush(self) -> None:
        """Write out whatever is buffered, since a checkpoint is about to be saved."""

    def should_sync(self, step: int) -> bool:
        return False

    def on_sync(self, trainer: "Trainer") -> None:
        """Work on the trainer as it stands after a step. The clock is stopped."""


@dataclass(frozen=True)
class StepInput:
    """This rank's micro-batches for one step, and what the ranks tell each other before it."""

    step: int
    micro_batches: list[Arrays]
    counts: Counter[str]  # of the whole step, over all ranks
    data_wait_seconds: float  # of the rank that waited longest
    stop: bool  # whether any rank has been asked to stop


@dataclass(frozen=True)
class _Update:
    lr: float
    counts: Counter[str]
    data_wait_seconds: float
    values: dict[str, Tensor]  # still on the device


class Trainer:
    def __init__(
        self,
        config: Config,
        parallel_model: ParallelModel,
        batches: BatchSampler,
        comm: Comm = SINGLE_PROCESS,
        peak_flops: float = math.inf,
    ) -> None:
        """`peak_flops` is the FLOP/s of all the ranks together, which MFU is a share of."""
        self.config: Any = config  # resolved: no key is `auto`
        self.parallel_model, self.model, self.mesh = (
            parallel_model,
            parallel_model.model.train(),
            parallel_model.mesh,
        )
        self.batches, self.comm = batches, comm
        precision, times = (
            config.train.precision,
            partial(raw_matmul, backend=self.model.kernels.matmul),
        )
        self.optimizer = Optimizer(
            parallel_model.trainables(), config.optim, precision, times, self.mesh
        )
        self.state = State()
        flops = count_flops(parallel_model.arch, batches.work, full_attention=True)
        self._peak_tokens_per_second = peak_flops * batches.work.tokens / flops
        self.peak_memory_bytes = 0  # of the fullest rank
        self.callbacks: Sequence[Callback] = ()
        self.loader, self._pipeline = Loader(self._load), None
        attack = config.train.adversarial
        self._adversary = Adversary(parallel_model, attack) if attack else None
        balancer = getattr(self.model, "balancer", None)
        self._balancing = Balancing(parallel_model, balancer) if balancer else None
        if self.mesh.dims.pp > 1:
            from pretrainer.training.step.pipeline import Pipeline

            self._pipeline = Pipeline(parallel_model, batches.objective, precision)
        elif self.mesh.dims.split:  # these ranks wait for each other in every block
            mark_blocks(self.model.blocks().values(), comm.mark_device)

    def lr(self, step: int) -> float:
        return self.config.optim.lr * multiplier(self.config.optim, step, self.config.train.steps)

    def _load(self, step: int) -> list[Arrays]:
        fixed, mesh = self.model.kernels.compile or self._pipeline is not None, self.mesh
        size = self.config.train.micro_batch_size
        return self.batches.load(step, size, mesh.dp_rank, mesh.dims.dp, fixed)

    def mfu(self, tokens_per_second: float) -> float:
        return tokens_per_second / self._peak_tokens_per_second

    def step_input(self, step: int, interrupted: Callable[[], bool] = lambda: False) -> StepInput:
        """Load a step, and exchange all that the hosts need of each other in one collective."""
        waited = self.loader.waited
        with record_function("load data"):
            parts = self.loader(step)
        microseconds = round((self.loader.waited - waited) * 1e6)
        counts = self.batches.counts(parts)
        own = [count if self.mesh.is_loss_rank else 0 for count in counts.values()]
        own += [int(interrupted()), microseconds, peak_memory(self.model.device)]
        *columns, stops, waits, peaks = zip(*self.comm.all_gather_ints(own), strict=True)
        self.peak_memory_bytes = max(self.peak_memory_bytes, *peaks)
        totals = Counter(dict(zip(counts, map(sum, columns), strict=True)))
        return StepInput(step, parts, totals, max(waits) / 1e6, any(stops))

    def _backward(self, tokens: int) -> AbstractContextManager[Callable[[Tensor], None]]:
        if self._balancing:
            return self._balancing.added_to(self.optimizer.backward, tokens)
        return nullcontext(self.optimizer.backward)

    def _accumulate(self, parts: list[Arrays], counts: Counter[str]) -> dict[str, Tensor]:
        train, objective, device = self.config.train, self.batches.objective, self.model.device
        batches = (to_device(part, device) for part in parts)
        if self._pipeline:
            return self._pipeline.step(list(batches), counts, self.optimizer.loss_scale)
        most = self.batches.micro_batches(train.micro_batch_size, self.mesh.dims.dp)
        short = self.mesh.dims.sharded and len(parts) < most  # and the others need its shards
        idle = [to_device(parts[-1] | {"idle": np.ones(1, bool)}, device)] if short else []
        with autocast(device, train.precision), self._backward(counts["tokens"]) as backward:
            if objective.is_contrastive:  # all ranks take one step together
                return objective.step(self.model, [*batches, *idle], counts, backward)
            sums = objective.step(self.model, batches, counts, backward)
            if idle:
                with self._balancing.paused() if self._balancing else nullcontext():
                    objective.step(self.model, idle, counts, lambda loss: backward(loss * 0))
        return sums

    def forward_backward(self, given: StepInput) -> dict[str, Tensor]:
        """Accumulate the gradient of a step, and return the objective's sums over all ranks."""
        train, mesh = self.config.train, self.mesh
        # Ranks that share the same examples and layers must drop the same units.
        own = (mesh.dp_rank, mesh.pp_rank) if mesh.dp_rank or mesh.pp_rank else ()
        seed_device(mesh.device, derive_seed(train.seed, "dropout", given.step, *own))

        def once() -> dict[str, Tensor]:
            with record_function("forward and backward"):
                sums = self._accumulate(given.micro_batches, given.counts)
            self.comm.mark_device()
            with record_function("all-reduce gradients"):
                self.parallel_model.collect_gradients()
            return sums

        sums = once()
        if self._adversary:
            self._adversary.add_gradient(once)
        totals = mesh.global_sum(torch.stack(list(sums.values())), mesh.is_loss_rank)
        return dict(zip(sums, totals, strict=True))

    def train_step(self, given: StepInput, lr: float) -> _Update:
        sums, counts = self.forward_backward(given), given.counts
        loss, scaled = mean_loss(sums, counts), self.optimizer.loss_scale > 1
        with record_function("optimizer"):
            norm, skipped = self.optimizer.step(lr, loss)
        self.comm.mark_device(finished_step=given.step)
        values = {name: total / max(counts[name], 1) for name, total in sums.items()}
        # An overflow that a smaller fp16 scale will cure is routine.
        failed = skipped * ~(scaled & loss.isfinite())
        values |= {"loss": loss, "grad_norm": norm, "skipped": skipped, "failed": failed}
        if self._balancing:
            speed = lr / self.config.optim.lr if lr else 0.0
            values |= self._balancing.finish_step(counts["tokens"], speed * (1 - skipped))
        return _Update(lr, counts, given.data_wait_seconds, values)

    def seconds_per_step(self, seconds: float) -> float:
        """Time real steps at a rate of zero for about `seconds`, leaving no trace of them."""
        times: list[float] = []
        with self._loading(MAX_TIMED):
            while len(times) < 3 or (sum(times[1:]) < seconds and len(times) < MAX_TIMED):
                started = time.perf_counter()
                self.train_step(self.step_input(len(times) + 1), 0.0)
                synchronize(self.model.device)
                times.append(self.comm.all_gather_object(time.perf_counter() - started)[0])
        self.optimizer.reset()
        return median(times[1:])

    def run(self, last: int, interrupted: Callable[[], bool]) -> None:
        """Train until step `last`, or until `interrupted` says so on any rank."""
        reset_peak_memory(self.model.device)
        self.peak_memory_bytes = 0
        with self._loading(last):
            self._run(last, interrupted)

    def _loading(self, last: int) -> AbstractContextManager[None]:
        decodes = schema_of(self.batches.objective.layout).is_media
        usual = auto_workers(self.model.device.type, self.comm.local_size, decodes)
        return self.loader.ahead(value_or(self.config.data.workers, usual), last)

    def _run(self, last: int, interrupted: Callable[[], bool]) -> None:
        ahead = 1 if self.model.device.type == "cpu" else GPU_RUNS_AHEAD
        stop = False
        while self.state.step < last and not stop:
            started, step = time.perf_counter(), self.state.step
            updates: list[_Update] = []
            pausing: list[Callback] = []
            while step < last and len(updates) < ahead and not pausing:
                step += 1
                with record_function(f"step {step}"):
                    given = self.step_input(step, interrupted)
                    if stop := given.stop:
                        break
                    updates.append(self.train_step(given, self.lr(step)))
                pausing = [callback for callback in self.callbacks if callback.should_sync(step)]
            if updates:
                self._report(updates, started)
            for callback in pausing:
                callback.on_sync(self)

    def _report(self, updates: list[_Update], started: float) -> None:
        """Wait for the device, and log the steps since `started`, which share their timing."""
        state = self.state
        rows = [torch.stack(list(update.values.values())).tolist() for update in updates]
        before, elapsed = state.seconds, time.perf_counter() - started
        speed = sum(update.counts["tokens"] for update in updates) / elapsed
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_memory(self.model.device))
        for update, row in zip(updates, rows, strict=True):
            values = dict(zip(update.values, row, strict=True))
            skipped, failed = values.pop("skipped"), values.pop("failed")
            state.step += 1
            state.tokens += update.counts["tokens"]
            state.seconds += elapsed / len(updates)
            state.skips_in_a_row = state.skips_in_a_row + 1 if failed else 0
            line = {"step": state.step, "loss": None, "lr": update.lr, "tokens": state.tokens}
            line |= {
                name: value if math.isfinite(value) else None for name, value in values.items()
            }
            line |= {
                "seconds": round(state.seconds, 4),
                "tokens_per_second": round(speed, 2),
                "mfu": float(f"{self.mfu(speed):.4g}"),
                "peak_memory_bytes": self.peak_memory_bytes,
                "data_wait_seconds": update.data_wait_seconds,
            }
            if skipped:
                line["skipped"] = True
            for callback in self.callbacks:
                callback.on_step(line)
            if failed:
                notice(f"Step {state.step}: the loss or its gradient is not finite; skipped.")
            if state.skips_in_a_row >= MAX_SKIPS:
                raise diverged(state)
        state.seconds = before + time.perf_counter() - started  # logging counts too


def diverged(state: State) -> PretrainerError:
    return PretrainerError(
        f"Training diverged: the loss or its gradient is not finite at step {state.step}. Earlier "
        "checkpoints are kept. Train again with a lower optim.lr, or with train.precision=fp32."
    )
