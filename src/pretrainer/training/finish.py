"""What follows the last step: the export, the report, the upload and the run's result."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.core.allocator import return_freed_memory
from pretrainer.core.console import duration, notice, quantity, warn
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.wer import with_error_rates
from pretrainer.inference.prompts import is_answering_model
from pretrainer.model_io.load.weights import with_adapters_merged
from pretrainer.model_io.training_metadata import describe_training
from pretrainer.models.base import ModelBase, WeightReader
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.costs import parameter_counts
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.tasks.base import Task
from pretrainer.tasks.data.dataset import TaskDataset
from pretrainer.training.branch.summary import parent_summary
from pretrainer.training.build import Components
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.callbacks.hub_uploader import push_model
from pretrainer.training.checkpointer import open_shards
from pretrainer.training.final_export import export_run
from pretrainer.training.report.html import write_report
from pretrainer.training.report.media_samples import media_samples
from pretrainer.training.report.samples import task_samples, text_samples
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.trainer import Outcome, Trainer
from pretrainer.training.validation_history import ValidationHistory, baseline_step

MAX_GATHERED_PARAMETERS = 5 * 10**7  # of a sharded model that rank 0 reassembles for samples


def _exports(trainer: Trainer, outcome: Outcome) -> bool:
    return outcome.finished and trainer.run.config.checkpoint.export


def _summarize(
    trainer: Trainer,
    outcome: Outcome,
    components: Components,
    run_dir: RunDir,
    manifest: RunManifest,
) -> dict[str, Any]:
    """Return the result that `pretrainer.train` returns and `--json` prints."""
    state, since = trainer.state, baseline_step(trainer.state, manifest)
    baseline = trainer.comm.broadcast_object(
        lambda: ValidationHistory.read(run_dir.metrics, since).baseline(outcome.weights_step)
    )
    return {
        "step": state.step,
        "steps": trainer.run.steps,
        "finished": outcome.finished,
        "stopped_early": outcome.finished and state.step < trainer.run.steps,
        "best_step": state.best_step or None,
        "interrupted": outcome.interrupted,
        "skipped_steps": state.skipped_steps,
        "tokens": state.tokens,
        "seconds": state.seconds,
        "tokens_per_second": state.tokens / state.seconds if state.seconds else 0.0,
        "seconds_waiting_for_data": trainer.loader.seconds_waited,
        "ranks": trainer.comm.size,
        "resumed_from": components.resumed_from,
        "parent": parent_summary(manifest),
        **parameter_counts(trainer.run.arch, trainer.parallel_model.num_parameters),
        "skipped": components.data.summary()["skipped"] + components.too_long["skipped"],
        "truncated": components.too_long["truncated"],
        "valid": outcome.metrics,
        "baseline": baseline,
        "tasks": trainer.validator.task_scores if trainer.validator else None,
        "model": without_url_secrets(str(run_dir.model)) if _exports(trainer, outcome) else None,
    }


def _final_weights(trainer: Trainer, step: int, run_dir: RunDir) -> WeightReader:
    """Return a reader of the model's whole weights, with any LoRA adapters merged in."""
    weights: Mapping[str, Tensor]
    if trainer.run.dims.splits_model:  # no rank has all of the shards, but the checkpoint does
        weights = open_shards(run_dir.checkpoints.path(step), store.WEIGHTS)
    else:
        weights = trainer.model.weights()
    return with_adapters_merged(trainer.run.arch, weights)


def _whole_model(trainer: Trainer, read_weight: WeightReader) -> ModelBase | None:
    """Return a model that this rank can run alone, or None if it is too large to reassemble."""
    if not trainer.run.dims.splits_model:
        return trainer.model
    arch = trainer.run.arch.merged
    if build_on_meta(arch).num_parameters > MAX_GATHERED_PARAMETERS:
        return None
    return build_with_weights(arch, read_weight)


def _make_samples(
    model: ModelBase, objective: Objective, dataset: TokenizedDataset, metadata: dict[str, Any]
) -> list[dict[str, Any]]:
    if schema_of(objective.layout).is_media:
        return media_samples(model, cast(MultimodalObjective, objective), dataset)
    if objective.is_task:
        return task_samples(model, cast(Task, objective), cast(TaskDataset, dataset))
    return text_samples(model, objective, dataset, is_answering_model(model.arch, metadata))


