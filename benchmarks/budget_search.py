"""Finds the shortest run of Pretrainer that reaches a peer's validation score.

Only whole runs count, each with its own complete schedule. A run is repeated with other budgets,
and the shortest one that reaches the target is the result. Nothing is interpolated.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import PEER_SIZE, pretrainer

CLOSE_ENOUGH = 0.012  # of the target; a shorter run would gain little
Result = dict[str, Any]


@dataclass
class BudgetSearch:
    corpus: Path  # a folder with train.txt and valid.txt
    scratch: Path
    tries: int
    seed: int = 0
    metric: str = "bits_per_byte"
    slope: float = 0.065  # the share by which the score falls when a budget grows e times

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def train(self, keys: Sequence[str]) -> Result:
        out = self.new_folder()
        data = [f"data.{split}={self.corpus / split}.txt" for split in ("train", "valid")]
        rest = ["validation.every=null", f"train.seed={self.seed}", f"out={out}"]
        result = pretrainer("train", *data, *keys, *rest)
        shape = json.loads((out / "run.json").read_text())["architecture"]
        size = {key: shape[key] for key in PEER_SIZE}
        result |= {"score": result["valid"][self.metric], "size": size}
        print(f"  Pretrainer: {describe(result)}", flush=True)
        return result

    def soonest(self, target: Result, keys: Sequence[str], unit: str, budget: float) -> Result:
        """Search for the least `train.UNIT` that reaches the target, starting from `budget`."""
        results = []
        for _ in range(self.tries):
            amount = round(budget, 4 if unit == "minutes" else None)
            results.append(self.train([*keys, f"train.{unit}={amount}"]) | {"budget": amount})
            gap = results[-1]["score"] / target["score"] - 1
            if -CLOSE_ENOUGH < gap <= 0:
                break
            budget *= math.exp((gap + CLOSE_ENOUGH / 3) / self.slope)
        reached = [result for result in results if result["score"] <= target["score"]]
        return min(reached, key=lambda result: result["seconds"], default=results[-1])


def describe(result: Result) -> str:
    return (
        f"{result['size']['layers']} x {result['size']['width']}, {result['tokens'] / 1e3:,.0f}k "
        f"tokens, {result['score']:.3f} in {result['seconds']:.1f} s"
    )


def comparison(name: str, theirs: Result, ours: Result) -> dict[str, str]:
    """Return a row of the table of results."""
    sooner = f"{theirs['seconds'] / ours['seconds']:.1f}"
    return {
        "": name,
        "peer": describe(theirs),
        "Pretrainer": describe(ours),
        "times sooner": sooner if ours["score"] <= theirs["score"] else "not reached",
    }
