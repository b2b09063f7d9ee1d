"""Compares a distilled student with the same model trained plainly, at equal tokens and equal time.

It trains its own teacher on the English books, and scores every model on their test split. Time is
the CPU time of the training steps, on one thread, so other work on the machine hardly affects it.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from common import DATA, table

import pretrainer

ENGLISH = (DATA / "english").absolute()
SHARED = [
    f"data.train={ENGLISH / 'train.txt'}",
    f"data.valid={ENGLISH / 'valid.txt'}",
    "data.seq_len=128",
    "train.precision=fp32",
    "train.compile=false",
]
TEACHER = ["model.layers=3", "model.width=128", "tokenizer.vocab_size=2048"]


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
        clock = CpuClock()
        run = [f"out={name}", f"train.tokens={tokens}", f"train.seed={seed}"]
        result = pretrainer.train(None, *SHARED, *keys, *run, callbacks=[clock])
        figures = {"tokens": result["tokens"], "seconds": clock.seconds}
        stored.write_text(json.dumps(figures | {"valid": result["valid"]["bits_per_byte"]}))
    return json.loads(stored.read_text())
