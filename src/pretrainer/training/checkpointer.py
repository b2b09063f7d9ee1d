"""Saves the model, the optimizer and the trainer's state to a checkpoint, and loads them back."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from pretrainer.checkpoint import store
from pretrainer.checkpoint.frozen import fingerprint, split_frozen
from pretrainer.checkpoint.host_buffers import Files, HostBuffers, Shards
from pretrainer.checkpoint.interval import SaveInterval
from pretrainer.checkpoint.sharded import StoredShards, save_shards
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import PretrainerError
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import ShardSpec, whole_box
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir, write_manifest
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.state import TrainerState

SAVE_TIMEOUT = 7200  # seconds beyond parallel.timeout


class _Snapshot(NamedTuple):
    """This rank's part of a checkpoint. Each mapping's keys are file names."""

    files: Files
    fingerprints: dict[str, str]  # of the frozen weights among `files`
    reused: dict[str, tuple[Path, store.Entry]]  # frozen weights that the last checkpoint has


def open_shards(checkpoint: Path, content: str, comm: Comm = SINGLE_PROCESS) -> StoredShards:
    """Open one group of a checkpoint's tensors, such as `store.WEIGHTS`."""
    return StoredShards(store.tensor_files(checkpoint, content, comm), comm)


def _load_weights(checkpoint: Path, parallel_model: ParallelModel, comm: Comm) -> None:
    weights = open_shards(checkpoint, store.WEIGHTS, comm)
    weights.read_ahead({name: spec.box for name, spec in parallel_model.shard_specs.items()})
    parallel_model.restore(weights)


def _load_optimizer(
    checkpoint: Path, parallel_model: ParallelModel, optimizer: Optimizer, comm: Comm
) -> None:
    state = open_shards(checkpoint, store.OPTIMIZER, comm)
    boxes = {}
    for key, shape in state.shapes.items():
        if spec := parallel_model.shard_specs.get(key.partition("/")[0]):
            boxes[key] = spec.box if shape == spec.shape else whole_box(shape)
        elif "/" not in key:
            boxes[key] = whole_box(shape)
    state.read_ahead(boxes)
    optimizer.load(state.shapes, state.read)


def load_checkpoint(
    checkpoint: Path,
    parallel_model: ParallelModel,
    optimizer: Optimizer,
    objective: Objective,
    comm: Comm,
) -> TrainerState:
    """Load this rank's shards of a checkpoint that any parallel layout may have saved."""
    _load_weights(checkpoint, parallel_model, comm)
    _load_optimizer(checkpoint, parallel_model, optimizer, comm)
    references = open_shards(checkpoint, store.REFERENCES, comm)
    objective.reference_outputs = {name: values.numpy() for name, values in references.items()}
    return TrainerState.read(checkpoint)


