"""Starts a run: in this process, in several new ones, or as one rank under torchrun or Slurm."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import muted, notice
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.config import build_parallel_dims
from pretrainer.parallel.launchers import RankInfo, find_rank_info, report_error_once
from pretrainer.training import preflight
from pretrainer.training.branch.request import Branch
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.planning import parallel_checks
from pretrainer.training.planning.cuda_graph_checks import check_cuda_graphs
from pretrainer.training.run import train_rank
from pretrainer.training.run_dir.directory import may_hold_run
from pretrainer.training.user_code import UserCode, callbacks_need_main

# The fork server imports these once, so that each rank need not.
PRELOAD = [
    "pretrainer.training.launch",
    "pretrainer.training.finish",
    "pretrainer.training.calibrate",
    "torch.distributed.fsdp",
    "pretrainer.training.step.pipeline",
    "pretrainer.parallel.process_group",
    "torch._dynamo",
]


def _train_in_process_group(
    config: Config,
    callbacks: Sequence[Callback],
    rank_info: RankInfo,
    report_error: Callable[[Any], None],
    listener: int | None = None,
    branch: Branch | None = None,
) -> dict[str, Any]:
    """Join the other ranks and train. `listener` is the rendezvous socket, if one is open."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or c10d logs every closed connection
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.hangs import FLIGHT_RECORDER
    from pretrainer.parallel.process_group import process_group

    device = pick_device(config.train.device, "train.device")
    dumps = storage.locate(str(config.out)) / FLIGHT_RECORDER
    timeout = config.parallel.timeout
    with (
        process_group(rank_info, device, timeout, report_error, listener, dumps) as comm,
        muted(rank_info.rank > 0),
    ):
        return train_rank(config, comm, callbacks, branch)


def _child_main(
    code: UserCode, settings: dict[str, Any], branch: Branch | None, *args: Any
) -> dict[str, Any]:
    code.register()
    train = partial(_train_in_process_group, branch=branch)
    return train(Config.parse(settings), *args)


def _spawn_ranks(
    config: Config, callbacks: Sequence[Callback], branch: Branch | None
) -> dict[str, Any]:
    from pretrainer.parallel.spawn import run_ranks

    count = config.parallel.processes
    if config.train.device == "cuda":
        import torch

        if count > (gpus := torch.cuda.device_count()):
            raise UserError(
                f"parallel.processes: this machine has {gpus} GPUs, not {count}. Lower it, or "
                "start the ranks on several machines with torchrun or Slurm."
            )
    code = UserCode.used_by([config])
    needs_main = callbacks_need_main(callbacks, "parallel.processes") or "__main__" in code.imports
    work = partial(_child_main, code, config.plain(), branch, callbacks)
    return run_ranks(work, count, PRELOAD, needs_main=needs_main)


def print_error(error: PretrainerError) -> None:
    """Print an error that cannot be raised, even on a rank whose output is muted."""
    with muted(False):
        notice(f"Error: {error}")


def check_before_launch(config: Config, world_size: int, is_branch: bool = False) -> None:
    """Raise for the mistakes in a config that show without its data and without torch."""
    new = not (is_branch or may_hold_run(str(config.out)))
    parallel_checks.check_config(config, world_size, new=new)
    check_cuda_graphs(config, build_parallel_dims(config.parallel, world_size))
    preflight.require_extras(config)


def launch(
    config: Config, callbacks: Sequence[Callback] = (), branch: Branch | None = None
) -> dict[str, Any]:
    """Call `train_rank` on every rank of the run, and return its result."""
    rank_info = find_rank_info()
    world_size = rank_info.size if rank_info else config.parallel.processes
    with report_error_once():
        preflight.require_callbacks(callbacks)
        check_before_launch(config, world_size, is_branch=branch is not None)
    # Offloading uses FSDP, which needs a process group even in a single process.
    if rank_info or (world_size == 1 and config.parallel.offload):
        rank_info = rank_info or RankInfo()
        return _train_in_process_group(config, callbacks, rank_info, print_error, branch=branch)
    if world_size > 1:
        return _spawn_ranks(config, callbacks, branch)
    return train_rank(config, SINGLE_PROCESS, callbacks, branch)
