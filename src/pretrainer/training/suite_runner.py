"""Runs the benchmarks of `validation.tasks` on the weights of a run in progress.

They score a copy of the model as it would be exported now: whole, with LoRA adapters merged, and
rounded to the export's dtype. So they agree with `eval --task` under any parallel layout, and they
cannot disturb training.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.core.console import byte_size, warn
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.evaluation.benchmarks import lm_eval
from pretrainer.evaluation.benchmarks.dispatch import SCORERS
from pretrainer.evaluation.benchmarks.evaluated_model import DryRun, EvaluatedModel, ModelInfo
from pretrainer.evaluation.benchmarks.suites import Suite, errors_under, load_suites
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.model_io.inherited_files import Inheritance
from pretrainer.model_io.save.export import export_model
from pretrainer.models.base import ModelBase
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.costs import count_parameters
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.lora import merging_reader
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import DTYPES, release_cached_memory
from pretrainer.parallel.shard_spec import slices
from pretrainer.tokenization.processor import Processor
from pretrainer.training.final_export import export_dtype
from pretrainer.training.planning.resolved_run import ResolvedRun

Scores = dict[str, dict[str, Any]]  # each benchmark's summary, by its label


@torch.no_grad()
def copy_as_exported(parallel_model: ParallelModel, dtype: torch.dtype) -> ModelBase:
    """Return a whole copy of the model in fp32, with its weights rounded to `dtype`.

    Every rank must call this. The shards are summed, one weight at a time, which suits any layout.
    """
    mesh, arch = parallel_model.mesh, parallel_model.arch
    unmerged = build_on_meta(arch)
    meta_weights, shards = unmerged.weights(), parallel_model.local_shards()

    def read(name: str, box: None = None) -> Tensor:
        if not mesh.dims.splits_model:
            return parallel_model.weights[name].detach().to(mesh.device)
        whole = torch.zeros(meta_weights[name].shape, device=mesh.device)
        if shard := shards.get(name):
            whole[slices(shard.box)] = shard.values
        dist.all_reduce(whole)
        return whole

    merged = merging_reader(unmerged, read)
    return build_with_weights(arch.merged, lambda name: merged(name).to(dtype), mesh.device).eval()


def _require_memory(run: ResolvedRun) -> None:
    """Raise an error if a rank has no room for the copy while its gradients are freed."""
    copy = 4 * count_parameters(run.arch.merged)
    on_host = run.dims.offload and run.hardware.device.type != "cpu"
    free = run.hardware.memory - (0 if on_host else run.footprint.snapshot)
    if copy > free:
        raise UserError(
            f"validation.tasks: each rank scores a whole copy of the model, which takes "
            f"{byte_size(copy)}, and training leaves {byte_size(max(free, 0))}. Remove this key, "
            "and run `pretrainer eval --task` on the run's checkpoints."
        )


class SuiteRunner:
    """Holds a run's benchmarks. Every rank builds one, and calls `score` at the same steps."""

    def __init__(
        self, run: ResolvedRun, processor: Processor, inheritance: Inheritance, comm: Comm
    ) -> None:
        """Load the benchmarks, and raise now any error that they would raise for this model."""
        self.suites = load_suites(run.config.validation.tasks)
        self._processor = processor
        self._inheritance = inheritance  # when a run resumes, only rank 0 has read it
        self._comm = comm
        self._task_managers: dict[str, Any] = {}  # of `lm-eval`, on rank 0
        if not self.suites:
            return
        arch = run.arch.merged
        if processor.tokenizer is None:
            raise UserError("validation.tasks: this model reads no text. Remove this key.")
        _require_memory(run)
        self._dtype = DTYPES[comm.broadcast_object(lambda: export_dtype(run, inheritance))]
        generation = comm.broadcast_object(
            lambda: inheritance.generation_config(arch, processor, trained=True)
        )
        stop_ids = GenerationDefaults.parse(generation).eos_token_id
        self._info = ModelInfo("this model", arch, processor.tokenizer, stop_ids)
        for suite in self.suites:
            with errors_under(suite.key):
                self._check(suite)

    def _check(self, suite: Suite) -> None:
        info, options = self._info, suite.options
        if not suite.is_harness:
            SCORERS[suite.entry.name](DryRun(info, options), suite.items, options)
            return
        lm_eval.require_supported(info.name, info.arch, info.tokenizer, options)
        if self._comm.is_main:
            self._task_managers[suite.key] = lm_eval.load_tasks(options)

    def score(
        self, parallel_model: ParallelModel, suites: Sequence[Suite], has_trained: bool = True
    ) -> Scores:
        """Return the scores of the current weights on every rank. The ranks share the items.

        Once the run `has_trained`, a failure of `lm-eval`, which may need the network, only warns.
        """
        scores: Scores = {}
        with self._comm.extend_timeout(), tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "model"
            try:
                scores |= self._score_copy(parallel_model, suites, folder)
            except torch.OutOfMemoryError:
                raise PretrainerError(
                    "validation.tasks: the device ran out of memory. Lower an entry's batch_size, "
                    "or remove the key, and run the same command to resume."
                ) from None
            device = parallel_model.mesh.device
            for suite in suites:
                if suite.is_harness:
                    run_harness = partial(self._run_harness, suite, folder, device, has_trained)
                    scores |= self._comm.broadcast_object(run_harness)
            release_cached_memory(device)
        return scores

    def _score_copy(
        self, parallel_model: ParallelModel, suites: Sequence[Suite], folder: Path
    ) -> Scores:
        """Run the built-in benchmarks on a copy, and export that to `folder` for `lm-eval`."""
        model = copy_as_exported(parallel_model, self._dtype)
        scores = {}
        for suite in suites:
            if not suite.is_harness:
                evaluated = EvaluatedModel(
                    self._info, suite.options, lambda: model, self._comm, lengths_checked=True
                )
                summary, _ = SCORERS[suite.entry.name](evaluated, suite.items, suite.options)
                scores[str(suite.label)] = summary
        if self._comm.is_main and any(suite.is_harness for suite in suites):
            export_model(model, self._processor, folder, {}, self._dtype, base=self._inheritance)
        return scores

    def _run_harness(
        self, suite: Suite, folder: Path, device: torch.device, may_fail: bool
    ) -> Scores:
        arch, manager = self._info.arch, self._task_managers[suite.key]
        try:
            with errors_under(suite.key):
                results = lm_eval.score_folder(folder, arch, suite.options, manager, device)
        except UserError as error:
            if not may_fail:
                raise
            warn(f"{error} The run goes on without these scores.")
            return {}
        return {suite.harness_label(task): scores for task, scores in results.items()}
