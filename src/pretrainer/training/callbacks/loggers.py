"""Where a run's metrics go: metrics.jsonl, the terminal, TensorBoard and Weights & Biases."""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress, notice, quantity
from pretrainer.core.errors import UserError, first_line, missing_extra
from pretrainer.core.files import writing
from pretrainer.core.retries import is_passing, outage
from pretrainer.core.secrets import without_secrets
from pretrainer.training.config import LogConfig
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.trainer import Callback, State


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue


def _cut_after(path: Path, keeps: Callable[[dict[str, Any]], bool]) -> None:
    """Cut after the last line to keep, searching from the end so that length costs nothing."""
    with path.open("ab+") as file:
        size, span = file.seek(0, os.SEEK_END), 2**16
        while True:
            file.seek(start := max(0, size - span))
            end, lines = size, file.read().splitlines(keepends=True)
            for line in reversed(lines[1:] if start else lines):
                try:
                    if line.endswith(b"\n") and keeps(json.loads(line)):
                        file.truncate(end)
                        return
                except (ValueError, KeyError, TypeError):
                    pass
                end -= len(line)
            if not start:
                file.truncate(0)
                return
            span *= 8


def _held_out(metrics: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: value for name, value in metrics.items()}


class MetricsFile(Callback):
    def __init__(self, path: Path, step: int, steps: int) -> None:
        # The last validation comes after the last checkpoint, so it is about to be repeated.
        _cut_after(path, lambda x: x["step"] <= step and ("loss" in x or x["step"] < steps))
        self._path = path

    def on_step(self, line: dict[str, Any]) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def on_validation(self, step: int, metrics: dict[str, Any]) -> None:
        self.on_step({"step": step, **_held_out(metrics, "valid_")})


def describe_metrics(metrics: dict[str, Any]) -> str:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in numbers.items())


def _shown(value: float | None, spec: str) -> str:
    return "not finite" if value is None else format(value, spec)


class Terminal(Callback):
    def __init__(self, progress: Progress, steps: int, state: State) -> None:
        self._progress, self._steps = progress, steps
        self._first = state.step + 1
        self._mark = state.tokens, state.seconds, time.monotonic()
        self._speed = 0.0

    def on_step(self, line: dict[str, Any]) -> None:
        tokens, seconds, when = self._mark
        if (not self._speed or time.monotonic() - when > 2) and line["seconds"] > seconds:
            self._speed = (line["tokens"] - tokens) / (line["seconds"] - seconds)
            self._mark = line["tokens"], line["seconds"], time.monotonic()
        step = line["step"]
        loss, norm = _shown(line["loss"], ".3f"), _shown(line["grad_norm"], ".3g")
        detail = (
            f"step {step}/{self._steps}  loss {loss}  lr {line['lr']:.3g}  grad norm {norm}  "
            f"{quantity(self._speed)} tokens/s"
        )
        self._progress.update(step, detail, milestone=step in (self._first, self._steps))

    def on_validation(self, step: int, metrics: dict[str, Any]) -> None:
        notice(f"Held out at step {step}: {describe_metrics(metrics)}")


class _Tracker(Callback):
    def write(self, step: int, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def on_step(self, line: dict[str, Any]) -> None:
        numbers = {name: value for name, value in line.items() if value is not None}
        self.write(numbers.pop("step"), _held_out(numbers, "train/"))

    def on_validation(self, step: int, metrics: dict[str, Any]) -> None:
        self.write(step, _held_out(metrics, "valid/"))


class TensorBoard(_Tracker):
    def __init__(self, folder: Path, step: int, cleanup: ExitStack) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        cleanup.callback(self._writer.close)

    def write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()


class WeightsAndBiases(_Tracker):
    def __init__(self, project: str, folder: Path, record: RunManifest, cleanup: ExitStack) -> None:
        import wandb

        # W&B's metadata holds the command line.
        has_secrets = any(without_secrets(word) != word for word in sys.argv)
        try:
            self._run = wandb.init(
                project=project,
                id=record.id,
                name=folder.absolute().name,
                dir=str(folder),
                config=record.config,
                resume="allow",
                settings=wandb.Settings(x_disable_meta=True) if has_secrets else None,
            )
        except wandb.Error as error:
            if is_passing(error) or "timed out" in str(error).lower():
                raise outage("Weights & Biases", error) from None
            raise UserError(
                f"log.wandb: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        cleanup.callback(self._run.finish)
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({"step": step, **values})


def require_trackers(log: LogConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(log, name) and importlib.util.find_spec(name) is None:
            raise missing_extra(f"log.{name}", name)


def open_trackers(
    log: LogConfig, folder: Path, record: RunManifest, step: int, cleanup: ExitStack
) -> Iterator[Callback]:
    if log.tensorboard:
        yield TensorBoard(folder, step, cleanup)
    if log.wandb:
        yield WeightsAndBiases(log.wandb, folder, record, cleanup)
