"""Saves the model, the optimizer and the trainer's state to a checkpoint, and loads them back."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.checkpoint.sharded import StoredShards, save_shards
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import write_versioned
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir, write_manifest
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.state import TrainerState

SAVE_TIMEOUT = 7200  # seconds beyond parallel.timeout
Files = dict[str, dict[str, LocalShard]]  # this rank's tensors, by file name and tensor name


def open_shards(checkpoint: Path, content: str, comm: Comm = SINGLE_PROCESS) -> StoredShards:
    """Open one group of a checkpoint's tensors, such as `store.WEIGHTS`."""
    return StoredShards(store.tensor_files(checkpoint, content), comm)


def _load_weights(checkpoint: Path, parallel_model: ParallelModel, comm: Comm) -> None:
    parallel_model.restore(open_shards(checkpoint, store.WEIGHTS, comm))


def load_checkpoint(
    checkpoint: Path,
    parallel_model: ParallelModel,
    optimizer: Optimizer,
    objective: Objective,
    comm: Comm,
) -> TrainerState:
    """Load this rank's shards of a checkpoint that any parallel layout may have saved."""
    _load_weights(checkpoint, parallel_model, comm)
    optimizer_state = open_shards(checkpoint, store.OPTIMIZER, comm)
    references = open_shards(checkpoint, store.REFERENCES, comm)
    optimizer.load(optimizer_state.shapes, optimizer_state.read)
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
        self._host_copies: dict[tuple[str, str], Tensor] = {}

    def path(self, step: int) -> Path:
        return self._run_dir.checkpoints.path(step)

    def is_due(self, step: int) -> bool:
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
            self._host_copies.clear()
        if state.step == self._saved_step:
            return
        files = self._collect_files(background)
        future: Future[int] = Future()
        if not background:
            future.set_result(self._write(files, state, self._comm))
            self._pending = future
            return
        snapshot, comm = replace(state), self._comm.background()

        def write() -> None:
            try:
                future.set_result(self._write(files, snapshot, comm))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=write, daemon=True).start()  # it must not keep a dying rank alive
        self._pending = future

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

    def _collect_files(self, copy: bool) -> Files:
        dims = self._run.dims
        rank = self._comm.rank if dims.world_size > dims.dp_replicate else None
        contents = {
            store.WEIGHTS: self._parallel_model.local_shards(),
            store.OPTIMIZER: self._optimizer.local_shards(),
        }
        files = {
            store.file_name(content, rank): self._copy_to_host(content, shards) if copy else shards
            for content, shards in contents.items()
            if shards
        }
        if self._comm.is_main and self._objective.reference_outputs:
            files[store.REFERENCES] = {
                name: ShardSpec.whole(values.shape).local_shard(torch.from_numpy(values))
                for name, values in self._objective.reference_outputs.items()
            }
        return files

    def _copy_to_host(
        self, content: str, shards: Mapping[str, LocalShard]
    ) -> dict[str, LocalShard]:
        """Copy into the last save's buffers: page faults on new memory cost more than the copy."""
        copies = self._host_copies
        for name, shard in shards.items():
            if (content, name) in copies:
                copies[content, name].copy_(shard.values)
            else:
                copies[content, name] = shard.values.to("cpu", copy=True)
        return {name: x._replace(values=copies[content, name]) for name, x in shards.items()}

    def _write(self, files: Files, state: TrainerState, comm: Comm) -> int:
        run_dir, config = self._run_dir, self._run.config.checkpoint
        manifest = self._manifest.replace(checkpointed=True)

        def write_files(folder: Path) -> None:
            for name, shards in files.items():
                save_shards(shards, folder / name)
            if comm.is_main:
                write_versioned(folder / store.STATE, "state", store.VERSION, asdict(state))
                write_manifest(folder, manifest)
                self._write_extras(folder)
                run_dir.publish_logs()  # so that a checkpoint is never ahead of the log

        best_step = state.best_step if self._run.validation.keep_best else 0
        try:
            run_dir.checkpoints.save(state.step, write_files, config.keep, comm, best_step)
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
        return state.step
