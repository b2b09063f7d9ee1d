"""The training loop, which is the same for every objective."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.profiler import record_function

from pretrainer.core.errors import PretrainerError
from pretrainer.objectives.base import mean_loss
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import peak_memory, synchronize
from pretrainer.parallel.signals import stop_requests
from pretrainer.training.callbacks.base import BuiltinCallback, Callback, RunContext
from pretrainer.training.checkpointer import SAVE_TIMEOUT, Checkpointer
from pretrainer.training.dataloader import Loader
from pretrainer.training.garbage_collection import aligned_garbage_collection
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.report.banner import print_stage_start
from pretrainer.training.skipped_steps import SkippedSteps
from pretrainer.training.state import TrainerState
from pretrainer.training.step.forward_backward import ForwardBackward, StepInput
from pretrainer.training.step.load_balancing import finish_balancing
from pretrainer.training.step_log import StepLog, StepOutput
from pretrainer.training.validator import Validator

MAX_TIMED_STEPS = 200
GPU_QUEUED_STEPS = 8  # steps that are queued before the host waits to read their metrics


@dataclass(frozen=True)
class Outcome:
    """How `Trainer.fit` ended."""

    finished: bool  # the budget is spent, or early stopping has ended the run
    interrupted: bool = False  # a signal came before the last step
    metrics: dict[str, Any] | None = None  # on all of the validation data
    weights_step: int = 0  # the step whose weights a finished run's model now has


class Trainer:
    """Runs optimizer steps, and validates, saves and calls the callbacks between them.

    Only the trainer and its log change `state`, but the `validator` records the best step in it.
    Without a `validator` or a `checkpointer`, it only trains.
    """

    def __init__(
        self,
        run: ResolvedRun,
        sampler: BatchSampler,
        loader: Loader,
        forward_backward: ForwardBackward,
        optimizer: Optimizer,
        state: TrainerState,
        comm: Comm,
        callbacks: Sequence[Callback] = (),
        validator: Validator | None = None,
        checkpointer: Checkpointer | None = None,
    ) -> None:
        self.run = run
        self.sampler = sampler
        self.loader = loader
        self.forward_backward = forward_backward
        self.optimizer = optimizer
        self.state = state
        self.comm = comm
        self.callbacks = callbacks
        self.validator = validator
        self.checkpointer = checkpointer
        self.parallel_model = forward_backward.parallel_model
        self.model = self.parallel_model.model
        self.context = RunContext(self)
        self._builtins = [x for x in callbacks if isinstance(x, BuiltinCallback)]
        self._stop_requested = False
        device = self.model.device
        self._skipped_steps = SkippedSteps(run, sampler, state, device)
        self._log = StepLog(run, state, self._skipped_steps, device, self._on_step)

    def fit(self) -> Outcome:
        """Train to the last step, save and validate. After a signal, it only saves."""
        run, state, validator = self.run, self.state, self.validator
        with stop_requests() as signalled:
            try:
                for callback in self.callbacks:
                    callback.on_start(self.context)
                if validator:
                    validator.before_training(self)
                self.train_until(run.last_step, signalled)
                if state.skips_in_a_row > 1:
                    raise state.divergence_error()
            except (PretrainerError, OSError, MemoryError, torch.OutOfMemoryError):
                if self.checkpointer:
                    self.checkpointer.wait()  # the last good weights may still be being written
                raise
            self._save_checkpoint()
            any_signal = self.comm.all_reduce([signalled()]) != [0]
        finished = state.step == run.steps or state.stops_early(run)
        if any_signal and not finished:
            return Outcome(finished=False, interrupted=state.step < run.last_step)
        metrics = validator.after_training(self, finished) if validator else None
        if not finished:
            for builtin in self._builtins:
                builtin.on_pause(self)
            return Outcome(finished=False, metrics=metrics)
        step = self.checkpointer.restore_best(state) if self.checkpointer else state.step
        metrics = validator.final_metrics(self, step) if validator else None
        return Outcome(finished=True, metrics=metrics, weights_step=step)

    def train_until(self, last_step: int, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Train through `last_step`, or until any rank is interrupted or asked to stop."""
        self.forward_backward.release_graphs()  # a callback may have changed the model since
        self._log.reset_peak_memory()
        max_queued = 1 if self.model.device.type == "cpu" else GPU_QUEUED_STEPS
        with ExitStack() as stack:
            for builtin in self._builtins:
                stack.enter_context(builtin.around_loop(self))
            stack.enter_context(self.loader.ahead(self.run.workers, last_step))
            collect_garbage = stack.enter_context(aligned_garbage_collection(self.comm.size))
            outputs: list[StepOutput] = []
            started = time.perf_counter()
            first_step = self.state.step + 1
            for step in range(first_step, last_step + 1):
                stop = interrupted() or self._stop_requested or self.state.stops_early(self.run)
                with record_function(f"step {step}"):
                    step_input = self.step_input(step, stop)
                    if step_input.stop:
                        break
                    if step == first_step or step in self.run.timeline.starts:
                        self._enter_phase(step)
                    outputs.append(self.train_step(step_input, self.run.lr(step)))
                collect_garbage(step)
                if len(outputs) == max_queued or step == last_step or self._needs_sync(step):
                    self._log.write(outputs, started)
                    self._between_steps()
                    outputs = []
                    started = time.perf_counter()
            if outputs:
                self._log.write(outputs, started)
        self.forward_backward.release_graphs()

    def _enter_phase(self, step: int) -> None:
        """Prepare for the batch size and the length that hold from `step` on."""
        self._log.set_workload(self.sampler.workload_at(step))
        if step in self.run.timeline.starts[1:]:
            self.forward_backward.release_graphs()
            print_stage_start(step, self.sampler)

    def request_stop(self) -> None:
        self._stop_requested = True

    def step_input(self, step: int, stop: bool = False) -> StepInput:
        """Load this rank's micro-batches, and exchange all host-side values in one collective."""
        mesh = self.parallel_model.mesh
        waited = self.loader.seconds_waited
        with record_function("load data"):
            micro_batches = self.loader(step)
        microseconds = round((self.loader.seconds_waited - waited) * 1e6)
        counts = self.sampler.counts(micro_batches)
        local = [count if mesh.is_loss_rank else 0 for count in counts.values()]
        local += [int(stop), microseconds, peak_memory(self.model.device)]
        *columns, stops, waits, peaks = zip(*self.comm.all_gather_ints(local), strict=True)
        self._log.record_memory(*peaks)
        return StepInput(
            step=step,
            micro_batches=micro_batches,
            max_micro_batches=self.run.max_micro_batches(step),
            counts=Counter(dict(zip(counts, map(sum, columns), strict=True))),
            data_wait_seconds=max(waits) / 1e6,
            stop=any(stops),
        )

    def train_step(self, step_input: StepInput, lr: float) -> StepOutput:
        """Take one optimizer step, without making the host wait for the device."""
        step, counts = step_input.step, step_input.counts
        sums = self.forward_backward(step_input)
        loss = mean_loss(sums, counts)
        scale_can_shrink = self.optimizer.loss_scale > 1

        for callback in self.callbacks:
            callback.before_optimizer_step(self.context, step)
        with record_function("optimizer"):
            self.parallel_model.gradient_sync.reshard()  # a callback may have run the model
            is_spike = self._skipped_steps.spike_test(step_input)
            grad_norm, skipped = self.optimizer.step(lr, loss, is_spike)
        for callback in self.callbacks:
            callback.after_optimizer_step(self.context, step)
        self.comm.mark_device(finished_step=step)

        metrics = {name: total / max(counts[name], 1) for name, total in sums.items()}
        metrics |= {"loss": loss, "grad_norm": grad_norm}
        metrics |= self._skipped_steps.flags(skipped, scale_can_shrink)
        if self.model.balancer:
            speed = lr / self.run.optim.lr * (1 - skipped)
            metrics |= finish_balancing(self.parallel_model, counts["tokens"], speed)
        return StepOutput(lr, counts["tokens"], step_input.data_wait_seconds, metrics)

    def seconds_per_step(self, seconds: float) -> float:
        """Time real steps for about `seconds`. They leave no trace, as their learning rate is 0."""
        times: list[float] = []
        with self.loader.ahead(self.run.workers, MAX_TIMED_STEPS):
            while len(times) < 3 or (sum(times[1:]) < seconds and len(times) < MAX_TIMED_STEPS):
                started = time.perf_counter()
                self.train_step(self.step_input(len(times) + 1), 0.0)
                synchronize(self.model.device)
                # Every rank uses rank 0's clock, so that all take the same number of steps.
                times.append(self.comm.all_gather_object(time.perf_counter() - started)[0])
        self.optimizer.reset()
        return median(times[1:])

    def _on_step(self, line: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_step(self.context, self.state.step, line)

    def _needs_sync(self, step: int) -> bool:
        """Return whether something must see the model after `step`, before the next one starts."""
        if step + 1 in self.run.timeline.starts:  # steps that share a timing must be alike
            return True
        if self.validator and self.validator.is_due(step):
            return True
        if self.checkpointer and self.checkpointer.is_due(step):
            return True
        return any(builtin.should_sync(step) for builtin in self._builtins)

    def _between_steps(self) -> None:
        """Profile, validate and save, if they are due. The training clock is stopped."""
        run, state = self.run, self.state
        self._report_checkpoint(wait=False)
        for builtin in self._builtins:
            if builtin.should_sync(state.step):
                builtin.on_sync(self)
        # Validation comes before saving, since a run that resumes here does not validate again.
        if self.validator and self.validator.is_due(state.step):
            self.validator.between_steps(self)
        is_best = run.validation.keep_best and state.best_step == state.step
        is_due = self.checkpointer and self.checkpointer.is_due(state.step)
        # Weights that give no finite loss must not push a good checkpoint out.
        if (is_best or is_due) and not state.skips_in_a_row:
            self._save_checkpoint(background=run.background_save and state.step < run.last_step)

    def _save_checkpoint(self, background: bool = False) -> None:
        if self.checkpointer is None:
            return
        with self.comm.extend_timeout(SAVE_TIMEOUT):
            self._report_checkpoint(wait=True)
            for builtin in self._builtins:
                builtin.flush()
            self._skipped_steps.store_window()
            self.checkpointer.save(self.state, background)
            self._report_checkpoint(wait=False)

    def _report_checkpoint(self, wait: bool) -> None:
        """Tell the callbacks if a save has completed, or raise its error if it has failed."""
        if self.checkpointer and (wait or not self.checkpointer.is_writing):
            step = self.checkpointer.wait()
            if step is not None:
                for callback in self.callbacks:
                    callback.on_checkpoint(self.context, step, self.checkpointer.path(step))
