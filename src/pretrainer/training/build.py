"""Builds the model, the optimizer, the callbacks and the trainer of a resolved run."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.allocator import limit_kept_block_size
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.data.sampling.collate import Arrays
from pretrainer.data.schemas import schema_of
from pretrainer.evaluation.reference_logprobs import compute_reference_outputs
from pretrainer.model_io.inherited_files import BASE_FOLDER, Inheritance
from pretrainer.models.costs import count_block_parameters
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.linear import raw_matmul
from pretrainer.objectives.base import Objective
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.distill import Distillation
from pretrainer.objectives.sampled_softmax import sample_classes
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.device import autocast, expandable_segments, pick_device, reproducible
from pretrainer.parallel.mesh import Mesh
from pretrainer.training import float8
from pretrainer.training.bigram_weights import fit_bigram_weights
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.callbacks.hub_uploader import HubUploader, require_writable_repo
from pretrainer.training.callbacks.loggers import open_loggers
from pretrainer.training.callbacks.profiler import Profiler
from pretrainer.training.checkpointer import Checkpointer, load_checkpoint
from pretrainer.training.config import Config
from pretrainer.training.dataloader import Loader
from pretrainer.training.distillation import load_teacher
from pretrainer.training.final_export import rehearse_export
from pretrainer.training.initial_weights import (
    from_pretrained,
    from_scratch,
    require_trained_stop_token,
)
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.kernel_choice import is_deterministic
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.planning.speed import require_memory
from pretrainer.training.planning.stages import naming_stage
from pretrainer.training.report.banner import print_head_changes
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.disk_space import require_disk_space
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.run_dir.previous import PreviousRun
from pretrainer.training.state import TrainerState
from pretrainer.training.step.cuda_graphs import uses_cuda_graphs, with_few_shapes
from pretrainer.training.step.forward_backward import ForwardBackward
from pretrainer.training.suite_runner import SuiteRunner
from pretrainer.training.trainer import Trainer
from pretrainer.training.validation_history import baseline_step
from pretrainer.training.validation_scorer import ValidationScorer
from pretrainer.training.validator import Validator

CONNECT_TIMEOUT = 120  # seconds beyond parallel.timeout


@dataclass(frozen=True)
class Components:
    """The objects of a run that do not depend on the settings that `calibrate` may still change."""

    data: PreparedData
    sampler: BatchSampler
    parallel_model: ParallelModel
    optimizer: Optimizer
    forward_backward: ForwardBackward
    state: TrainerState
    comm: Comm
    resumed_from: int  # the step that this command starts at
    inheritance: Inheritance  # what the exported model takes from the pretrained model
    suite_runner: SuiteRunner
    too_long: Counter[str]  # the numbers of training records that are `skipped` and `truncated`


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """Undo, for the run, a notebook's `set_grad_enabled(False)` and `set_default_dtype`."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def device_context(config: Config, previous: PreviousRun) -> Iterator[None]:
    """Apply `train.deterministic`, and turn running out of memory into an error with the fix."""
    device = pick_device(config.train.device, "train.device")
    deterministic = is_deterministic(config, device, previous.manifest)
    with (
        _torch_defaults(),
        expandable_segments(device),
        reproducible(device, deterministic),
        float8.compiler_settings(config.train),
    ):
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise PretrainerError(
                "The device ran out of memory. Lower train.micro_batch_size or set "
                "train.activation_checkpointing=true; neither changes the result."
            ) from None


def _limit_heap_fragmentation(run: ResolvedRun) -> None:
    """Keep FSDP's all-gathered blocks off a CPU's heap, where their holes add 50% to the memory."""
    arch = run.arch
    block = count_block_parameters(arch) // (arch.layers + arch.decoder_layers) // run.dims.tp
    if run.dims.sharded and run.hardware.device.type == "cpu" and block >= 2**21:
        # In bytes, this is half of the smallest buffer that holds a block.
        limit_kept_block_size(block)


def _require_causal(model: Any, objective: Objective) -> None:
    """Raise if a `transformers` model lets a token attend to its target or to another document.

    Only a forward pass shows what such a model attends to.
    """
    arch = model.arch
    if not arch.hf_model or arch.mask != "causal" or "lm" not in arch.head.kinds:
        return
    try:
        sees_ahead = model.sees_across(isolated=False)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # a class does not check that its sizes suit each other
        raise UserError(
            f"model: {arch.family} fails in transformers with these sizes: {first_line(error)}. "
            "Set the sizes that depend on them under model.config."
        ) from None
    if sees_ahead:
        raise UserError(
            f"objective: this {arch.family} reads both ways, so it would see its own "
            "targets. Set objective=mlm, or use a causal model."
        )
    if objective.isolates_documents and model.sees_across(isolated=True):
        raise UserError(
            f"{arch.family} uses the transformers implementation, which lets the texts in a row "
            "see each other. Remove objective.packing and data.isolate_documents."
        )


