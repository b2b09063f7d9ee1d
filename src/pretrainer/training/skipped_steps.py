"""Which steps a run skips, how each is logged, and when skipping shows that it has diverged."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.console import notice, warn
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.optim.spikes import BatchTraits, SpikeDetector
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.state import GO_BACK, TrainerState
from pretrainer.training.step.forward_backward import StepInput

MAX_NOT_FINITE = 5  # consecutive steps whose loss or gradient is not finite
MAX_LR_GROWTH = 2  # from one step to the next; a larger jump restarts the spike window
_SPIKES = {"loss_spike": ("loss", "loss"), "grad_norm_spike": ("grad_norm", "gradient norm")}


def mixture_imbalance(sampler: BatchSampler, step: int) -> float:
    """Return the share of a step's examples or tokens in which it differs from its mixture."""
    if len(sampler.sources) == 1:
        return 0.0
    examples = np.array([sampler.examples_per_source(step, step), sampler.shares(step)])
    lengths = [work.tokens for work in sampler.workloads(sampler.timeline.phase(step).seq_len)]
    distances = []
    for drawn, expected in (examples, examples * lengths):
        distances.append(np.abs(drawn / drawn.sum() - expected / expected.sum()).sum() / 2)
    # Ranks on different CPUs may round a sum differently, and must still get the same number.
    return round(float(max(distances)), 6)


class SkippedSteps:
    """Connects a run's `SpikeDetector` to its steps, its log and its state."""

    def __init__(
        self, run: ResolvedRun, sampler: BatchSampler, state: TrainerState, device: torch.device
    ) -> None:
        self._run = run
        self._sampler = sampler
        self._state = state
        self._detector = None
        if threshold := run.optim.spike_threshold:
            self._detector = SpikeDetector(threshold, device, state.spike_window)

    def spike_test(self, step_input: StepInput) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the `is_spike` of this step for `Optimizer.step`, or None if skipping is off."""
        if self._detector is None:
            return None
        run, step = self._run, step_input.step
        if step in run.timeline.starts or run.lr(step) > MAX_LR_GROWTH * run.lr(step - 1):
            self._detector.restart()
        # A loss with no targets in this batch is 0, and adds no noise.
        targets = [x for name, x in step_input.counts.items() if name.startswith("loss") and x]
        batch = BatchTraits(
            examples=run.timeline.phase(step).batch_size,
            targets=targets or [1],
            shuffled=run.config.data.shuffle,
            imbalance=mixture_imbalance(self._sampler, step),
        )
        return partial(self._detector.is_spike, batch)

    def flags(self, skipped: Tensor, scale_can_shrink: Tensor) -> dict[str, Tensor]:
        """Return what `record` needs of the step that was just taken, still on the device."""
        flags = {"skipped": skipped, "scale_can_shrink": skipped * scale_can_shrink}
        return flags | (self._detector.scores if self._detector else {})

    def record(self, values: dict[str, float]) -> dict[str, Any]:
        """Remove the `flags` from a step's values, count a skip, and return the fields to log."""
        skipped, scale_can_shrink = values.pop("skipped"), values.pop("scale_can_shrink")
        scores = {reason: values.pop(reason, 0.0) for reason in _SPIKES}
        has_shifted = values.pop("lasting_rise", 0.0)
        fields: dict[str, Any] = {}
        if skipped:
            fields["skipped"] = True
            if math.isfinite(values["loss"]) and math.isfinite(values["grad_norm"]):
                reason = max(scores, key=scores.__getitem__)
                fields |= {"skip_reason": reason, "spike_score": round(scores[reason], 3)}
            elif math.isfinite(values["loss"]) and scale_can_shrink:
                fields["skip_reason"] = "overflow"  # which is routine under fp16
            else:
                fields["skip_reason"] = "not_finite"
        if has_shifted:
            fields["lasting_rise"] = True
        state = self._state
        state.skipped_steps += int(skipped)
        is_failure = fields.get("skip_reason") == "not_finite"
        state.skips_in_a_row = state.skips_in_a_row + 1 if is_failure else 0
        return fields

    def announce(self, line: dict[str, Any]) -> None:
        """Say why a logged step was skipped, and raise if the run cannot go on."""
        step, reason = line["step"], line.get("skip_reason")
        if reason == "not_finite":
            notice(f"Step {step}: the loss or its gradient is not finite; skipped.")
        elif reason in _SPIKES:
            key, name = _SPIKES[reason]
            notice(
                f"Step {step}: the {name} spiked to {line[key]:.4g}; skipped. Its score is "
                f"{line['spike_score']:.3g}, and optim.spike_threshold is "
                f"{self._run.optim.spike_threshold:g}."
            )
        if line.get("lasting_rise"):
            warn(
                f"at step {step}, the loss or the gradient norm is still far above its earlier "
                "level, so training goes on from the new level. Unless the data changes here, "
                f"the run has diverged. {GO_BACK}"
            )
        if self._state.skips_in_a_row >= MAX_NOT_FINITE:
            raise self._state.divergence_error()

    def store_window(self) -> None:
        """Copy the window to the trainer's state. Every step so far must have been recorded."""
        self._state.spike_window = self._detector.state() if self._detector else {}
