"""What a check is given and what it finds, and how the findings of all ranks become one result."""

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
    config: Config
    device: torch.device
    comm: Comm
    ranks: int = 1  # of the job, even if they could not form a comm


class Finding(NamedTuple):
    """What one rank has found. A failure is a finding with a fix."""

    detail: str
    fix: str | None = None
    skipped: bool = False


class Check(NamedTuple):
    name: str
    run: Callable[[Context], Finding]
    fix: str  # for any error that `run` raises


def attempt(check: Check, context: Context) -> Finding:
    """Run a check on this rank, and turn any error into a finding."""
    try:
        return check.run(context)
    except PretrainerError as error:  # which ends with its own fix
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


def combined(name: str, findings: Sequence[Finding], hosts: Sequence[str]) -> dict[str, Any]:
    """Return a check's result: that of the first rank that failed, or else that of rank 0."""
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
