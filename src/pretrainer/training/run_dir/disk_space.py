"""Checks before the first step that every disk has room for what the run will write there."""

import shutil
import tempfile

from pretrainer.checkpoint import store
from pretrainer.core.console import byte_size, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import has_hard_links
from pretrainer.models.costs import count_block_parameters, count_parameters, trainable_fractions
from pretrainer.parallel.comm import Comm
from pretrainer.training.planning.memory import MOMENTS, Footprint
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.run_dir.directory import RunDir


def _frozen_bytes(footprint: Footprint) -> float:
    """Return the part of a checkpoint's size that its frozen weights make up."""
    blocks = count_block_parameters(footprint.arch)
    counts = blocks, count_parameters(footprint.arch) - blocks
    moments = MOMENTS.get(footprint.optimizer, (2, 2))
    parts = zip(counts, trainable_fractions(footprint.arch), moments, strict=True)
    trained = sum(4 * count * fraction * (1 + number) for count, fraction, number in parts)
    return max(0, footprint.checkpoint - trained)


def _require_room_in_out(run: ResolvedRun, run_dir: RunDir, step: int) -> None:
    """Check the run's disk, on which the checkpoints share their frozen weights by hard links."""
    checkpoints = run_dir.checkpoints
    steps = checkpoints.steps()
    frozen = _frozen_bytes(run.footprint)
    shared = frozen if frozen and has_hard_links(run_dir.path) else 0
    each = run.footprint.checkpoint - shared
    if steps and any(checkpoints.path(steps[-1]).glob(f"{store.FROZEN}*")):
        shared = 0  # they are on the disk already
    free = shutil.disk_usage(run_dir.path).free
    if free < shared + each:
        raise UserError(
            f"out: {run_dir.path} has {byte_size(free)} free, and one checkpoint needs "
            f"{byte_size(shared + each)}. Free some space, or name a folder on another disk."
        )
    config = run.config.checkpoint
    more = config.keep + 1 - len(steps)
    if every := config.keep_every:
        more += run.steps // every - step // every + sum(x % every == 0 for x in steps)
    peak = shared + each * more
    if free < peak:
        warn(
            f"checkpoints will need up to {byte_size(peak)}, and {run_dir.path} has "
            f"{byte_size(free)} free. Free some space, or "
            f"{'raise checkpoint.keep_every' if every else 'lower checkpoint.keep'}."
        )


def _require_room_for_staging(run: ResolvedRun, run_dir: RunDir, comm: Comm) -> None:
    """Check the local disks that files pass through on their way to an object store.

    Each rank's part of a checkpoint passes through the temporary folder, and the exported model
    through rank 0's cache.
    """
    footprint, dims = run.footprint, run.dims
    temporary = tempfile.gettempdir()
    writes = comm.rank % (dims.world_size // dims.pp) < dims.ranks_per_copy
    needed = min(footprint.snapshot * comm.local_size, footprint.checkpoint) if writes else 0
    if (free := shutil.disk_usage(temporary).free) < needed:
        raise UserError(
            f"out: on its way to {run_dir.home}, a checkpoint needs {byte_size(needed)} in "
            f"{temporary} on the machine of rank {comm.rank}, which has {byte_size(free)} free. "
            "Set TMPDIR to a folder on a larger disk."
        )
    model = 4 * count_parameters(footprint.arch) if run.config.checkpoint.export else 0
    if comm.is_main and (free := shutil.disk_usage(run_dir.path).free) < model:
        raise UserError(
            f"out: on its way to {run_dir.home}, the finished model needs {byte_size(model)} in "
            f"{run_dir.path}, which has {byte_size(free)} free. Set PRETRAINER_CACHE to a folder "
            "on a larger disk."
        )


def require_disk_space(run: ResolvedRun, run_dir: RunDir, step: int, comm: Comm) -> None:
    """Raise if a disk has no room for the run, which starts after `step`."""
    if run_dir.remote:
        _require_room_for_staging(run, run_dir, comm)
    elif comm.is_main:
        _require_room_in_out(run, run_dir, step)
