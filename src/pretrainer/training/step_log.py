"""Reads the queued steps' metrics from the device, and makes each step's line of metrics.jsonl."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pretrainer.models.costs import Workload, count_flops
from pretrainer.parallel.device import peak_memory, reset_peak_memory
from pretrainer.training.planning.hardware import peak_flops
from pretrainer.training.planning.lm_recipe import sampled_share
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.skipped_steps import SkippedSteps
from pretrainer.training.state import TrainerState


@dataclass(frozen=True)
class StepOutput:
    """What `train_step` leaves to be logged."""

    lr: float
    tokens: int
    data_wait_seconds: float
    metrics: dict[str, Tensor]  # still on the device


class StepLog:
    """Counts finished steps in the trainer's state, and passes each one's line to `on_step`."""

    def __init__(
        self,
        run: ResolvedRun,
        state: TrainerState,
        skipped_steps: SkippedSteps,
        device: torch.device,
        on_step: Callable[[dict[str, Any]], None],
    ) -> None:
        self._run = run
        self._state = state
        self._skipped_steps = skipped_steps
        self._device = device
        self._on_step = on_step
        self._peak_memory_bytes = 0  # on the rank that uses the most
        self._peak_tokens_per_second = math.inf  # in the current phase

    def reset_peak_memory(self) -> None:
        reset_peak_memory(self._device)
        self._peak_memory_bytes = 0

    def record_memory(self, *peaks: int) -> None:
        self._peak_memory_bytes = max(self._peak_memory_bytes, *peaks)

    def set_workload(self, work: Workload) -> None:
        """Measure the MFU of the following steps by this average example."""
        run = self._run
        if run.config.train.sampled_softmax is True:
            share = sampled_share(run.arch, run.batch_size * work.tokens)
            work = work._replace(scored=share * work.scored)
        flops = count_flops(run.arch, work, full_attention=True)
        total_peak = peak_flops(run.hardware)[0] * run.dims.world_size
        self._peak_tokens_per_second = total_peak * work.tokens / flops

    def write(self, outputs: Sequence[StepOutput], started: float) -> None:
        """Wait for the device, and log the steps queued since `started`, which share a timing."""
        state = self._state
        rows = [torch.stack(list(output.metrics.values())).tolist() for output in outputs]
        elapsed = time.perf_counter() - started
        seconds_before = state.seconds
        tokens_per_second = sum(output.tokens for output in outputs) / elapsed
        self.record_memory(peak_memory(self._device))
        for output, row in zip(outputs, rows, strict=True):
            values = dict(zip(output.metrics, row, strict=True))
            skip_fields = self._skipped_steps.record(values)
            state.step += 1
            state.tokens += output.tokens
            state.seconds += elapsed / len(outputs)
            line = {"step": state.step, "loss": None, "lr": output.lr, "tokens": state.tokens}
            for name, value in values.items():
                line[name] = value if math.isfinite(value) else None
            line |= {
                "seconds": round(state.seconds, 4),
                "tokens_per_second": round(tokens_per_second, 2),
                "mfu": float(f"{tokens_per_second / self._peak_tokens_per_second:.4g}"),
                "peak_memory_bytes": self._peak_memory_bytes,
                "data_wait_seconds": output.data_wait_seconds,
            }
            if (stage := self._run.timeline.phase(state.step).stage) is not None:
                line["stage"] = stage
            line |= skip_fields
            self._on_step(line)
            self._skipped_steps.announce(line)
        state.seconds = seconds_before + time.perf_counter() - started  # logging counts too
