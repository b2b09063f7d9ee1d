"""Works out the config of a `branch` command, before any rank starts or anything is written."""

from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile
from pretrainer.core.secrets import without_url_secrets
from pretrainer.training.branch import parent
from pretrainer.training.branch.checks import check_inputs, checked_config
from pretrainer.training.branch.request import Branch, with_schedule_defaults
from pretrainer.training.config import Config
from pretrainer.training.objects import restore_objects
from pretrainer.training.run_dir.ancestor import Ancestor
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest


def is_ancestor(path: Path, ancestor: Ancestor) -> bool:
    """Return whether `path` is the run or the checkpoint that a branch came from, or was that."""
    try:
        if store.is_checkpoint(path) and parent.read_state(path)["step"] != ancestor.step:
            return False
        return store.read_run_json(parent.run_of(path) or path)["id"] == ancestor.id and (
            storage.is_file(path / store.RUN) or _is_named(path, ancestor)
        )
    except DamagedFile:
        return _is_named(path, ancestor)


def _is_named(path: Path, ancestor: Ancestor) -> bool:
    return without_url_secrets(str(path)) in (ancestor.run, ancestor.checkpoint)


def repeated_config(branch: Branch, manifest: RunManifest) -> Config:
    """Return the config for an OUT that holds a run already, which must be this very branch."""
    ancestor = manifest.parent
    fix = f"Name a new OUT, or resume that run with `pretrainer train {branch.out}`."
    if ancestor is None:
        raise UserError(f"out: {branch.out} holds a run that is not a branch. {fix}")
    if not is_ancestor(path := parent.locate(branch.checkpoint), ancestor):
        if not storage.exists(path):
            raise parent.not_a_checkpoint(path)
        raise UserError(
            f"out: {branch.out} holds a branch of another run or step, which was then "
            f"{ancestor.checkpoint}. {fix}"
        )
    if branch.skip != ancestor.skip:
        skipped = ", ".join(f"{first}-{last}" for first, last in ancestor.skip) or "no steps"
        raise UserError(f"--skip: the branch in {branch.out} skips {skipped}. {fix}")
    return with_schedule_defaults(branch.config(ancestor.config, ancestor.step), manifest)


def load_branch_config(branch: Branch) -> Config:
    """Return the config of a new branch, or of the one that the command resumes."""

    def from_checkpoint(checkpoint: Path) -> Config:
        state = parent.read_state(checkpoint)
        manifest = parent.parent_manifest(checkpoint, state["step"], run)
        config = checked_config(branch, manifest, state)
        check_inputs(branch, config, manifest)
        if run and not storage.is_remote(run):
            restore_objects(manifest.config, run)
        return config

    path, run_dir = parent.locate(branch.checkpoint), RunDir(branch.out)
    run = parent.run_of(path)
    parent.require_outside(branch.out, path)
    steps = run_dir.checkpoints.steps()
    if steps and (manifest := run_dir.find_manifest(steps[-1])):
        config = repeated_config(branch, manifest)
        if not run_dir.remote:
            restore_objects(manifest.config, run_dir.home)
        return config
    return parent.use_checkpoint(path, from_checkpoint)
