"""Lists the scenarios, divides the kills among them, and runs them side by side."""

import atexit
import json
import os
import random
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .branch import Branch
from .curation import Curation
from .forking import end_with
from .scenario import Outcome, Scenario
from .stages import Stages
from .training import FSDP, Training
from .workspace import has_own_mounts, workspace
from common import table


class Entry(NamedTuple):
    kind: type[Scenario]
    share: int  # of the kills, in per cent if all scenarios run
    keys: Sequence[str] = ()


EXPERTS = ["model.family=qwen3_moe", "model.experts=4", "model.active_experts=2"]
# The slowest come first, so that scenarios that run side by side end at about the same time.
SCENARIOS = {
    "fsdp": Entry(Training, 12, FSDP),
    "context": Entry(Training, 10, ["parallel.processes=2", "parallel.context=2"]),
    "expert-parallel": Entry(Training, 10, [*EXPERTS, "parallel.processes=2", "parallel.expert=2"]),
    "curate-2": Entry(Curation, 10, ["engine.workers=2"]),
    "curate-1": Entry(Curation, 8, ["engine.workers=1"]),
    "stages": Entry(Stages, 14),
    "branch": Entry(Branch, 14),
    "single": Entry(Training, 14),
    "experts": Entry(Training, 8, EXPERTS),
}


def divide(kills: int, names: Sequence[str]) -> dict[str, int]:
    """Return the kills of each scenario that gets any. They add up to `kills`."""
    shares = {name: entry.share for name, entry in SCENARIOS.items() if name in names}
    counts, shares_left = {}, sum(shares.values())
    for name, share in shares.items():
        if count := round(kills * share / shares_left):
            counts[name] = count
        kills, shares_left = kills - count, shares_left - share
    return counts


def _run_scenario(name: str, kills: int, seed: int) -> None:
    """Run a scenario in a folder of its own, and write its outcome beside that folder."""
    started, entry = time.monotonic(), SCENARIOS[name]
    scenario = entry.kind(entry.keys, kills, random.Random(f"{seed} {name}"))
    with workspace(Path(name), run_megabytes=32 + 2 * kills):
        try:
            scenario.soak()
        except Exception:
            scenario.faults.append(f"it could not go on:\n{traceback.format_exc()}")
        finally:  # so that the faults so far are seen even if the soak is stopped
            for fault in scenario.faults:
                print(f"{name}: {fault}", file=sys.stderr, flush=True)
        outcome = scenario.outcome()
    seconds = round(time.monotonic() - started)
    outcome.sections.append({"seconds": seconds})
    Path(f"{name}.json").write_text(json.dumps(asdict(outcome)))
    summary = f"{name}: {outcome.kills} kills and {len(outcome.faults)} faults in {seconds} s"
    print(summary, file=sys.stderr, flush=True)


def _run_side_by_side(counts: Mapping[str, int], jobs: int, seed: int) -> dict[str, Outcome]:
    running: set[int] = set()
    try:
        for name, kills in counts.items():
            if len(running) == jobs:
                running.remove(os.wait()[0])
            if not (process := os.fork()):
                atexit._clear()
                end_with(partial(_run_scenario, name, kills, seed))
            running.add(process)
        while running:
            running.remove(os.wait()[0])
    finally:
        for process in running:
            os.kill(process, signal.SIGTERM)
            os.waitpid(process, 0)
    return {name: Outcome(**json.loads(Path(f"{name}.json").read_text())) for name in counts}


def _print_table(title: str, outcomes: Mapping[str, Outcome]) -> None:
    """Print a column for each scenario, with the rows that any of them has."""
    lines = []
    for sections in zip(*(outcome.sections for outcome in outcomes.values()), strict=True):
        for row in sorted(set().union(*sections)):
            cells = (section.get(row, "") for section in sections)
            lines.append({"": row} | dict(zip(outcomes, cells, strict=True)))
    table(title, lines)


def soak_kills(counts: Mapping[str, int], jobs: int, seed: int) -> list[str]:
    """Run each scenario with its number of kills, print the results, and return the faults."""
    outcomes = _run_side_by_side(counts, jobs, seed)
    curation = {name: x for name, x in outcomes.items() if SCENARIOS[name].kind is Curation}
    training = {name: x for name, x in outcomes.items() if name not in curation}
    if training:
        full = "ENOSPC on a tmpfs" if has_own_mounts() else "a limit on the size of files"
        _print_table(f"Training, in which a full disk is {full}", training)
    if curation:
        _print_table("Curation", curation)
    faults = [f"{name}: {fault}" for name, x in outcomes.items() for fault in x.faults]
    kills = sum(outcome.kills for outcome in outcomes.values())
    print(f"\nSeed {seed}: {kills:,} kills of live processes, and {len(faults)} faults", flush=True)
    return faults
