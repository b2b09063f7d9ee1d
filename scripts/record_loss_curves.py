"""Record the loss curves that guard the defaults' quality: python scripts/record_loss_curves.py

Each case trains on real data with a token budget, and leaves the model, the optimizer and the
learning rate to `auto`. Record the curves again only when a default is changed on purpose.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import pretrainer

ROOT = Path(__file__).parents[1]
CURVES = ROOT / "tests" / "quality" / "loss_curves.json"
POINTS = 6  # of a curve, each the mean training loss over an equal share of the steps
# These would otherwise depend on the machine.
FIXED = ["train.device=cpu", "train.precision=fp32", "train.compile=false"]
# For each objective: the training file, the number of its records to use, and the token budget.
CASES = {
    "lm": ("english/train.txt", 60, "200k"),
    "mlm": ("english/train.txt", 60, "200k"),
    "mt": ("parallel/train.tsv", 4000, "120k"),
}


def measure(objective: str, corpus: Path, out: Path) -> dict[str, Any]:
    """Train one case, and return its smoothed training losses and its validation loss."""
    _, records, tokens = CASES[objective]
    config = {"objective": objective, "data": {"train": corpus, "max_records": records}, "out": out}
    result = pretrainer.train(config, f"train.tokens={tokens}", *FIXED)
    lines = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    edges = [len(losses) * point // POINTS for point in range(POINTS + 1)]
    means = [statistics.mean(losses[edges[n] : edges[n + 1]]) for n in range(POINTS)]
    return {
        "steps": len(losses),
        "parameters": result["parameters"],
        "training_loss": [round(mean, 4) for mean in means],
        "validation_loss": round(result["valid"]["loss"], 4),
    }


def main() -> None:
    data = ROOT.parent / "shared" / "data"
    with tempfile.TemporaryDirectory() as scratch:
        curves = {
            objective: measure(objective, data / file, Path(scratch, objective))
            for objective, (file, _, _) in CASES.items()
        }
    CURVES.write_text(json.dumps(curves, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
