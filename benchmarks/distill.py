"""Compares a distilled student with the same model trained plainly, at equal tokens and equal time.

It trains its own teacher on the English books, and scores every model on their test split. Time is
the CPU time of the training steps, on one thread, so other work on the machine hardly affects it.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F

import pretrainer
from pretrainer.nn.config import Kernels
from pretrainer.nn.distillation_loss import LazyLogits, SoftTargets, distillation_score
from pretrainer.nn.kernels import has_c_kernels

from common import DATA, PLAIN_RECIPE, run, table

ENGLISH = (DATA / "english").absolute()
SHARED = [
    f"data.train={ENGLISH / 'train.txt'}",
    f"data.valid={ENGLISH / 'valid.txt'}",
    *PLAIN_RECIPE,
    "data.seq_len=128",
    "train.precision=fp32",
    "train.compile=false",
]
TEACHER = ["model.layers=3", "model.width=128", "tokenizer.vocab_size=2048"]
STUDENT = ["model.layers=2", "model.width=64"]
PLAIN = [*STUDENT, "tokenizer.path=teacher"]
DISTILLED = [*STUDENT, "objective=distill", "objective.teacher=teacher"]
CLASSES = 32768  # in the measurement of memory
Runs = Mapping[str, Mapping[str, float]]  # the figures of each run, by its name


class CpuClock(pretrainer.Callback):
    """Adds up the CPU time of a run's steps, without its start-up and validation."""

    seconds = 0.0

    def on_start(self, run: Any) -> None:
        self._last = time.process_time()

    def on_step(self, run: Any, step: int, metrics: Any) -> None:
        self.seconds += time.process_time() - self._last
        self.on_start(run)

    def on_validation(self, run: Any, step: int, metrics: Any) -> None:
        self.on_start(run)


def measure(name: str, keys: Sequence[str], tokens: int, seed: int = 0) -> dict[str, float]:
    """Train the run `name` in the current folder, unless its figures are already stored there."""
    stored = Path(f"{name}.json")
    if not stored.exists():
        if Path(name).exists():  # a resume would count only the rest of its time
            sys.exit(f"{Path(name).absolute()} is unfinished. Delete it.")
        clock = CpuClock()
        own = [f"out={name}", f"train.tokens={tokens}", f"train.seed={seed}"]
        result = pretrainer.train(None, *SHARED, *keys, *own, callbacks=[clock])
        figures = {"tokens": result["tokens"], "seconds": clock.seconds}
        stored.write_text(json.dumps(figures | {"valid": result["valid"]["bits_per_byte"]}))
    return json.loads(stored.read_text())


def tune(tokens: int, settings: Sequence[str], weak: bool) -> None:
    """Compare the objective's options on the validation split.

    A `weak` teacher is the student's own model, trained plainly on equal tokens with another seed.
    """
    if weak:
        measure("plain-1", PLAIN, tokens, seed=1)
    rows = []
    for setting in settings:
        temperature, weight = setting.split(",")
        keys = [
            *DISTILLED,
            f"objective.temperature={temperature}",
            f"objective.label_weight={weight}",
        ]
        keys += ["objective.teacher=plain-1"] if weak else []
        name = f"{'weak' if weak else 'tune'}-{temperature}-{weight}"
        score = measure(name, keys, tokens)["valid"]
        rows.append({"temperature": temperature, "label weight": weight, "valid": f"{score:.4f}"})
    table(f"Bits per byte after {tokens:,} tokens", rows)


def summary(label: str, runs: Runs) -> dict[str, object]:
    scores = [pretrainer.evaluate(name, ENGLISH / "test.txt")["bits_per_byte"] for name in runs]
    return {
        "": label,
        "tokens": f"{mean(run['tokens'] for run in runs.values()) / 1e6:.2f}M",
        "CPU seconds": f"{mean(run['seconds'] for run in runs.values()):.0f}",
        "bits per byte": f"{mean(scores):.3f}",
        "by seed": ", ".join(f"{score:.3f}" for score in scores),
    }


