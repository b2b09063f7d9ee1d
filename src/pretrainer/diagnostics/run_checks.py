"""Running the checks in this process, in several that it starts, or as one rank of a launcher's."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from pretrainer.core.console import muted, notice
from pretrainer.core.errors import RESUMES, PretrainerError, UserError
from pretrainer.diagnostics import cluster, compute, disks
from pretrainer.diagnostics.results import Check, Context, Finding, attempt, combined, host_names
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import pick_device, reproducible
from pretrainer.parallel.launchers import RankInfo, find_rank_info
from pretrainer.parallel.process_group import CannotConnect, TooFewOpenFiles, process_group
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.config import Config
from pretrainer.training.launch import PRELOAD, tell

CHECKS = (
    compute.DEVICES,
    compute.PRECISION,
    compute.ATTENTION,
    compute.COMPILATION,
    cluster.NETWORK,
    cluster.COLLECTIVES,
    cluster.BANDWIDTH,
    cluster.RANKS,
    cluster.OPEN_FILES,
    disks.CACHE,
    disks.OUT,
)
NEED_THE_OTHERS = (cluster.NETWORK, cluster.COLLECTIVES, cluster.BANDWIDTH, cluster.RANKS)
BLAMED = {  # the check that fails, by the error that has ended the job
    CannotConnect: cluster.NETWORK,
    TooFewOpenFiles: cluster.OPEN_FILES,
    UserError: compute.DEVICES,
    PretrainerError: cluster.COLLECTIVES,
}
TIMEOUT = 60.0  # seconds without progress, unless parallel.timeout is given
TO_COMPILE = 300.0  # seconds beyond that


def _device(config: Config) -> torch.device:
    """Without the device that is asked for, its check fails and the others use the CPU."""
    try:
        return pick_device(config.train.device, "train.device")
    except UserError:
        return torch.device("cpu")


def _examine(config: Config, comm: Comm, checks: Sequence[Check] = CHECKS) -> dict[str, Any]:
    ranks = seat.size if (seat := find_rank_info()) else config.parallel.processes
    context, hosts, results = Context(config, _device(config), comm, ranks), host_names(comm), []
    with reproducible(context.device, deterministic=False):
        for check in checks:
            notice(f"Checking {check.name.replace('_', ' ')}")
            with (
                comm.extend_timeout(TO_COMPILE if check == compute.COMPILATION else 0),
                nullcontext() if check == disks.CACHE else disks.usable_cache(),
            ):
                findings = [Finding(*x) for x in comm.all_gather_object(attempt(check, context))]
            results.append(combined(check.name, findings, hosts))
    return {"ok": all(result["ok"] for result in results), "ranks": comm.size, "checks": results}


def _examine_alone(config: Config, error: PretrainerError) -> dict[str, Any]:
    """The ranks could not work together. Report why, and all that this process can check."""
    message = str(error).removesuffix(f" {RESUMES}")
    blamed = next(check for kind, check in BLAMED.items() if isinstance(error, kind))

    def fail(context: Context) -> Finding:
        raise PretrainerError(message)

    def skip(context: Context) -> Finding:
        return Finding("the ranks are not connected", skipped=True)

    runs = dict.fromkeys(NEED_THE_OTHERS, skip) | {blamed: fail}
    return _examine(config, SINGLE_PROCESS, [x._replace(run=runs.get(x, x.run)) for x in CHECKS])


def _as_rank(
    settings: dict[str, Any],
    seat: RankInfo,
    report: Callable[[Any], None],
    listener: int | None = None,
) -> dict[str, Any]:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it traces every closed connection
    config = Config.parse(settings)
    with (
        process_group(seat, _device(config), config.parallel.timeout, report, listener) as comm,
        muted(seat.rank > 0),
    ):
        return _examine(config, comm)


def run_checks(config: Config) -> dict[str, Any]:
    if "timeout" not in config.parallel.model_fields_set:
        config = config.replace(parallel=config.parallel.replace(timeout=TIMEOUT))
    seat, count = find_rank_info(), config.parallel.processes
    try:
        if seat is None and count > 1:
            return run_ranks(partial(_as_rank, config.plain()), count, PRELOAD, needs_main=False)
        if seat or _device(config).type == "cuda":  # NCCL is worth trying even on one GPU
            return _as_rank(config.plain(), seat or RankInfo(), tell)
    except PretrainerError as error:
        return _examine_alone(config, error)
    return _examine(config, SINGLE_PROCESS)
