"""A whole run, from the config to the exported model."""

import math
import shutil
from contextlib import ExitStack
from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.allocator import return_freed_memory
from pretrainer.core.console import Progress, duration, notice, quantity
from pretrainer.core.errors import PretrainerError
from pretrainer.core.storage import files_in, reaching
from pretrainer.hf.export import export_model
from pretrainer.hf.load import filled
from pretrainer.hf.locate import STAMP, describe_training, exported_step
from pretrainer.inference.prompts import answers
from pretrainer.models.model import Model
from pretrainer.parallel.device import pick_device, reproducible
from pretrainer.parallel.signals import stop_requests
from pretrainer.parallel.team import Team
from pretrainer.training import logs
from pretrainer.training.config import Config, LogConfig
from pretrainer.training.folder import RunFolder
from pretrainer.training.inputs import Inputs
from pretrainer.training.loop import Callback, diverged
from pretrainer.training.record import RunRecord
from pretrainer.training.report import write_report
from pretrainer.training.samples import samples
from pretrainer.training.saving import Saver, stored
from pretrainer.training.setup import Ready, set_up
from pretrainer.training.validation import Validator

LARGEST_SAMPLED = 5 * 10**7  # parameters of a split model that one rank puts together for samples


def _checkpoint_interval(ready: Ready) -> int:
    """A fifth of the run, but by estimate at least 20 seconds and at most 10 minutes."""
    config = ready.trainer.config
    if config.checkpoint.every != "auto":
        return config.checkpoint.every
    each = ready.hardware.seconds_for(ready.trainer.model.shape, ready.trainer.batches.work)
    per_step = each * config.train.batch_size + 0.005
    return math.ceil(min(max(config.train.steps / 5, 20 / per_step), 600 / per_step))


def _logs(
    ready: Ready, folder: RunFolder, progress: Progress, cleanup: ExitStack
) -> list[Callback]:
    config, state = ready.trainer.config, ready.trainer.state
    log = config.log if state.step < config.train.steps else LogConfig()
    return [
        logs.MetricsFile(folder.metrics, state.step, config.train.steps),
        logs.Terminal(progress, config.train.steps, state),
        *logs.open_trackers(log, folder.path, ready.record, state.step, cleanup),
    ]


def _fit(ready: Ready, inputs: Inputs, folder: RunFolder) -> dict[str, Any] | None:
    """Train, save and validate. Return the held-out metrics, unless a signal cut the run short."""
    trainer, config, team = ready.trainer, ready.trainer.config, ready.trainer.team
    start, steps = trainer.state.step, config.train.steps
    last = min(steps, config.train.stop_at or steps)
    background = ready.hardware.saves_in_background(config, trainer.model.shape)
    every = _checkpoint_interval(ready)
    saver = Saver(folder, ready.record, inputs.tokenizer, every, start, background)
    validator = Validator(trainer, inputs.held_out(trainer.batches.objective))
    progress = Progress("Training", steps, start)
    with ExitStack() as cleanup:
        trainer.callbacks = _logs(ready, folder, progress, cleanup) if team.leads else []
        trainer.callbacks = [*trainer.callbacks, validator, saver]
        with stop_requests() as signalled:

            def interrupted() -> bool:
                return team.add([signalled()]) != [0]

            try:
                with progress:
                    trainer.run(last, interrupted)
                if trainer.state.skips_in_a_row > 1:
                    raise diverged(trainer.state)
            except (PretrainerError, torch.OutOfMemoryError):
                saver.wait()  # the last good weights may still be on their way
                raise
            saver.save(trainer)
            if interrupted() and trainer.state.step < steps:
                return None
        metrics = validator.whole(trainer)
        if metrics and trainer.state.step == steps:
            for callback in trainer.callbacks:
                callback.on_validation(steps, metrics)
        return metrics


def _export(ready: Ready, inputs: Inputs, folder: RunFolder, valid: Any) -> list[dict[str, str]]:
    """Write `model/` unless it is there already, and return samples of its text."""
    trainer, state = ready.trainer, ready.trainer.state
    model, read, out = trainer.model, None, folder.path / "model"
    if trainer.grid.layout.split:  # its last checkpoint has all the pieces
        model = Model.outline(model.shape)
        read = model.checked(stored(folder.checkpoints.path(state.step), store.WEIGHTS))
    training = describe_training(ready.record.config, state.step, state.tokens)
    if (earlier := exported_step(folder.model)) != state.step:
        folder.set_model_aside(earlier)
        shutil.rmtree(out, ignore_errors=True)  # a copy whose upload was cut short
        export_model(model, inputs.tokenizer, out, training | {"valid": valid}, read=read)
        if folder.remote:
            folder.publish(*sorted(files_in(out).values(), key=lambda file: file.name == STAMP))
            shutil.rmtree(out)
    if read and model.size > LARGEST_SAMPLED:
        return []
    model = filled(model.shape, read, torch.device("cpu")) if read else model
    objective = trainer.batches.objective
    records = (inputs.held_out(objective) or inputs.records)[0]
    return samples(model, objective, records, answers(model.shape, training))


def _run(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    record: RunRecord | None,
    step: int,
    team: Team,
) -> dict[str, Any]:
    with team.patiently():
        ready = set_up(config, inputs, folder, record, step, team)
        if team.leads:
            folder.write(ready.record)
            with reaching(folder.home):
                folder.checkpoints.set_aside_after(step)
                folder.checkpoints.prune(config.checkpoint.keep)
    steps = ready.trainer.config.train.steps
    if step == steps:
        notice("This run is finished. To train on, add train.extend=true and a larger budget.")
    elif step:
        notice(f"Resuming from step {step}.")
    valid = _fit(ready, inputs, folder)
    state, finished = ready.trainer.state, ready.trainer.state.step == steps
    result = {
        "step": state.step,
        "steps": steps,
        "finished": finished,
        "interrupted": state.step < min(steps, config.train.stop_at or steps),
        "tokens": state.tokens,
        "seconds": state.seconds,
        "tokens_per_second": state.tokens / state.seconds if state.seconds else 0.0,
        "ranks": team.size,
        "resumed_from": step,
        "parameters": ready.trainer.placed.size,
        "skipped": inputs.summary()["skipped"] + ready.too_long["skipped"],
        "truncated": ready.too_long["truncated"],
        "valid": valid,
        "model": str(folder.model) if finished else None,
    }
    ready.trainer.optimizer.reset()  # its memory now serves the logit check
    return_freed_memory()
    with team.patiently():
        if team.leads:
            shown = _export(ready, inputs, folder, valid) if finished else []
            write_report(folder, ready.record, result, inputs.summary(), shown)
            folder.publish(folder.metrics, folder.path / "report.html")
    if valid and valid["loss"] > 1.2 * ready.trainer.batches.objective.guessing_loss(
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
    inputs: Inputs,
    folder: RunFolder,
    record: RunRecord | None,
    step: int,
    team: Team,
) -> dict[str, Any]:
    """Train in a claimed folder: from its checkpoint `step`, or anew if that is 0."""
    logs.require_trackers(config.log)
    with reproducible(pick_device(config.train.device, "train.device"), config.train.deterministic):
        try:
            return _run(config, inputs, folder, record, step, team)
        except (torch.OutOfMemoryError, MemoryError):
            raise PretrainerError(
                "The device ran out of memory. Lower train.micro_batch_size or set "
                "train.activation_checkpointing=true; neither changes the result."
            ) from None