def _initialize_model(
    run: ResolvedRun,
    mesh: Mesh,
    data: PreparedData,
    sampler: BatchSampler,
    state: TrainerState,
    comm: Comm,
) -> ParallelModel:
    """Build a new run's model. Fitting weights to the text counts as training time in `state`."""
    objective, precision, seed = sampler.objective, run.hardware.precision, run.config.train.seed
    bias = objective.initial_head_bias(data.datasets)
    if data.base is None:
        fitted = None
        if run.config.model.bigram_init is True:
            started = time.perf_counter()
            fitted = fit_bigram_weights(run, sampler, data.datasets, comm)
            state.seconds = time.perf_counter() - started
        return from_scratch(run.arch, mesh, precision, seed, bias, fitted)
    if comm.is_main and schema_of(objective.layout).is_chat:
        require_trained_stop_token(data.base, run.arch, data.processor.input_tokenizer)
    arch = run.arch
    if run.config.train.take_over:  # the Trainer gives all weights the same learning rate
        arch = arch.with_settings(init="normal")
    parallel_model = from_pretrained(data.base, arch, mesh, precision, seed, bias, comm)
    print_head_changes(data.base, parallel_model.arch)
    return parallel_model


def build_optimizer(run: ResolvedRun, parallel_model: ParallelModel) -> Optimizer:
    matmul = partial(raw_matmul, backend=run.kernels.matmul)
    trainables = parallel_model.trainables()
    return Optimizer(trainables, run.optim, run.hardware.precision, matmul, parallel_model.mesh)


def _load_inheritance(data: PreparedData, previous: PreviousRun, comm: Comm) -> Inheritance:
    if previous.resumes and comm.is_main:  # only rank 0 saves and exports these files
        folder = storage.local_copy(previous.checkpoint, lambda x: x.startswith(f"{BASE_FOLDER}/"))
        return Inheritance.from_checkpoint(folder)
    return data.base.inheritance if data.base else Inheritance()


def build_components(
    run: ResolvedRun,
    sampler: BatchSampler,
    data: PreparedData,
    run_dir: RunDir,
    previous: PreviousRun,
    comm: Comm,
) -> Components:
    """Check that the run fits, and build its model and optimizer, new or from the checkpoint."""
    objective, precision = sampler.objective, run.hardware.precision
    with naming_stage(run.config, objective.seq_len):
        too_long = data.check(objective)
    require_memory(run)
    if run.config.train.fp8:  # these fail before any weight is drawn or read
        float8.require_device(run.config.train, run.hardware.device, precision)
        float8.choose_layers(run)
    require_disk_space(run, run_dir, previous.step, comm)
    inheritance = _load_inheritance(data, previous, comm)
    suite_runner = SuiteRunner(run, data.processor, inheritance, comm)
    with comm.extend_timeout(CONNECT_TIMEOUT):
        mesh = Mesh(run.hardware.device, run.dims)
    _limit_heap_fragmentation(run)
    state = TrainerState()
    if previous.resumes:
        parallel_model = ParallelModel.allocate(run.arch, mesh, precision)
    else:
        parallel_model = _initialize_model(run, mesh, data, sampler, state, comm)
    if run.config.train.fp8:
        float8.apply_float8(parallel_model, run)
    parallel_model.model.set_kernels(run.kernels)
    parallel_model.configure_fsdp(run.keep_gathered, run.defer_reduce)
    parallel_model.model.train()
    optimizer = build_optimizer(run, parallel_model)
    forward_backward = ForwardBackward(run, parallel_model, objective, optimizer, comm)

    if previous.resumes:
        state = load_checkpoint(previous.checkpoint, parallel_model, optimizer, objective, comm)
    else:
        _require_causal(parallel_model.model, objective)
        if objective.requirements.has_reference:
            datasets = [*data.datasets, *data.held_out(objective)]
            with autocast(mesh.device, precision):
                compute_reference_outputs(
                    parallel_model, objective, datasets, run.micro_batch_size, comm
                )
        if run.config.train.take_over and data.base:
            from pretrainer.training.hf_trainer.resume import take_over

            state = take_over(run, parallel_model, optimizer, data.base)
    if data.teacher:
        teacher = load_teacher(data.teacher, run, parallel_model, objective, comm)
        cast(Distillation, objective).teacher = teacher
    sources = data.validation_sources(objective)
    ValidationScorer(run, parallel_model, objective, sources, comm).require_metric()
    return Components(
        data=data,
        sampler=sampler,
        parallel_model=parallel_model,
        optimizer=optimizer,
        forward_backward=forward_backward,
        state=state,
        comm=comm,
        resumed_from=state.step,
        inheritance=inheritance,
        suite_runner=suite_runner,
        too_long=too_long,
    )


