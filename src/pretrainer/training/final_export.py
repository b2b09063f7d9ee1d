"""A run's `model/`: rehearsed before the first step, and written after the last."""

import shutil
from collections.abc import Mapping
from typing import Any

import torch

from pretrainer.checkpoint import store
from pretrainer.core.config import value_or
from pretrainer.core.storage import files_in
from pretrainer.evaluation.wer import lacking_error_rates
from pretrainer.inference.prompts import answers
from pretrainer.model_io.load.weights import with_adapters_merged
from pretrainer.model_io.save.export import export_model
from pretrainer.model_io.save.rehearsal import rehearse
from pretrainer.model_io.training_metadata import METADATA_FILE, describe_training, exported_step
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.parallel.device import DTYPES
from pretrainer.tasks.base import Task
from pretrainer.training.build import Ready
from pretrainer.training.callbacks.checkpointer import stored
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.report.media_samples import media_samples
from pretrainer.training.report.samples import samples, task_samples
from pretrainer.training.run_dir.directory import RunDir

MAX_SAMPLED = 5 * 10**7  # parameters of a split model that one rank puts together for samples


def _dtype(ready: Ready) -> torch.dtype:
    return DTYPES[value_or(ready.trainer.config.checkpoint.export_dtype, ready.inheritance.dtype)]


def rehearse_export(ready: Ready, inputs: PreparedData) -> None:
    """Raise now what the export would raise after the last step."""
    trainer = ready.trainer
    if trainer.state.step < trainer.config.train.steps:
        training = describe_training(ready.record.config, 0, 0)
        arch, resumed = trainer.model.arch.merged, ready.record.checkpointed
        rehearse(arch, inputs.tokenizer, training, ready.inheritance, _dtype(ready), resumed)


def export_run(
    ready: Ready, inputs: PreparedData, folder: RunDir, kept: int, valid: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Write `model/` unless it is there already, and return samples. Speech gains error rates."""
    trainer, state = ready.trainer, ready.trainer.state
    arch, out = trainer.model.arch, folder.path / "model"
    weights: Mapping[str, torch.Tensor] = trainer.model.weights()
    if split := trainer.mesh.dims.split:  # its checkpoint has all the pieces
        weights = stored(folder.checkpoints.path(kept), store.WEIGHTS)
    model, read = build_on_meta(arch.merged), with_adapters_merged(arch, weights)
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
            folder.publish(
                *sorted(files_in(out).values(), key=lambda file: file.name == METADATA_FILE)
            )
            shutil.rmtree(out)
    if split and model.num_parameters > MAX_SAMPLED:
        return []
    model = build_with_weights(model.arch, read) if split else trainer.model
    objective = trainer.batches.objective
    held_out = inputs.held_out(objective)
    if valid:
        valid.update(lacking_error_rates(valid, model, objective, held_out))
    records = (held_out or inputs.records)[0]
    if isinstance(objective, MultimodalObjective):
        return media_samples(model, objective, records)
    if isinstance(objective, Task):
        return task_samples(model, objective, records)
    return samples(model, objective, records, answers(model.arch, training))
