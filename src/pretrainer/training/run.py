"""A whole run, from the config to the exported model."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.allocator import return_freed_memory
from pretrainer.core.console import Progress, duration, notice, quantity
from pretrainer.core.errors import PretrainerError
from pretrainer.core.secrets import without_url_secrets
from pretrainer.core.storage import reaching
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import pick_device, reproducible
from pretrainer.parallel.signals import stop_requests
from pretrainer.training.build import Ready, set_up
from pretrainer.training.callbacks import loggers
from pretrainer.training.callbacks.checkpointer import Checkpointer, restore_weights
from pretrainer.training.callbacks.hub_uploader import HubUploader
from pretrainer.training.callbacks.profiler import Profiler
from pretrainer.training.callbacks.validator import Validator, figures
from pretrainer.training.config import Config, LogConfig
from pretrainer.training.final_export import export_run, rehearse_export
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.kernels import is_deterministic
from pretrainer.training.report.html import write_report
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.trainer import Callback, Trainer, diverged


def _checkpoint_interval(ready: Ready) -> int:
    """A fifth of the run, but by estimate at least 20 seconds and at most 10 minutes."""
    config = ready.trainer.config
    if config.checkpoint.every != "auto":
        return config.checkpoint.every
    each = ready.hardware.seconds_for(ready.trainer.model.arch, ready.trainer.batches.work)
    per_step = each * config.train.batch_size + 0.005
    return math.ceil(min(max(config.train.steps / 5, 20 / per_step), 600 / per_step))


def _logs(
    ready: Ready, folder: RunDir, progress: Progress, last: int, cleanup: ExitStack
) -> list[Callback]:
    """`last` is the step that the run ends at, as far as is known."""
    config, state = ready.trainer.config, ready.trainer.state
    log = config.log if state.step < last else LogConfig()
    return [
        loggers.MetricsFile(folder.metrics, state.step, last),
        loggers.Terminal(progress, config.train.steps, state),
        *loggers.open_trackers(log, folder.path, ready.record, state.step, cleanup),
    ]


@dataclass(frozen=True)
class _Outcome:
    finished: bool
    valid: dict[str, Any] | None = None
    kept: int = 0  # the step whose weights the trainer now has


def _take_the_best(trainer: Trainer, folder: RunDir) -> int:
    """Load the best step's weights if they are wanted, and return the step that is in place."""
    state = trainer.state
    if not trainer.config.checkpoint.keep_best or state.best_step in (0, state.step):
        return state.step
    if state.best_step not in trainer.comm.broadcast_object(folder.checkpoints.steps):
        notice(f"Warning: the best step, {state.best_step}, is not saved, so the last one is used.")
        return state.step
    store.verify(best := folder.checkpoints.path(state.best_step), trainer.comm, weights_only=True)
    notice(f"Keeping step {state.best_step}, whose {trainer.config.validation.metric} was best.")
    restore_weights(trainer, best)
    return state.best_step


def _fit(ready: Ready, inputs: PreparedData, folder: RunDir, uploader: HubUploader) -> _Outcome:
    """Train, save and validate. A run that a signal cuts short is not validated."""
    trainer, config, comm = ready.trainer, ready.trainer.config, ready.trainer.comm
    state, steps = trainer.state, config.train.steps
    background = ready.hardware.saves_in_background(config, trainer.model.arch)
    every, saved = _checkpoint_interval(ready), state.step * ready.record.checkpointed

    def write_companions(checkpoint: Path) -> None:
        inputs.tokenizer.save(checkpoint / store.TOKENIZER)
        ready.inheritance.save(checkpoint)

    saver = Checkpointer(
        folder, ready.record, write_companions, every, saved, background, uploader.saved
    )
    validator = Validator(trainer, inputs.held_out(trainer.batches.objective), saver.on_sync)
    profiler = Profiler(config, folder)
    progress = Progress("Training", steps, state.step)
    with ExitStack() as cleanup:
        cleanup.callback(uploader.finish, wait=False)
        last = state.step if validator.stopped else steps
        trainer.callbacks = _logs(ready, folder, progress, last, cleanup) if comm.is_main else []
        trainer.callbacks = [*trainer.callbacks, profiler, validator, saver]
        with stop_requests() as signalled:
            try:
                with progress, profiler.running(trainer):
                    last = min(steps, config.train.stop_at or steps)
                    trainer.run(last, lambda: signalled() or validator.stopped)
                if state.skips_in_a_row > 1:
                    raise diverged(state)
            except (PretrainerError, OSError, MemoryError, torch.OutOfMemoryError):
                saver.wait()  # the last good weights may still be on their way
                raise
            saver.save(trainer)
            finished = state.step == steps or validator.stopped
            interrupted = comm.all_reduce([signalled()]) != [0]
            if interrupted and not finished:
                return _Outcome(False)
        metrics = validator.whole(trainer, state.step)
        if not finished:
            with comm.extend_timeout():
                uploader.require_last_upload()
            return _Outcome(False, metrics)
        for callback in trainer.callbacks if metrics else ():
            callback.on_validation(state.step, figures(metrics or {}))
        kept = _take_the_best(trainer, folder)
        return _Outcome(True, validator.whole(trainer, kept), kept)


