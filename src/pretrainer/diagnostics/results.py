"""The input and the result of a check, and the merging of all ranks' results."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pretrainer.core.errors import PretrainerError, first_line
from pretrainer.parallel.comm import Comm
from pretrainer.training.config import Config


@dataclass(frozen=True)
class Context:
    """What a check runs with: the run's config, and this rank's device and communicator."""

    config: Config
    device: torch.device
    comm: Comm
    ranks: int = 1  # the job's world size, even if its ranks could not connect


class Finding(NamedTuple):
    """The result of a check on one rank. The check has failed if `fix` is set."""

    detail: str
    fix: str | None = None
    skipped: bool = False


class Check(NamedTuple):
    name: str
    run: Callable[[Context], Finding]
    fix: str  # the advice to show if `run` raises an exception


def run_check(check: Check, context: Context) -> Finding:
    """Run a check on this rank, and turn any error into a finding."""
    try:
        return check.run(context)
    except PretrainerError as error:  # its last sentence is the fix
        detail, _, fix = str(error).rpartition(". ")
        return Finding(detail, fix) if detail else Finding(str(error), check.fix)
    except Exception as error:
        return Finding(first_line(getattr(error, "inner_exception", error)), check.fix)


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = ", ".join(f"{rank} on {hosts[rank]}" for rank in ranks[:4])
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {names}{more}"


def host_names(comm: Comm) -> list[str]:
    return comm.all_gather_object(socket.gethostname())


def merge_findings(name: str, findings: Sequence[Finding], hosts: Sequence[str]) -> dict[str, Any]:
    """Merge all ranks' findings, showing the first failure or else the finding of rank 0."""
    failed = [rank for rank, finding in enumerate(findings) if finding.fix]
    detail, fix, skipped = findings[failed[0] if failed else 0]
    if 0 < len(failed) < len(findings):
        detail += f" ({name_ranks(failed, hosts)})"
    return {
        "name": name,
        "ok": not failed,
        "skipped": skipped,
        "detail": detail,
        "fix": fix,
        "failed_ranks": failed,
    }
