"""Time and profile the steps of any training loop that uses `torch.optim.AdamW`.

Every side of a comparison is measured by this one class, from a hook on the optimizer.
"""

import math
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.autograd import DeviceType
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

from qualification.worker import Job

WARMUP_STEPS = 3
TIMED_STEPS = 8  # Pretrainer waits for the GPU once in 8 steps, so this includes one such wait
MAX_NAME_CHARACTERS = 160
ATTENTION = re.compile("flash|fmha|sdpa|attention|attend", re.IGNORECASE)
# Inductor names the kernels around attention after it too.
ELEMENTWISE = re.compile("triton_(poi|red|per)_")


class _Finished(BaseException):
    """Ends a loop at once, so that it does not save its model. No `except Exception` stops it."""


class StepTimer:
    """Lets a loop warm up, times some steps, profiles one more, and then ends the loop.

    On a GPU, the ends of steps are marked with CUDA events, so the timed steps overlap with the
    host's work as they do in a long run. A step includes loading, clipping and logging.
    """

    def __init__(
        self,
        job: Job,
        tokens_per_step: int,
        flops_per_token: int,
        warmup_steps: int = WARMUP_STEPS,
        timed_steps: int = TIMED_STEPS,
        with_profile: bool = True,
    ) -> None:
        self.job = job
        self.tokens_per_step = tokens_per_step
        self.flops_per_token = flops_per_token
        self.warmup_steps = warmup_steps
        self.timed_steps = timed_steps
        self.with_profile = with_profile
        self._on_gpu = job.device == "cuda"
        self._steps = 0
        self._marks: list[Any] = []
        self._peaks: dict[str, int] = {}
        self._graphs_before = 0
        self._profiler: profile | None = None

    def run(self, train: Callable[[], object]) -> None:
        """Call `train`, which must go on for more steps than are measured."""
        with register_optimizer_step_post_hook(self._after_step), suppress(_Finished):
            train()
            raise RuntimeError(f"Training ended after only {self._steps} steps of AdamW.")

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not isinstance(optimizer, torch.optim.AdamW):  # Muon takes its step beside AdamW's
            return
        self._steps += 1
        if self._profiler is not None:
            self._record_profile(self._profiler)
            raise _Finished
        if self._steps == self.warmup_steps:
            self._end_warmup()
            if not self.timed_steps:
                raise _Finished
        if self._steps >= self.warmup_steps:
            self._mark()
            self._note_peak_memory()
        if self._steps == self.warmup_steps + self.timed_steps:
            self._record_speed(optimizer)
            if not self.with_profile:
                raise _Finished
            activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
            self._profiler = profile(activities=[activity])
            self._profiler.start()

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _mark(self) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())

    def _end_warmup(self) -> None:
        if self._on_gpu:  # leave out what compiling and any trial step have allocated
            torch.cuda.reset_peak_memory_stats()
        self._graphs_before = counters["stats"]["unique_graphs"]
        self.job.record(
            startup_seconds=round(self.job.elapsed, 1),
            compiled_graphs=self._graphs_before,
            compile_cache_misses=counters["inductor"]["fxgraph_cache_miss"],
        )

    def _note_peak_memory(self) -> None:
        """Read the peaks after every step, since a loop may reset PyTorch's counters itself."""
        if self._on_gpu:
            peaks = {
                "peak_memory_bytes": torch.cuda.max_memory_allocated(),
                "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
            }
        else:
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peaks = {"peak_memory_bytes": resident * (1 if sys.platform == "darwin" else 1024)}
        for key, value in peaks.items():
            self._peaks[key] = max(value, self._peaks.get(key, 0))

    def _record_speed(self, optimizer: torch.optim.Optimizer) -> None:
        self._synchronize()
        if self._on_gpu:
            seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]
        else:
            seconds = [end - start for start, end in pairwise(self._marks)]
        tokens_per_second = self.tokens_per_step * len(seconds) / sum(seconds)
        peak_flops = self.job.facts["peak_teraflops"] * 1e12
        self.job.record(
            tokens_per_second=tokens_per_second,
            mfu=tokens_per_second * self.flops_per_token / peak_flops,
            flops_per_token=self.flops_per_token,
            step_seconds=[round(value, 5) for value in seconds],
            **self._peaks,
        )
        if counters["stats"]["unique_graphs"] != self._graphs_before:
            raise RuntimeError("A timed step was compiling, so its time is not a step's.")
        if getattr(optimizer, "found_inf", 0):
            raise RuntimeError("The gradient is not finite, so the optimizer skipped its work.")

    def _record_profile(self, profiler: profile) -> None:
        self._synchronize()
        profiler.stop()
        microseconds: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in profiler.events():
            if event.is_user_annotation:  # a range that spans kernels
                continue
            if not self._on_gpu:
                microseconds[event.name] += event.self_cpu_time_total
            elif event.device_type == DeviceType.CUDA:
                microseconds[event.name] += event.time_range.elapsed_us()
            calls[event.name] += 1
        kernels = [
            {"name": name[:MAX_NAME_CHARACTERS], "ms": round(total / 1000, 3), "calls": calls[name]}
            for name, total in microseconds.most_common()
        ]
        attention = [
            kernel
            for kernel, (name, _) in zip(kernels, microseconds.most_common(), strict=True)
            if ATTENTION.search(name) and not ELEMENTWISE.match(name)
        ]
        self.job.record(
            kernel_ms=round(microseconds.total() / 1000, 3),
            top_kernels=kernels[:25],
            attention_kernels=attention[:6],
        )


def record_losses(job: Job, losses: Sequence[float | None]) -> None:
    """Record the losses of the first steps, which show that every side does the same work."""
    if not losses or not all(loss is not None and math.isfinite(loss) for loss in losses):
        raise RuntimeError(f"Training did not give finite losses: {losses}")
    job.record(losses=[round(loss, 4) for loss in losses])


def fill_compile_cache(job: Job, train: Callable[[], object]) -> None:
    """Take one untimed step, so that a later case finds its graphs in the compiler's cache."""
    from torch._inductor import config

    # Other cases share the GPU now. Keep the compiled kernels, but not which were timed fastest.
    config.autotune_local_cache = False
    StepTimer(job, tokens_per_step=0, flops_per_token=0, warmup_steps=1, timed_steps=0).run(train)