def _print_ending(trainer: Trainer, outcome: Outcome, run_dir: RunDir) -> None:
    run, state, metrics = trainer.run, trainer.state, outcome.metrics
    if metrics and metrics["loss"] > 1.2 * trainer.sampler.objective.uniform_loss(trainer.model):
        warn(
            "on validation text the model is worse than guessing. Lower optim.lr or, if its "
            "training loss is low, the number of epochs. If it was better earlier, go on from a "
            "checkpoint of that time with `pretrainer branch`."
        )
    trained = f"Trained on {quantity(state.tokens)} tokens in {duration(state.seconds)}."
    if _exports(trainer, outcome):
        report = run_dir.home / "report.html"
        notice(f"{trained} The model is in {run_dir.model}, and its report in {report}")
    elif outcome.finished:
        folder = shlex.quote(str(run_dir.home))
        notice(f"{trained} To export the model, run: pretrainer export {folder} FOLDER")
    elif state.step == state.first_step:
        notice("Stopped before the first step, so nothing is saved.")
    else:
        without = " without train.stop_at" if state.step >= run.last_step else ""
        notice(f"Saved at step {state.step} of {run.steps}. The same command{without} resumes.")


def _release_memory(trainer: Trainer, keep_weights: bool) -> None:
    """Free what training needed, for the export's logit check and for other users of the GPU."""
    trainer.optimizer.reset()
    if trainer.model.device.type == "cuda":
        for weight in () if keep_weights else trainer.parallel_model.weights.values():
            is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a wrapper has no storage
            if weight.is_cuda and is_plain and weight.untyped_storage().resizable():
                weight.untyped_storage().resize_(0)  # as FSDP does, whatever else refers to it
        torch.cuda.empty_cache()
    return_freed_memory()


def _has_on_end(callback: Callback) -> bool:
    return getattr(callback.on_end, "__func__", None) is not Callback.on_end


def finish_run(
    trainer: Trainer,
    outcome: Outcome,
    components: Components,
    run_dir: RunDir,
    manifest: RunManifest,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Export and upload a finished run's model, write the report, and return the run's result.

    Rank 0 does all that. The other ranks return at once if nothing of theirs, such as one of the
    user's `callbacks`, must come after the export.
    """
    run, state, data, comm = trainer.run, trainer.state, components.data, trainer.comm
    objective = trainer.sampler.objective
    result = _summarize(trainer, outcome, components, run_dir, manifest)
    holds_export = comm.is_main and not run.dims.splits_model
    _release_memory(trainer, keep_weights=holds_export or bool(callbacks))
    # A launcher may be set to kill a job soon after its first rank exits. A command that only
    # repeats the export therefore keeps its ranks.
    has_trained = state.step > components.resumed_from
    willing = outcome.finished and has_trained and not any(map(_has_on_end, callbacks))
    with nullcontext() if comm.disband(willing) else comm.extend_timeout():
        samples = []
        if comm.is_main and _exports(trainer, outcome):
            step = outcome.weights_step
            tokens = state.tokens if step == state.step else state.best_tokens
            metadata = describe_training(manifest.model_dump(), step, tokens)
            metadata |= {"valid": outcome.metrics, "last_step": state.step}
            weights = _final_weights(trainer, step, run_dir)
            export_run(run, weights, data.processor, components.inheritance, metadata, run_dir)
            if (model := _whole_model(trainer, weights)) is not None:
                sources = data.validation_sources(objective)
                if metrics := outcome.metrics:  # a speech model also gets its error rates
                    result["valid"] = with_error_rates(metrics, model, objective, sources)
                dataset = next(iter(sources.values()), data.datasets[0])
                samples = _make_samples(model, objective, dataset, metadata)
        if comm.is_main:
            write_report(run_dir, manifest, result, data.summary(), samples)
            run_dir.publish_logs()
            run_dir.publish(run_dir.path / "report.html")
            result["url"] = push_model(run.config.hub, run_dir) if outcome.finished else None
    _print_ending(trainer, outcome, run_dir)
    return result