def _run(
    config: Config,
    inputs: PreparedData,
    folder: RunDir,
    record: RunManifest | None,
    step: int,
    comm: Comm,
) -> dict[str, Any]:
    with comm.extend_timeout():
        ready = set_up(config, inputs, folder, record, step, comm)
        uploader = HubUploader(ready.trainer.config, folder)
        if comm.is_main:
            rehearse_export(ready, inputs)
            uploader.rehearse(resumed=step > 0)
            folder.write(ready.record)
            with reaching(folder.home):
                folder.checkpoints.set_aside_after(step)
                folder.checkpoints.prune(config.checkpoint.keep, ready.trainer.state.best_step)
            if step and config.checkpoint.keep_weights:  # a kill may have come just before
                folder.keep_weights(step, replace=False)
    steps = ready.trainer.config.train.steps
    if step == steps:
        notice("This run is finished. To train on, add train.extend=true and a larger budget.")
    elif step:
        notice(f"Resuming from step {step}.")
    outcome = _fit(ready, inputs, folder, uploader)
    state, finished, valid = ready.trainer.state, outcome.finished, outcome.valid
    result = {
        "step": state.step,
        "steps": steps,
        "finished": finished,
        "stopped_early": finished and state.step < steps,
        "best_step": state.best_step or None,
        "interrupted": not finished and state.step < min(steps, config.train.stop_at or steps),
        "tokens": state.tokens,
        "seconds": state.seconds,
        "tokens_per_second": state.tokens / state.seconds if state.seconds else 0.0,
        "seconds_waiting_for_data": ready.trainer.loader.waited,
        "ranks": comm.size,
        "resumed_from": step or state.first_step,
        "parameters": ready.trainer.parallel_model.num_parameters,
        "skipped": inputs.summary()["skipped"] + ready.too_long["skipped"],
        "truncated": ready.too_long["truncated"],
        "valid": valid,
        "model": without_url_secrets(str(folder.model)) if finished else None,
    }
    ready.trainer.optimizer.reset()  # its memory now serves the logit check
    return_freed_memory()
    with comm.extend_timeout():
        if comm.is_main:
            shown = export_run(ready, inputs, folder, outcome.kept, valid) if finished else []
            write_report(folder, ready.record, result, inputs.summary(), shown)
            folder.publish_logs()
            folder.publish(folder.path / "report.html")
            result["url"] = uploader.push_model() if finished else None
    if valid and valid["loss"] > 1.2 * ready.trainer.batches.objective.uniform_loss(
        ready.trainer.model
    ):
        notice(
            "Warning: on held-out text the model is worse than guessing. Lower optim.lr or, if its "
            "training loss is low, the number of epochs."
        )
    if finished:
        notice(
            f"Trained on {quantity(state.tokens)} tokens in {duration(state.seconds)}. "
            f"The model is in {folder.model}, and its report in {folder.home / 'report.html'}"
        )
    else:
        without = " without train.stop_at" if state.step >= (config.train.stop_at or steps) else ""
        notice(f"Saved at step {state.step} of {steps}. The same command{without} resumes.")
    return result


def run(
    config: Config,
    inputs: PreparedData,
    folder: RunDir,
    record: RunManifest | None,
    step: int,
    comm: Comm,
) -> dict[str, Any]:
    """Train in a claimed folder: from its checkpoint `step`, or anew if that is 0."""
    loggers.require_trackers(config.log)
    device = pick_device(config.train.device, "train.device")
    with reproducible(device, is_deterministic(config, device, record)):
        try:
            return _run(config, inputs, folder, record, step, comm)
        except (torch.OutOfMemoryError, MemoryError):
            raise PretrainerError(
                "The device ran out of memory. Lower train.micro_batch_size or set "
                "train.activation_checkpointing=true; neither changes the result."
            ) from None
