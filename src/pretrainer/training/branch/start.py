"""Takes a branch from its parent's checkpoint to a run folder that resumes like any other.

1. `borrow` copies the checkpoint aside, since the parent may prune it while data is tokenized.
2. `plan` describes the branch as a run that resumes from that copy.
3. `commit` moves the copy into `checkpoints/`, once every check has passed.

Until then, an error leaves nothing behind.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pretrainer.checkpoint import store
from pretrainer.checkpoint.copy import copy_checkpoint
from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import PARTIAL, DamagedFile, write_text
from pretrainer.core.secrets import without_url_secrets
from pretrainer.parallel.comm import Comm
from pretrainer.training.branch import parent
from pretrainer.training.branch.checks import checked_config
from pretrainer.training.branch.command import is_ancestor, repeated_config
from pretrainer.training.branch.request import Branch, inherited_config
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.run_dir.ancestor import Ancestor
from pretrainer.training.run_dir.directory import RunDir, write_manifest
from pretrainer.training.run_dir.manifest import RunManifest
from pretrainer.training.run_dir.previous import PreviousRun

if TYPE_CHECKING:
    from pretrainer.training.state import TrainerState

BORROWED = f"{PARTIAL}checkpoints-00000000"  # in OUT, with the name of a killed run's leftover


class BranchStart:
    """The start of a branch that has no checkpoint of its own yet.

    `branch` is None if `train` repeats a start that was killed after run.json was written.
    """

    def __init__(self, branch: Branch | None, run_dir: RunDir, comm: Comm) -> None:
        self.branch = branch
        self._run_dir = run_dir
        self._comm = comm
        self._copies = store.Checkpoints(run_dir.home / BORROWED)

    def _copy_aside(self, checkpoint: Path) -> tuple[Path, int]:
        def read_step() -> int | str:
            try:
                return int(parent.read_state(checkpoint)["step"])
            except DamagedFile as damage:
                return str(damage)

        if isinstance(step := self._comm.broadcast_object(read_step), str):
            raise DamagedFile(step)
        notice(f"Copying {checkpoint}")
        copy_checkpoint(checkpoint, self._copies, step, self._comm)
        return checkpoint, step

    def borrow(self, config: Config, previous: PreviousRun) -> tuple[Config, PreviousRun]:
        """Copy the parent's checkpoint and log, and return the run as if it resumed from there."""
        manifest, comm = previous.manifest, self._comm
        path = parent.locate(self.branch.checkpoint) if self.branch else self._unsaved(manifest)
        self._run = parent.run_of(path)
        checkpoint, self._step = parent.use_checkpoint(path, self._copy_aside, comm)
        self._history = parent.read_history(self._run, self._step) if comm.is_main else ""
        self._copy = self._copies.path(self._step)
        if self.branch:  # a run that is training may have a newer checkpoint by now
            self._parent, self._ancestor = self._describe_parent(self.branch, checkpoint)
            config = checked_config(self.branch, self._parent, parent.read_state(self._copy))
            values = without_url_secrets(config.plain())
            manifest = self._parent.replace(requested=values, config=values)
        return config, PreviousRun(manifest, self._step, self._copy, borrowed=True)

    def _unsaved(self, manifest: RunManifest | None) -> Path:
        """Return the checkpoint that a branch without one of its own began from."""
        assert manifest and manifest.parent
        path = storage.locate(manifest.parent.checkpoint)
        if not (store.is_checkpoint(path) and is_ancestor(path, manifest.parent)):
            raise UserError(
                f"The branch in {self._run_dir.home} was stopped before it had its copy of {path}, "
                "which is gone. Run `pretrainer branch` again, from a checkpoint that exists."
            )
        return path

    def _describe_parent(self, branch: Branch, checkpoint: Path) -> tuple[RunManifest, Ancestor]:
        def read() -> list[object]:
            manifest = parent.parent_manifest(self._copy, self._step, self._run)
            run_id = manifest.id
            with suppress(DamagedFile):  # the checkpoints of a copied run have the original's id
                run_id = store.read_run_json(self._run or self._copy)["id"]
            return [manifest.model_dump(mode="json"), run_id]

        values, run_id = self._comm.broadcast_object(read)
        manifest = RunManifest.parse(values)
        ancestor = Ancestor(
            id=run_id,
            run=str(self._run or checkpoint),
            checkpoint=str(checkpoint),
            step=self._step,
            skip=branch.skip,
            config=inherited_config(manifest),
        )
        return manifest, ancestor

    def plan(self, config: Config, data: PreparedData, previous: PreviousRun) -> PreviousRun:
        """Give the run the branch's own manifest."""
        if self.branch is None:
            return previous
        from pretrainer.training.branch.plan import plan_branch
        from pretrainer.training.state import TrainerState

        state = TrainerState.read(self._copy)
        manifest = plan_branch(self.branch, config, data, self._parent, self._ancestor, state)
        return replace(previous, manifest=manifest)

    def commit(self, manifest: RunManifest, state: "TrainerState") -> RunManifest:
        """Give the run folder its history and its first checkpoint. run.json is there already."""
        run_dir, comm = self._run_dir, self._comm
        manifest = manifest.replace(checkpointed=True)
        assert manifest.parent
        if manifest.parent.changes_training:  # the parent's best model is no result of this run
            state.forget_best()

        def rewrite(folder: Path) -> None:
            write_manifest(folder, manifest)
            state.write(folder)

        def write_history() -> None:
            write_text(run_dir.metrics, self._history)
            run_dir.publish(run_dir.metrics)

        comm.broadcast_object(write_history)
        keeps_best = manifest.config["checkpoint"]["keep_best"] is True
        if keeps_best and self._run and 0 < state.best_step < self._step:
            with suppress(DamagedFile):  # the parent has found a better step since
                best = store.Checkpoints(self._run).path(state.best_step)
                copy_checkpoint(best, run_dir.checkpoints, state.best_step, comm)
        copy_checkpoint(self._copy, run_dir.checkpoints, self._step, comm, rewrite, link=True)
        if comm.is_main:
            run_dir.write(manifest)
            _remove_borrowed(run_dir)
        return manifest


def _remove_borrowed(run_dir: RunDir) -> None:
    if run_dir.remote:
        storage.remove_remote(run_dir.home / BORROWED)
    else:
        shutil.rmtree(run_dir.home / BORROWED, ignore_errors=True)


@contextmanager
def branch_start(
    branch: Branch | None, previous: PreviousRun, run_dir: RunDir, comm: Comm
) -> Iterator[BranchStart | None]:
    """Yield the start of a branch that has no checkpoint yet. For any other run, yield None."""
    is_branch = bool(branch or (previous.manifest and previous.manifest.parent))
    if is_branch and comm.is_main:
        _remove_borrowed(run_dir)  # a killed start's
    if branch and previous.resumes and previous.manifest:
        repeated_config(branch, previous.manifest)  # another job may have used OUT just now
    if previous.resumes or not is_branch:
        yield None
        return
    try:
        yield BranchStart(branch, run_dir, comm)
    except BaseException:
        if comm.is_main:
            with suppress(OSError, PretrainerError):
                _remove_borrowed(run_dir)
        raise
