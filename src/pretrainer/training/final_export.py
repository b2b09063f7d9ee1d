"""A run's `model/`: rehearsed before the first step, and written after the last."""

import shutil
from collections.abc import Mapping
from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.config import chosen
from pretrainer.core.storage import files_in
from pretrainer.evaluation.wer import lacking_error_rates
from pretrainer.inference.prompts import answers
from pretrainer.model_io.load.weights import with_adapters_merged
from pretrainer.model_io.save.export import export_model
from pretrainer.model_io.save.rehearsal import rehearse
from pretrainer.model_io.training_metadata import STAMP, describe_training, exported_step
from pretrainer.models.build import filled, outline
from pretrainer.objectives.common.multimodal import OnMedia
from pretrainer.parallel.device import DTYPES
from pretrainer.tasks.base import Task
from pretrainer.training.build import Ready
from pretrainer.training.callbacks.checkpointer import stored
from pretrainer.training.inputs.corpora import Inputs
from pretrainer.training.report.media_samples import media_samples
from pretrainer.training.report.samples import samples, task_samples
from pretrainer.training.run_dir.directory import RunFolder

MAX_SAMPLED = 5 * 10**7  # parameters of a split model that one rank puts together for samples


def _dtype(ready: Ready) -> torch.dtype:
    return DTYPES[chosen(ready.trainer.config.checkpoint.export_dtype, ready.inheritance.dtype)]


def rehearse_export(ready: Ready, inputs: Inputs) -> None:
    """Raise now what the export would raise after the last step."""
    trainer = ready.trainer
    if trainer.state.step < trainer.config.train.steps:
        training = describe_training(ready.record.config, 0, 0)
        shape, resumed = trainer.model.shape.merged, ready.record.checkpointed
        rehearse(shape, inputs.tokenizer, training, ready.inheritance, _dtype(ready), resumed)


def export_run(
    ready: Ready, inputs: Inputs, folder: RunFolder, kept: int, valid: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Write `model/` unless it is there already, and return samples. Speech gains error rates."""
    trainer, state = ready.trainer, ready.trainer.state
    shape, out = trainer.model.shape, folder.path / "model"
    weights: Mapping[str, torch.Tensor] = trainer.model.weights()
    if split := trainer.grid.layout.split:  # its checkpoint has all the pieces
        weights = stored(folder.checkpoints.path(kept), store.WEIGHTS)
    model, read = outline(shape.merged), with_adapters_merged(shape, weights)
    tokens = state.tokens if kept == state.step else state.best_tokens
    training = describe_training(ready.record.config, kept, tokens)
    training |= {"valid": valid, "last_step": state.step}
    earlier = exported_step(folder.model, "step")
    if (earlier, exported_step(folder.model, thorough=True)) != (kept, state.step):
        folder.set_model_aside(earlier)
        shutil.rmtree(out, ignore_errors=True)  # a copy whose upload was cut short
        export_model(
            model, inputs.tokenizer, out, training, _dtype(ready), read, base=ready.inheritance
        )
        if folder.remote:
            folder.publish(*sorted(files_in(out).values(), key=lambda file: file.name == STAMP))
            shutil.rmtree(out)
    if split and model.size > MAX_SAMPLED:
        return []
    model = filled(model.shape, read) if split else trainer.model
    objective = trainer.batches.objective
    held_out = inputs.held_out(objective)
    if valid:
        valid.update(lacking_error_rates(valid, model, objective, held_out))
    records = (held_out or inputs.records)[0]
    if isinstance(objective, OnMedia):
        return media_samples(model, objective, records)
    if isinstance(objective, Task):
        return task_samples(model, objective, records)
    return samples(model, objective, records, answers(model.shape, training))
