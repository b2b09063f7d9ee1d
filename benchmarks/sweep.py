"""A grid's trials side by side, against one after another: python benchmarks/sweep.py

It tries two learning rates for each core. The arguments are `key=value` overrides.
"""

import sys
import tempfile
import time

from pretrainer.core.processes import usable_cores

from common import DATA, pretrainer, table

KEYS = [
    *(f"data.train={DATA / 'english' / 'train.txt'}", "tokenizer.vocab_size=2048"),
    *("model.layers=2", "model.width=128", "data.seq_len=128", "train.batch_size=8"),
    *("train.steps=100", "train.device=cpu", *sys.argv[1:]),
]


def loop_of_runs(folder: str, learning_rates: list[float]) -> list[float]:
    """Train as a shell's loop would, with a command for each run."""
    runs = [
        pretrainer("train", *KEYS, f"optim.lr={x}", f"out={folder}/{x}") for x in learning_rates
    ]
    return [run["valid"]["loss"] for run in runs]


def sweep(folder: str, learning_rates: list[float], *keys: str) -> list[float]:
    grid = f"--grid=optim.lr={learning_rates}"
    return [
        row["loss"] for row in pretrainer("sweep", *KEYS, *keys, f"out={folder}", grid)["trials"]
    ]


def main() -> None:
    count = 2 * usable_cores()
    learning_rates = [round(0.002 * 16 ** (index / count), 5) for index in range(count)]
    ways = {
        "a loop of `train` commands": loop_of_runs,
        "`sweep`, one after another": lambda *args: sweep(*args, "engine.trials=1"),
        "`sweep`, side by side": sweep,
    }
    pretrainer("prepare", *KEYS)
    seconds, losses = {}, {}
    for name, way in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            losses[name] = way(folder, learning_rates)
            seconds[name] = time.perf_counter() - started
    loop = next(iter(ways))
    rows = [
        {
            "way": name,
            "seconds": f"{seconds[name]:.1f}",
            "speed-up": f"{seconds[loop] / seconds[name]:.2f}",
            "best loss": f"{min(losses[name]):.4f}",
        }
        for name in ways
    ]
    table(f"{count} trials on {usable_cores()} cores, from start to exit", rows)


if __name__ == "__main__":
    main()
