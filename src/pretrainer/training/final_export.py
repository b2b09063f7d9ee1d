"""Exports a run's `model/` folder after the last step, and rehearses that before the first."""

import shutil
from collections.abc import Mapping
from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.storage import list_files
from pretrainer.model_io.inherited_files import Inheritance
from pretrainer.model_io.save.dry_run import dry_run_export
from pretrainer.model_io.save.export import export_model
from pretrainer.model_io.training_metadata import (
    METADATA_FILE,
    describe_training,
    exported_dtype,
    exported_step,
)
from pretrainer.models.base import WeightReader
from pretrainer.models.build import build_on_meta
from pretrainer.parallel.device import DTYPES
from pretrainer.tokenization.processor import Processor
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest


def export_dtype(run: ResolvedRun, inheritance: Inheritance) -> str:
    return value_or(run.config.checkpoint.export_dtype, inheritance.dtype)


def rehearse_export(
    run: ResolvedRun, processor: Processor, inheritance: Inheritance, manifest: RunManifest
) -> None:
    """Raise now any error that the export would raise after the last step."""
    metadata = describe_training(manifest.model_dump(), 0, 0)
    dtype = DTYPES[export_dtype(run, inheritance)]
    inheritance = inheritance.after_training(run.arch.merged, metadata)
    dry_run_export(run.arch.merged, processor, metadata, inheritance, dtype, manifest.checkpointed)


def export_run(
    run: ResolvedRun,
    read_weight: WeightReader,
    processor: Processor,
    inheritance: Inheritance,
    metadata: Mapping[str, Any],
    run_dir: RunDir,
) -> None:
    """Write `model/`, unless it is an intact export of the same steps in the same dtype."""
    old_step = exported_step(run_dir.model, "step")
    old_last_step = exported_step(run_dir.model, thorough=True)
    dtype = DTYPES[export_dtype(run, inheritance)]
    same_steps = (old_step, old_last_step) == (metadata["step"], metadata["last_step"])
    if same_steps and DTYPES[exported_dtype(run_dir.model)] == dtype:
        return
    run_dir.set_model_aside(old_step)
    out = run_dir.path / "model"
    shutil.rmtree(out, ignore_errors=True)  # a local copy whose upload was cut short
    model = build_on_meta(run.arch.merged)
    once = run_dir.remote and run.dims.splits_model  # `read_weight` then reads from the store
    inheritance = inheritance.after_training(model.arch, metadata)
    export_model(model, processor, out, metadata, dtype, read_weight, None, inheritance, once)
    if run_dir.remote:  # the metadata goes last, since it marks the export as complete
        files = sorted(list_files(out).values(), key=lambda file: file.name == METADATA_FILE)
        run_dir.publish(*files)
        shutil.rmtree(out)
