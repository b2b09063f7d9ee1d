"""Checking before the first step that every disk has room for what the run will write there."""

import shutil
import tempfile

from pretrainer.core.console import byte_size, notice
from pretrainer.core.errors import UserError
from pretrainer.models.costs import count_parameters
from pretrainer.parallel.comm import Comm
from pretrainer.training.config import Config
from pretrainer.training.planning.memory import Footprint
from pretrainer.training.run_dir.directory import RunDir


def _require_room_in_out(config: Config, footprint: Footprint, folder: RunDir) -> None:
    one, free = footprint.checkpoint, shutil.disk_usage(folder.path).free
    if free < one:
        raise UserError(
            f"out: {folder.path} has {byte_size(free)} free, and one checkpoint needs "
            f"{byte_size(one)}. Free some space, or name a folder on another disk."
        )
    if free < (peak := one * (config.checkpoint.keep + 1 - len(folder.checkpoints.steps()))):
        notice(
            f"Warning: checkpoints will need up to {byte_size(peak)}, and {folder.path} has "
            f"{byte_size(free)} free. Free some space, or lower checkpoint.keep."
        )


def _require_room_for_staging(footprint: Footprint, folder: RunDir, comm: Comm) -> None:
    """Files go to an object store by way of local disks.

    Each rank's part of a checkpoint passes through the temporary folder, and the exported model
    through rank 0's cache.
    """
    layout, temporary = footprint.layout, tempfile.gettempdir()
    writes = comm.rank // (layout.dp_shard * layout.tp) % layout.dp_replicate == 0  # the first copy
    needed = min(footprint.snapshot * comm.local_size, footprint.checkpoint) if writes else 0
    if (free := shutil.disk_usage(temporary).free) < needed:
        raise UserError(
            f"out: on its way to {folder.home}, a checkpoint needs {byte_size(needed)} in "
            f"{temporary} on the machine of rank {comm.rank}, which has {byte_size(free)} free. "
            "Set TMPDIR to a folder on a larger disk."
        )
    model = 4 * count_parameters(footprint.arch)
    if comm.is_main and (free := shutil.disk_usage(folder.path).free) < model:
        raise UserError(
            f"out: on its way to {folder.home}, the finished model needs {byte_size(model)} in "
            f"{folder.path}, which has {byte_size(free)} free. Set PRETRAINER_CACHE to a folder "
            "on a larger disk."
        )


def require_disk_space(config: Config, footprint: Footprint, folder: RunDir, comm: Comm) -> None:
    if folder.remote:
        _require_room_for_staging(footprint, folder, comm)
    elif comm.is_main:
        _require_room_in_out(config, footprint, folder)
