"""How long `--help`, a config error and the first step of a run take."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import DATA, pretrainer, table

STEPS = (10, 2000)


def seconds(*words: object, until: str = "") -> float:
    """Time a Python process to its end, or to the first line of its log that holds `until`."""
    started = time.perf_counter()
    line = [sys.executable, *map(str, words)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        for logged in process.stderr:
            if until and until.encode() in logged:
                process.kill()
                return time.perf_counter() - started
    if until:
        sys.exit(f"{line} never logged {until!r}")
    return time.perf_counter() - started


def main() -> None:
    ours = ["-m", "pretrainer"]
    jobs = {
        "Python alone": (["-c", "pass"], ""),
        "importing the Trainer": (["-c", "from transformers import Trainer"], ""),
        "--help": ([*ours, "--help"], ""),
        "a config error": ([*ours, "train", "data.train=a", "out=b", "train.stpes=1"], ""),
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PRETRAINER_CACHE"] = scratch
        for step in STEPS:
            words = ["train", "demo", f"out={Path(scratch, str(step))}", "train.steps=1M"]
            words += ["model={layers: 1, width: 16}", "data.seq_len=8", "train.batch_size=2"]
            words += ["train.compile=false", "tokenizer.vocab_size=300"]
            pretrainer(*words, f"train.stop_at={step}")
            jobs[f"resume at step {step:,}, to the end of the next"] = (
                [*ours, *words],
                f"step {step + 1}/",
            )
        new, rounds = Path(scratch, "new"), []
        for name, keys in {"2,000 steps": ["train.steps=2000"], "every default": []}.items():
            words = ["train", f"data.train={DATA / 'english' / 'train.txt'}", *keys]
            pretrainer(*words, f"out={new / 'warm' / name}", "train.stop_at=1")
            first = [*ours, *words, f"out={new / name}"]
            jobs[f"a new run with {name}, to the end of its first step"] = first, "step 1/"
        for _ in range(3):
            shutil.rmtree(new)
            rounds.append({name: seconds(*words, until=x) for name, (words, x) in jobs.items()})
    rows = [{"": name, "seconds": f"{median(r[name] for r in rounds):.2f}"} for name in jobs]
    table("Latency, the median of 3", rows)


if __name__ == "__main__":
    main()