def _saved_step(state: TrainerState, manifest: RunManifest) -> int:
    """Return the step of the checkpoint that the run resumes from, or 0 for a new run."""
    return state.step if manifest.checkpointed else 0


def prepare_run_dir(
    run: ResolvedRun, components: Components, run_dir: RunDir, manifest: RunManifest
) -> None:
    """On rank 0, check that the export and the upload will work, and write the run's manifest."""
    if not components.comm.is_main:
        return
    state, config = components.state, run.config.checkpoint
    step = _saved_step(state, manifest)
    if state.step < run.steps:
        rehearse_export(run, components.data.processor, components.inheritance, manifest)
    require_writable_repo(run.config.hub, resumed=manifest.checkpointed)
    run_dir.write(manifest)
    with storage.translate_errors(run_dir.home):
        run_dir.checkpoints.set_aside_after(step)
        run_dir.checkpoints.prune(config.keep, state.best_step, config.keep_every)
    if step and config.keep_weights:  # the last job may have been killed just before it did this
        run_dir.keep_weights(step, replace=False)
    if step == run.steps:
        notice("This run is finished. To train on, add train.extend=true and a larger budget.")
    elif step:
        notice(f"Resuming from step {step}.")


def build_loader(run: ResolvedRun, sampler: BatchSampler, dp_rank: int) -> Loader:
    graphed = uses_cuda_graphs(run)
    fixed_shape = run.kernels.compile or run.dims.pp > 1 or graphed

    def load(step: int) -> list[Arrays]:
        size = run.micro_batch_size_at(step)
        batches = sampler.load(step, size, dp_rank, run.dims.dp, fixed_shape)
        if run.config.train.sampled_softmax is True:
            own = np.concatenate([batch["labels"].ravel() for batch in batches])
            labels = own if run.dims.dp == 1 else sampler.labels(step)
            sample = sample_classes(labels, run.arch.vocab_size, sampler.seed, step)
            batches = [batch | sample for batch in batches]
        return [with_few_shapes(batch) for batch in batches] if graphed else batches

    return Loader(load, run.hardware.device)


def assemble_trainer(
    run: ResolvedRun,
    components: Components,
    callbacks: Sequence[Callback] = (),
    validator: Validator | None = None,
    checkpointer: Checkpointer | None = None,
) -> Trainer:
    """Return a trainer over `components`. By default it does not log, validate or save."""
    return Trainer(
        run=run,
        sampler=components.sampler,
        loader=build_loader(run, components.sampler, components.parallel_model.mesh.dp_rank),
        forward_backward=components.forward_backward,
        optimizer=components.optimizer,
        state=components.state,
        comm=components.comm,
        callbacks=callbacks,
        validator=validator,
        checkpointer=checkpointer,
    )


def build_trainer(
    run: ResolvedRun,
    components: Components,
    run_dir: RunDir,
    manifest: RunManifest,
    user_callbacks: Sequence[Callback],
    cleanup: ExitStack,
) -> Trainer:
    """Return the run's trainer, with all of its callbacks. `cleanup` closes what they open."""
    data, state, comm = components.data, components.state, components.comm
    parallel_model, objective = components.parallel_model, components.sampler.objective

    def write_extras(checkpoint: Path) -> None:
        data.processor.save(checkpoint / store.TOKENIZER)
        components.inheritance.save(checkpoint)

    checkpointer = Checkpointer(
        run=run,
        parallel_model=parallel_model,
        optimizer=components.optimizer,
        objective=objective,
        comm=comm,
        run_dir=run_dir,
        manifest=manifest,
        saved_step=_saved_step(state, manifest),
        write_extras=write_extras,
    )
    sources = data.validation_sources(objective)
    scorer = ValidationScorer(run, parallel_model, objective, sources, comm)
    validator = Validator(run, scorer, components.suite_runner, baseline_step(state, manifest))
    state.track_best(scorer.settings)
    callbacks: list[Callback] = [Profiler(run, run_dir), HubUploader(run, run_dir, cleanup)]
    if comm.is_main:
        callbacks = [*open_loggers(run, state, run_dir, manifest, cleanup), *callbacks]
    return assemble_trainer(run, components, [*callbacks, *user_callbacks], validator, checkpointer)
