"""Fine-tuning beside the Trainer with the same settings, and what pre-training adds to it."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import yaml

from common import DATA, HERE, machine, pretrainer, run, table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FEW = 2000  # labelled records after pre-training


class Task(NamedTuple):
    name: str
    metric: str
    epochs: int
    ending: str = "tsv"


TASKS = {
    "sst2": Task("classifier", "acc", 1),
    "stsb": Task("regression", "spearman", 1),
    "wnut17": Task("ner", "f1", 2, "conll"),
    "goemotions": Task("multi_label", "f1", 2),
}


def files(data: Path, name: str) -> list[Path]:
    return [data / "tasks" / name / f"{part}.{TASKS[name].ending}" for part in ("train", "dev")]


def tuned(data: Path, name: str, out: str, *keys: object) -> dict[str, Any]:
    """Both sides are scored once, after their last step."""
    train, valid = files(data, name)
    keys += (f"data.train={train}", f"data.valid={valid}", "validation.every=null", f"out={out}")
    return pretrainer("finetune", TASKS[name].name, *keys)


def as_arguments(config: dict[str, Any]) -> dict[str, Any]:
    optim, train = config["optim"], config["train"]
    assert (optim["name"], optim["schedule"]) == ("adamw", "linear")
    return {
        "learning_rate": optim["lr"],
        "warmup_steps": round(optim["warmup"] * train["steps"]),
        "weight_decay": optim["weight_decay"],
        "max_grad_norm": optim["clip"],
        "max_steps": train["steps"],
        "per_device_train_batch_size": train["batch_size"],
        "bf16": train["precision"] == "bf16",
        "seed": train["seed"],
    }


def beside_the_trainer(data: Path, name: str, seed: int) -> dict[str, object]:
    task, started = TASKS[name], time.perf_counter()
    ours = tuned(
        data, name, name, f"model.path={MODEL}", f"train.epochs={task.epochs}", f"train.seed={seed}"
    )
    middle, settings = (
        time.perf_counter(),
        as_arguments(yaml.safe_load(Path(name, "config.yaml").read_text())),
    )
    theirs = run(HERE / "peer_tasks.py", name, MODEL, *files(data, name), json.dumps(settings))
    whole, other = middle - started, time.perf_counter() - middle
    return {
        "": f"{name}, {task.epochs} epoch{'s' * (task.epochs > 1)}",
        "metric": task.metric,
        "ours": f"{100 * ours['valid'][task.metric]:.1f}",
        "Trainer": f"{100 * theirs['score']:.1f}",
        "seconds": f"{whole:.0f} against {other:.0f}",
        "sooner": f"{other / whole:.2f}×",
        "steps alone": f"{theirs['seconds'] / ours['seconds']:.2f}×",
    }


def chain(data: Path, minutes: float) -> list[dict[str, object]]:
    """Pre-train on the training files' texts, without their labels. No held-out text is seen."""
    texts = [f"{{path: {files(data, 'sst2')[0]}, text_field: sentence}}"]
    size = ["model.layers=2", "model.width=128"]
    pretrainer(
        "train",
        "objective=mlm",
        "objective.mask_rate=0.15",
        f"data.train=[{', '.join(texts)}]",
        "data.seq_len=64",
        *size,
        f"train.minutes={minutes}",
        "out=encoder",
    )
    starts = {
        "random weights": [*size, "tokenizer.path=encoder"],
        f"{minutes:g} minutes of mlm": ["model.path=encoder"],
    }
    rows = []
    for start, keys in starts.items():
        each = [
            tuned(
                data,
                "sst2",
                f"{start}-{seed}",
                *keys,
                f"data.max_records={FEW}",
                "train.epochs=5",
                f"train.seed={seed}",
            )["valid"]["acc"]
            for seed in range(3)
        ]
        rows.append(
            {
                "from": start,
                "acc": f"{100 * fmean(each):.1f}",
                "by seed": ", ".join(f"{100 * x:.1f}" for x in each),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--tasks", nargs="*", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=3, help="of pre-training; 0 leaves it out")
    args, rows = parser.parse_args(), []
    data = args.data.resolve()
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in args.tasks:
            rows.append(beside_the_trainer(data, name, args.seed))
            print(rows[-1], flush=True)
        if rows:
            table(f"From {MODEL}, on each dev set", rows)
        if args.minutes:
            table(f"SST-2 from {FEW:,} labels", chain(data, args.minutes))


if __name__ == "__main__":
    main()