class Checkpointer:
    """Writes checkpoints, one at a time.

    During a background save, training waits only until the tensors are copied to the host.
    """

    def __init__(
        self,
        run: ResolvedRun,
        parallel_model: ParallelModel,
        optimizer: Optimizer,
        objective: Objective,
        comm: Comm,
        run_dir: RunDir,
        manifest: RunManifest,
        saved_step: int,
        write_extras: Callable[[Path], None],
    ) -> None:
        """Rank 0 calls `write_extras` with each checkpoint's folder, to add the processor."""
        self._run = run
        self._parallel_model = parallel_model
        self._optimizer = optimizer
        self._objective = objective
        self._comm = comm
        self._run_dir = run_dir
        self._manifest = manifest
        self._saved_step = saved_step
        self._write_extras = write_extras
        self._pending: Future[int] | None = None
        self._host_buffers = HostBuffers()
        self._saved_entries = store.read_entries(self.path(saved_step), comm) if saved_step else {}
        self._write_seconds = 0.0  # of the last save
        self._interval = None
        # The steps whose weights are kept for averaging must not depend on a clock.
        if run.config.checkpoint.every == "auto" and not run.config.checkpoint.keep_weights:
            self._interval = SaveInterval(run.steps, comm)

    def path(self, step: int) -> Path:
        return self._run_dir.checkpoints.path(step)

    def is_due(self, step: int) -> bool:
        """Return whether to save after `step`. Every rank must ask this for every step."""
        keep_every = self._run.config.checkpoint.keep_every
        if keep_every and step % keep_every == 0:
            return True
        if self._interval:
            return self._interval.is_due(step, math.inf if self.is_writing else self._write_seconds)
        return step % self._run.checkpoint_every == 0

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> int | None:
        """Wait for the last save, and return its step or raise its error. Later calls give None."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def save(self, state: TrainerState, background: bool) -> None:
        """Save the current step, unless it is saved already. Call `wait` between two saves."""
        if not background:
            self._host_buffers.release()
        if state.step == self._saved_step:
            return
        started = time.monotonic()
        snapshot = self._take_snapshot(background)
        future: Future[int] = Future()
        state, comm = replace(state), self._comm.background()

        def write() -> None:
            try:
                future.set_result(self._write(snapshot, state, comm))
            except BaseException as error:
                future.set_exception(error)

        if background:  # a daemon does not keep a dying rank alive
            threading.Thread(target=write, daemon=True).start()
        else:
            future.set_result(self._write(snapshot, state, self._comm))
        self._pending = future
        if self._interval:
            self._interval.record_save(state.step, stall=time.monotonic() - started)

    def restore_best(self, state: TrainerState) -> int:
        """Load the best step's weights under `checkpoint.keep_best`. Return the model's step."""
        best = state.best_step
        if not self._run.validation.keep_best or best in (0, state.step):
            return state.step
        if best not in self._comm.broadcast_object(self._run_dir.checkpoints.steps):
            warn(f"the best step, {best}, is not saved, so the last one is used.")
            return state.step
        store.verify(self.path(best), self._comm, weights_only=True)
        notice(f"Keeping step {best}, whose {self._run.validation.metric} was best.")
        _load_weights(self.path(best), self._parallel_model, self._comm)
        return best

    def _take_snapshot(self, copy: bool) -> _Snapshot:
        """Collect this rank's tensors. With `copy`, training may go on while they are written."""
        dims = self._run.dims
        rank = self._comm.rank if dims.pp * dims.ranks_per_copy > 1 else None
        model = self._parallel_model
        untrained = model.shard_specs.keys() - self._optimizer.parameters.keys()
        weights, frozen = split_frozen(model.local_shards(), untrained)
        contents = {store.WEIGHTS: weights, store.OPTIMIZER: self._optimizer.local_shards()}
        files = {store.file_name(kind, rank): shards for kind, shards in contents.items() if shards}
        snapshot = _Snapshot(self._host_buffers.copy(files) if copy else files, {}, {})
        if frozen:
            self._add_frozen(snapshot, store.file_name(store.FROZEN, rank), frozen, copy)
        if self._comm.is_main and self._objective.reference_outputs:
            snapshot.files[store.REFERENCES] = {
                name: ShardSpec.whole(values.shape).local_shard(torch.from_numpy(values))
                for name, values in self._objective.reference_outputs.items()
            }
        return snapshot

    def _add_frozen(self, snapshot: _Snapshot, name: str, shards: Shards, copy: bool) -> None:
        """Reuse the last checkpoint's file if it holds these very shards, or else write them."""
        current = fingerprint(shards)
        entry = self._saved_entries.get(name, {})
        if entry.get("fingerprint") == current and (
            source := self._run_dir.checkpoints.find_reusable(self._saved_step, name, entry)
        ):
            snapshot.reused[name] = source, entry
            return
        if copy:  # this copy is needed once, so it does not take up the buffers that stay
            shards = {
                key: x._replace(values=x.values.to("cpu", copy=True)) for key, x in shards.items()
            }
        snapshot.files[name] = shards
        snapshot.fingerprints[name] = current

    def _write(self, snapshot: _Snapshot, state: TrainerState, comm: Comm) -> int:
        started = time.monotonic()
        run_dir, config = self._run_dir, self._run.config.checkpoint
        manifest = self._manifest.replace(checkpointed=True)

        def write_files(folder: Path) -> dict[str, store.Entry]:
            entries = {name: save_shards(x, folder / name) for name, x in snapshot.files.items()}
            for name, value in snapshot.fingerprints.items():
                entries[name]["fingerprint"] = value
            if comm.is_main:
                state.write(folder)
                write_manifest(folder, manifest)
                self._write_extras(folder)
                run_dir.publish_logs()  # so that a checkpoint is never ahead of the log
            return entries

        best_step = state.best_step if self._run.validation.keep_best else 0
        try:
            self._saved_entries = run_dir.checkpoints.save(
                state.step,
                write_files,
                config.keep,
                comm,
                best_step,
                snapshot.reused,
                config.keep_every,
            )
        except OSError as error:
            last_step = self._saved_step
            intact = f"The checkpoint of step {last_step} is intact. " if last_step else ""
            raise PretrainerError(
                f"Cannot save step {state.step} in {run_dir.checkpoints.folder}: {error.strerror}. "
                f"{intact}Free some space or repair the disk, then run the same command again."
            ) from None
        if comm.is_main and not self._manifest.checkpointed:
            run_dir.write(manifest)
        self._manifest = manifest
        self._saved_step = state.step
        if comm.is_main and config.keep_weights:
            run_dir.keep_weights(state.step)
        self._write_seconds = time.monotonic() - started
        return state.step
