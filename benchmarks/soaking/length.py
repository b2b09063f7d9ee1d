"""Measures whether a run's steps, resumes and memory cost more when it is ten times as long."""

import random
import shutil
from collections.abc import Sequence
from pathlib import Path

from .attempt import run_unharmed
from .corpora import CORPUS, write_training_corpus
from .phases import BACKGROUND
from .training import FSDP, KEYS
from .workspace import workspace
from common import table


def _cost(keys: Sequence[str], steps: int) -> dict[str, float]:
    """Return rank 0's CPU seconds and any rank's memory, in an unbroken run and in a resume."""
    words = ["train", "out=long", *KEYS, *keys, f"train.steps={steps}"]
    words += ["checkpoint.every=25", "validation.every=25", "checkpoint.background=true"]
    whole, again = run_unharmed(words), run_unharmed(words)
    spans = whole.spans()
    seconds = {name: sum(span.cpu for span in each) for name, each in spans.items()}
    found = {"steps, s": seconds["steps"], "saving, s": seconds["saving"] + seconds[BACKGROUND]}
    found |= {f"{name}, s": seconds[name] for name in ("validation", "report")}
    resumed = (x for x in again.events if x.phase == "last validation" and x.rank == 0)
    found["a resume, s"] = next(resumed).cpu
    found["report.html, kB"] = Path("long/report.html").stat().st_size / 1e3
    for tenth in (2, 5, 10):
        within = range((tenth - 1) * steps // 10, tenth * steps // 10)
        times = [spans["steps"][index].cpu for index in within]
        found[f"fastest step in tenth {tenth}, ms"] = 1e3 * min(times)
        taken = (x.memory for x in whole.events if x.phase == "steps" and x.step - 1 in within)
        found[f"memory in tenth {tenth}, MB"] = max(taken) / 1e6
    found["memory at the end, MB"] = max(x.memory for x in whole.events if x.step == steps) / 1e6
    shutil.rmtree("long")
    return found


def soak_length(steps: int, seed: int) -> list[str]:
    """Print the costs of short and long runs, and return the faults."""
    columns, faults = {}, []
    with workspace(Path("length"), run_megabytes=1):
        write_training_corpus(CORPUS, random.Random(seed))
        _cost([], 50)  # which fills the cache
        for layout, keys, short in (("1 process", [], steps), ("2 ranks", FSDP, steps // 3)):
            for count in (short, 10 * short):
                found = columns[f"{layout}, {count:,} steps"] = _cost(keys, count)
            if found["memory in tenth 10, MB"] > found["memory in tenth 5, MB"] + 2:
                faults.append(f"{layout}: memory grows")
    rows = [{"": row} | {name: f"{x[row]:.4g}" for name, x in columns.items()} for row in found]
    table("Ten times the length", rows)
    return faults
