"""Writing a trainer to a checkpoint, and reading it back."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.checkpoint.config import CheckpointConfig
from pretrainer.checkpoint.sharded import StoredShards, save_shards
from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import read_record, write_record
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec
from pretrainer.training.run_dir.directory import RunDir, write_run
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.trainer import Callback, State, Trainer

TO_SAVE = 7200  # seconds beyond parallel.timeout


def read_state(checkpoint: Path) -> State:
    return State(**read_record(checkpoint / store.STATE, "state", store.VERSION))


def stored(checkpoint: Path, kind: str, comm: Comm = SINGLE_PROCESS) -> StoredShards:
    return StoredShards(store.tensor_files(checkpoint, kind), comm)


def restore_weights(trainer: Trainer, checkpoint: Path) -> None:
    weights = stored(checkpoint, store.WEIGHTS, trainer.comm)
    trainer.parallel_model.fill(lambda name, part: weights.read(name, part.box))


def restore(trainer: Trainer, checkpoint: Path) -> None:
    restore_weights(trainer, checkpoint)
    slots = stored(checkpoint, store.OPTIMIZER, trainer.comm)
    references = stored(checkpoint, store.REFERENCES, trainer.comm)
    trainer.optimizer.load(slots.shapes, slots.read)
    trainer.batches.objective.references = {name: x.numpy() for name, x in references.items()}
    trainer.state = read_state(checkpoint)


class Checkpointer(Callback):
    """In the `background`, training waits only for a copy, and for the save before."""

    def __init__(
        self,
        folder: RunDir,
        record: RunManifest,
        write_companions: Callable[[Path], None],
        every: int,
        saved: int,
        background: bool,
        after: Callable[[int], None],
    ) -> None:
        """Rank 0 calls `write_companions` with each checkpoint, and `after` with its step."""
        self._after = after
        self.folder, self.record, self._write_companions = folder, record, write_companions
        self.every, self.saved, self.background = every, saved, background
        self._running: Future[None] | None = None
        self._copies: dict[tuple[str, str], Tensor] = {}

    def should_sync(self, step: int) -> bool:
        if self._running and self._running.done():
            self.wait()  # which tells of a failure at once
        return step % self.every == 0

    def on_sync(self, trainer: Trainer) -> None:
        # Weights that give no finite loss must not push good ones out.
        if not trainer.state.skips_in_a_row:
            train = trainer.config.train  # after the last step there is nothing to overlap with
            goes_on = trainer.state.step < min(train.steps, train.stop_at or train.steps)
            self.save(trainer, self.background and goes_on)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()

    def save(self, trainer: Trainer, background: bool = False) -> None:
        with trainer.comm.extend_timeout(TO_SAVE):
            self.wait()
            if not background:
                self._copies.clear()
            if trainer.state.step == self.saved:
                return
            for callback in trainer.callbacks:
                callback.flush()
            tensors = {
                store.WEIGHTS: trainer.parallel_model.local_shards(),
                store.OPTIMIZER: trainer.optimizer.pieces(),
            }
            if background:
                tensors = {kind: self._copied(kind, pieces) for kind, pieces in tensors.items()}
            layout = trainer.parallel_model.mesh.dims
            rank = trainer.comm.rank if layout.world_size > layout.dp_replicate else None
            files = {store.file_name(kind, rank): x for kind, x in tensors.items() if x}
            if trainer.comm.is_main and (known := trainer.batches.objective.references):
                values = {name: torch.from_numpy(x) for name, x in known.items()}
                files[store.REFERENCES] = {
                    k: ShardSpec.whole(x.shape).piece(x) for k, x in values.items()
                }
            state, keep = asdict(trainer.state), trainer.config.checkpoint
            if background:
                self._start(files, state, keep, trainer.comm.background())
            else:
                self._write(files, state, keep, trainer.comm)

    def _copied(self, kind: str, pieces: Mapping[str, LocalShard]) -> dict[str, LocalShard]:
        """Reuse the last save's memory, since page faults on new memory cost more than the copy."""
        for name, piece in pieces.items():
            if (kind, name) in self._copies:
                self._copies[kind, name].copy_(piece.values)
            else:
                self._copies[kind, name] = piece.values.to("cpu", copy=True)
        return {name: x._replace(values=self._copies[kind, name]) for name, x in pieces.items()}

    def _start(self, *task: object) -> None:
        running = self._running = Future()

        def work() -> None:
            try:
                running.set_result(self._write(*task))  # type: ignore[arg-type,func-returns-value]
            except BaseException as error:
                running.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # it must never keep a dying rank alive

    def _write(
        self,
        files: dict[str, dict[str, LocalShard]],
        state: dict[str, int],
        keep: CheckpointConfig,
        comm: Comm,
    ) -> None:
        step, record = state["step"], self.record.replace(checkpointed=True)

        def write(folder: Path) -> None:
            for name, pieces in files.items():
                save_shards(pieces, folder / name)
            if comm.is_main:
                write_record(folder / store.STATE, "state", store.VERSION, state)
                write_run(folder, record)
                self._write_companions(folder)
                self.folder.publish_logs()  # a checkpoint is never ahead of the log

        try:
            self.folder.checkpoints.save(
                step, write, keep.keep, comm, state["best_step"] * (keep.keep_best is True)
            )
        except OSError as error:
            kept = f"The checkpoint of step {self.saved} is intact. " if self.saved else ""
            raise PretrainerError(
                f"Cannot save step {step} in {self.folder.checkpoints.folder}: {error.strerror}. "
                f"{kept}Free some space or repair the disk, then run the same command again."
            ) from None
        if comm.is_main and not self.record.checkpointed:
            self.folder.write(record)
        self.record, self.saved = record, step
        if comm.is_main and keep.keep_weights:
            self.folder.keep_weights(step)
        if comm.is_main:
            self._after(step)
