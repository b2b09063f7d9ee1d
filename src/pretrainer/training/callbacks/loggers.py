"""Writes a run's metrics to metrics.jsonl, the terminal, TensorBoard and Weights & Biases."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress, notice, quantity
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import name_full_disk
from pretrainer.core.retries import is_transient, outage_error
from pretrainer.core.secrets import without_secrets
from pretrainer.training.callbacks.base import BuiltinCallback, Callback, RunContext
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.state import TrainerState
from pretrainer.training.trainer import Trainer
from pretrainer.training.validation_history import ValidationHistory, baseline_step


def _truncate_after(path: Path, keep: Callable[[dict[str, Any]], bool]) -> None:
    """Truncate the file after the last line to `keep`. Only the end of a long file is read."""
    with path.open("ab+") as file:
        size = file.seek(0, os.SEEK_END)
        span = 2**16
        while True:
            file.seek(start := max(0, size - span))
            lines = file.read().splitlines(keepends=True)
            end = size
            for line in reversed(lines[1:] if start else lines):
                try:
                    if line.endswith(b"\n") and keep(json.loads(line)):
                        file.truncate(end)
                        return
                except (ValueError, KeyError, TypeError):
                    pass
                end -= len(line)
            if not start:
                file.truncate(0)
                return
            span *= 8


def _prefixed(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: value for name, value in metrics.items()}


def _pooled(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return a validation's metrics without `sources` and `subset`."""
    return {name: value for name, value in metrics.items() if not isinstance(value, Mapping)}