def compare(teacher: Mapping[str, float], tokens: int, seeds: int) -> None:
    def repeated(name: str, keys: Sequence[str], budget: float, count: int = seeds) -> Runs:
        return {f"{name}-{n}": measure(f"{name}-{n}", keys, round(budget), n) for n in range(count)}

    def seconds(runs: Runs) -> float:
        return mean(run["seconds"] for run in runs.values())

    def speed(runs: Runs) -> float:
        return mean(run["tokens"] for run in runs.values()) / seconds(runs)

    distilled = repeated("distilled", DISTILLED, tokens)
    plain = repeated("plain", PLAIN, tokens)
    # A longer run gets a larger batch, which is faster, so its speed is measured first.
    pilot = repeated("pilot", PLAIN, speed(plain) * seconds(distilled), count=1)
    longer = repeated("longer", PLAIN, speed(pilot) * seconds(distilled))
    with_teacher = seconds(distilled) + teacher["seconds"]
    longest = repeated("longest", PLAIN, speed(longer) * with_teacher, count=1)
    results = {
        "Teacher": {"teacher": teacher},
        "Distilled student": distilled,
        "Plain, equal tokens": plain,
        "Plain, equal time": longer,
        "Plain, equal time with the teacher's training": longest,
    }
    table("Scored on test.txt", [summary(label, runs) for label, runs in results.items()])


def loss_memory(side: str, rows: int) -> dict[str, float]:
    """Return how far one forward and backward pass of the loss raises this process's peak RSS."""
    torch.manual_seed(0)
    student, teacher = (
        LazyLogits(torch.randn(rows, size), torch.randn(CLASSES, size) / size**0.5, None, None)
        for size in (64, 128)
    )
    student.hidden.requires_grad_()
    student.weight.requires_grad_()
    labels = torch.randint(CLASSES, (rows,))
    kernels = Kernels(native=side == "chunked, in C" and has_c_kernels())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if side == "whole logits":
        ours, theirs = ((x.hidden @ x.weight.T).log_softmax(1) for x in (student, teacher))
        kl = F.kl_div(ours, theirs, reduction="sum", log_target=True)
        loss = (kl + F.nll_loss(ours, labels, reduction="sum")) / 2
    else:
        loss = distillation_score(student, labels, SoftTargets(teacher, 1, 0.5), kernels, True).loss
    loss.backward()
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {
        "loss": loss.item() / rows,
        "mb": added * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }


def compare_memory() -> None:
    rows = []
    for count, side in product((1024, 4096), ("whole logits", "chunked", "chunked, in C")):
        result = run(__file__, "--side", side, "--tokens", count)
        figures = {"loss": f"{result['loss']:.5f}", "added MB": f"{result['mb']:.0f}"}
        rows.append({"tokens": count, "": side} | figures)
    table(f"Peak memory of the loss over {CLASSES:,} classes", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500_000, help="the student's budget")
    parser.add_argument("--teacher-tokens", type=int, default=2_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", help="a folder that keeps the runs, to reuse for equal budgets")
    parser.add_argument("--tune", nargs="+", metavar="TEMPERATURE,WEIGHT")
    parser.add_argument("--weak", action="store_true", help="tune with a teacher of equal size")
    parser.add_argument("--memory", action="store_true", help="measure the loss's memory instead")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.side:
        print(json.dumps(loss_memory(args.side, args.tokens)))
    elif args.memory:
        compare_memory()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.makedirs(args.work or scratch, exist_ok=True)
            os.chdir(args.work or scratch)
            teacher = measure("teacher", TEACHER, args.teacher_tokens)
            if args.tune:
                tune(args.tokens, args.tune, args.weak)
            else:
                compare(teacher, args.tokens, args.seeds)


if __name__ == "__main__":
    main()
