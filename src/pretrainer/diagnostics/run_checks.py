"""Runs the checks: in this process, in ranks that it starts, or as one rank under a launcher."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from pretrainer.core.console import muted, notice
from pretrainer.core.errors import RESUME_HINT, PretrainerError, UserError
from pretrainer.diagnostics import cluster, compute, disks
from pretrainer.diagnostics.results import (
    Check,
    Context,
    Finding,
    host_names,
    merge_findings,
    run_check,
)
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.parallel.device import pick_device, reproducible
from pretrainer.parallel.launchers import RankInfo, find_rank_info
from pretrainer.parallel.process_group import CannotConnect, TooFewOpenFiles, process_group
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.config import Config
from pretrainer.training.launch import PRELOAD, print_error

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
MULTI_RANK_CHECKS = (cluster.NETWORK, cluster.COLLECTIVES, cluster.BANDWIDTH, cluster.RANKS)
CHECK_FOR_ERROR = {  # which check is marked as failed when this error ends the job
    CannotConnect: cluster.NETWORK,
    TooFewOpenFiles: cluster.OPEN_FILES,
    UserError: compute.DEVICES,
    PretrainerError: cluster.COLLECTIVES,
}
TIMEOUT = 60.0  # seconds without progress, unless parallel.timeout is given
COMPILE_TIMEOUT = 300.0  # extra seconds for the compilation check


def _device(config: Config) -> torch.device:
    """Return the configured device, or the CPU if it is missing. The device check reports that."""
    try:
        return pick_device(config.train.device, "train.device")
    except UserError:
        return torch.device("cpu")


def _run_all(config: Config, comm: Comm, checks: Sequence[Check] = CHECKS) -> dict[str, Any]:
    """Run each check on every rank, and return the merged results."""
    rank_info = find_rank_info()
    ranks = rank_info.size if rank_info else config.parallel.processes
    context = Context(config, _device(config), comm, ranks)
    hosts = host_names(comm)
    results = []
    with reproducible(context.device, deterministic=False):
        for check in checks:
            notice(f"Checking {check.name.replace('_', ' ')}")
            with (
                comm.extend_timeout(COMPILE_TIMEOUT if check == compute.COMPILATION else 0),
                nullcontext() if check == disks.CACHE else disks.usable_cache(),
            ):
                gathered = comm.all_gather_object(run_check(check, context))
            findings = [Finding(*fields) for fields in gathered]
            results.append(merge_findings(check.name, findings, hosts))
    return {"ok": all(result["ok"] for result in results), "ranks": comm.size, "checks": results}


def _run_without_peers(config: Config, error: PretrainerError) -> dict[str, Any]:
    """Report the error that ended the job as a failed check, and run the single-rank checks."""
    message = str(error).removesuffix(f" {RESUME_HINT}")
    failed = next(check for cls, check in CHECK_FOR_ERROR.items() if isinstance(error, cls))

    def fail(context: Context) -> Finding:
        raise PretrainerError(message)

    def skip(context: Context) -> Finding:
        return Finding("the ranks are not connected", skipped=True)

    runs = dict.fromkeys(MULTI_RANK_CHECKS, skip) | {failed: fail}
    checks = [check._replace(run=runs.get(check, check.run)) for check in CHECKS]
    return _run_all(config, SINGLE_PROCESS, checks)


def _run_as_rank(
    settings: dict[str, Any],
    rank_info: RankInfo,
    report: Callable[[Any], None],
    listener: int | None = None,
) -> dict[str, Any]:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or torch logs every closed connection
    config = Config.parse(settings)
    device = _device(config)
    with (
        process_group(rank_info, device, config.parallel.timeout, report, listener) as comm,
        muted(rank_info.rank > 0),
    ):
        return _run_all(config, comm)


def run_checks(config: Config) -> dict[str, Any]:
    """Run all checks on the ranks that `config` would train on, and return the `doctor` result."""
    if "timeout" not in config.parallel.model_fields_set:
        config = config.replace(parallel=config.parallel.replace(timeout=TIMEOUT))
    rank_info = find_rank_info()
    count = config.parallel.processes
    try:
        if rank_info is None and count > 1:
            work = partial(_run_as_rank, config.plain())
            return run_ranks(work, count, PRELOAD, needs_main=False)
        if rank_info or _device(config).type == "cuda":  # NCCL is worth trying even on one GPU
            return _run_as_rank(config.plain(), rank_info or RankInfo(), print_error)
    except PretrainerError as error:
        return _run_without_peers(config, error)
    return _run_all(config, SINGLE_PROCESS)
