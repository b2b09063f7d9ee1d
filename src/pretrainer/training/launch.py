"""Running a config in this process, in several that it starts, or as one rank of a launcher's."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core import storage
from pretrainer.core.console import muted, notice
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.models.hf_wrapper.registry import CUSTOM
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.launchers import RankInfo, find_rank_info, told_once
from pretrainer.training.config import Config
from pretrainer.training.planning import parallel_checks
from pretrainer.training.preflight import start

PRELOAD = ["pretrainer.training.launch", "pretrainer.training.run", "torch.distributed.fsdp"]
PRELOAD += [
    "pretrainer.training.step.pipeline",
    "pretrainer.parallel.process_group",
    "torch._dynamo",
]


def _as_rank(
    config: Config, seat: RankInfo, report: Callable[[Any], None], listener: int | None = None
) -> dict[str, Any]:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it traces every closed connection
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.hangs import FLIGHT_RECORDER
    from pretrainer.parallel.process_group import process_group

    device = pick_device(config.train.device, "train.device")
    dumps = storage.locate(str(config.out)) / FLIGHT_RECORDER
    with (
        process_group(seat, device, config.parallel.timeout, report, listener, dumps) as comm,
        muted(seat.rank > 0),
    ):
        return start(config, comm)


def _as_child(
    modules: list[str], classes: dict[str, dict[str, str]], settings: dict[str, Any], *place: Any
) -> dict[str, Any]:
    for kind, entries in classes.items():
        for model_type, entry in entries.items():
            CUSTOM[kind].add(model_type, entry)
    for name in modules:  # which register the user's own parts
        importlib.import_module(name)
    return _as_rank(Config.parse(settings), *place)


def _in_processes(config: Config) -> dict[str, Any]:
    from pretrainer.parallel.spawn import run_ranks

    count = config.parallel.processes
    if config.train.device == "cuda":
        import torch

        if count > (found := torch.cuda.device_count()):
            raise UserError(
                f"parallel.processes: this machine has {found} GPUs, not {count}. Lower it, or "
                "start the ranks on several machines with torchrun or Slurm."
            )
    parts: list[Any] = [OBJECTIVES[config.objective.name]]
    parts += [SCHEDULES[config.optim.schedule]] if config.optim.schedule != "auto" else []
    modules = [part.__module__ for part in parts]
    classes = {kind: table.places() for kind, table in CUSTOM.items()}
    homes = [x.partition(":")[0] for entries in classes.values() for x in entries.values()]
    work = partial(_as_child, modules, classes, config.plain())
    return run_ranks(work, count, PRELOAD, needs_main="__main__" in modules + homes)


def tell(error: PretrainerError) -> None:
    """Print a failure that cannot be raised, on whichever rank has found it."""
    with muted(False):
        notice(f"Error: {error}")


def launch(config: Config) -> dict[str, Any]:
    assert config.out is not None
    seat = find_rank_info()
    ranks = seat.size if seat else config.parallel.processes
    with told_once():
        new = "://" not in config.out and not os.path.exists(
            os.path.expanduser(f"{config.out}/{store.RUN}")
        )
        parallel_checks.require_config(config, ranks, new)
    if seat or (ranks == 1 and config.parallel.offload):  # FSDP wants a process group even alone
        return _as_rank(config, seat or RankInfo(), tell)
    return _in_processes(config) if ranks > 1 else start(config, SINGLE_PROCESS)