class MetricsFile(Callback):
    """Appends to metrics.jsonl, after removing the lines past the step that the run resumes at."""

    def __init__(self, path: Path, step: int, validates_again: bool) -> None:
        """If the run `validates_again` at `step`, the validation lines of that step go too."""
        last_validated = step - 1 if validates_again else step
        _truncate_after(
            path, lambda line: line["step"] <= (step if "loss" in line else last_validated)
        )
        self._path = path

    def on_step(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        self._append(metrics)

    def on_validation(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        groups = {name: x for name, x in metrics.items() if isinstance(x, Mapping)}
        self._append({"step": step, **_prefixed(_pooled(metrics), "valid_"), **groups})

    def on_task_scores(self, run: RunContext, step: int, scores: Mapping[str, Any]) -> None:
        self._append({"step": step, "tasks": scores})

    def _append(self, line: Mapping[str, Any]) -> None:
        with name_full_disk(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")


def _format(value: float | None, spec: str) -> str:
    return "not finite" if value is None else format(value, spec)


def _format_floats(metrics: Mapping[str, Any]) -> str:
    floats = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in floats.items())


def _format_change(baseline: Mapping[str, Any] | None, source: str) -> str:
    """Say how a source's loss has changed since the run's first validation."""
    if baseline is None:
        return ""
    before, after = (baseline[when]["sources"][source]["loss"] for when in ("before", "after"))
    if before <= 0:
        return ""
    return f" (loss {after / before - 1:+.1%} since step {baseline['step']})"


class Terminal(BuiltinCallback):
    """Shows the progress bar and the validation metrics."""

    def __init__(self, steps: int, state: TrainerState, history: ValidationHistory) -> None:
        self._history = history
        self._progress = Progress("Training", steps, state.step)
        self._milestones = (state.step + 1, steps)
        self._steps = steps
        # The speed is averaged since this sample, which is replaced every 2 seconds.
        self._last_sample = state.tokens, state.seconds, time.monotonic()
        self._speed = 0.0

    def around_loop(self, trainer: Trainer) -> Progress:
        return self._progress

    def on_step(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        tokens, seconds, when = self._last_sample
        if (not self._speed or time.monotonic() - when > 2) and metrics["seconds"] > seconds:
            self._speed = (metrics["tokens"] - tokens) / (metrics["seconds"] - seconds)
            self._last_sample = metrics["tokens"], metrics["seconds"], time.monotonic()
        detail = (
            f"step {step}/{self._steps}  loss {_format(metrics['loss'], '.3f')}  "
            f"lr {metrics['lr']:.3g}  grad norm {_format(metrics['grad_norm'], '.3g')}  "
            f"{quantity(self._speed)} tokens/s"
        )
        self._progress.update(step, detail, milestone=step in self._milestones)

    def on_validation(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        notice(f"Validation at step {step}: {_format_floats(metrics)}")
        self._history.add(step, metrics)
        baseline = self._history.baseline(step)
        for name, scores in metrics.get("sources", {}).items():
            notice(f"  {name}: {_format_floats(scores)}{_format_change(baseline, name)}")

    def on_task_scores(self, run: RunContext, step: int, scores: Mapping[str, Any]) -> None:
        for label, metrics in scores.items():
            notice(f"Task {label} at step {step}: {_format_floats(metrics)}")


class _Tracker(BuiltinCallback):
    """An experiment tracker, which gets metrics under `train/`, `valid/` and `tasks/`."""

    def write(self, step: int, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def on_step(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {key: float(x) for key, x in metrics.items() if isinstance(x, int | float)}
        del numbers["step"]
        self.write(step, _prefixed(numbers, "train/"))

    def on_validation(self, run: RunContext, step: int, metrics: Mapping[str, Any]) -> None:
        values = _prefixed(_pooled(metrics), "valid/")
        for name, scores in metrics.get("sources", {}).items():
            values |= _prefixed(scores, f"valid/{name}/")
        self.write(step, values)

    def on_task_scores(self, run: RunContext, step: int, scores: Mapping[str, Any]) -> None:
        for label, metrics in scores.items():
            self.write(step, _prefixed(metrics, f"tasks/{label}/"))


class TensorBoard(_Tracker):
    def __init__(self, folder: Path, first_step: int, cleanup: ExitStack) -> None:
        """The events that an earlier attempt wrote from `first_step` on are hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)
        cleanup.callback(self._writer.close)

    def write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()


class WeightsAndBiases(_Tracker):
    def __init__(
        self, project: str, folder: Path, manifest: RunManifest, cleanup: ExitStack
    ) -> None:
        import wandb

        # W&B's metadata includes the command line, so it is turned off if that has a secret.
        has_secrets = any(without_secrets(argument) != argument for argument in sys.argv)
        try:
            self._run = wandb.init(
                project=project,
                id=manifest.id,
                name=folder.absolute().name,
                dir=str(folder),
                config=manifest.config,
                resume="allow",
                settings=wandb.Settings(x_disable_meta=True) if has_secrets else None,
            )
        except wandb.Error as error:
            if is_transient(error) or "timed out" in str(error).lower():
                raise outage_error("Weights & Biases", error) from None
            raise UserError(
                f"log.wandb: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        cleanup.callback(self._run.finish)
        self._run.define_metric("*", step_metric="step")  # W&B's counter cannot go back

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({"step": step, **values})


def open_loggers(
    run: ResolvedRun,
    state: TrainerState,
    run_dir: RunDir,
    manifest: RunManifest,
    cleanup: ExitStack,
) -> Iterator[Callback]:
    """Yield rank 0's loggers. A run that has no steps left opens no experiment tracker."""
    final_step = state.step if state.stops_early(run) else run.steps
    since = baseline_step(state, manifest)
    # No checkpoint follows the first validation or the final one, so a resume repeats them.
    at_baseline = state.step == since and bool(run.validation.every or run.config.validation.tasks)
    yield MetricsFile(run_dir.metrics, state.step, at_baseline or state.step >= final_step)
    yield Terminal(run.steps, state, ValidationHistory.read(run_dir.metrics, since))
    log = run.config.log
    if log.tensorboard and state.step < final_step:
        yield TensorBoard(run_dir.path, state.step if at_baseline else state.step + 1, cleanup)
    if log.wandb and state.step < final_step:
        yield WeightsAndBiases(log.wandb, run_dir.path, manifest, cleanup)
