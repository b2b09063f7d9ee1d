"""The time that each candidate for the default causal model needs to reach `nanochat`'s loss.

The time is the product of two factors, which are measured separately. `loss` finds the tokens that
are needed, from whole runs, and does not depend on the machine's load. `speed` finds the seconds
per token, from steps taken in turns. Both add to the file `--results`, and print all that it holds.
"""

import argparse
import json
import math
import shutil
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

import pretrainer

from common import DATA, HERE, PLAIN_RECIPE, steady_speed, table, take_turns

REFERENCE = "nanochat"
# All but the last read the same tokens. `default` trains its own tokenizer, of the same size.
MODELS = {
    REFERENCE: ["model.family=nanochat"],
    "uncapped": ["model.family=nanochat", "model.logit_cap=0"],
    "qwen3": ["model.family=qwen3"],
    "default": [],
}
# The layers, the width, and about the tokens and the batch size of the runs in quality.py.
SIZES = {"2x64": (2, 64, 400_000, 4), "4x256": (4, 256, 180_000, 8)}
SHORTER = 0.7  # the share of the tokens in the run that shows how the loss falls with them
TIMED_STEPS = {"2x64": 100, "4x256": 20}
VOCABULARY, LENGTH = 8192, 256


class Comparison:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.scratch = path, scratch
        self.results = json.loads(path.read_text()) if path.exists() else {}

    def record(self, key: str, value: float) -> None:
        self.results[key] = value
        self.path.write_text(json.dumps(self.results, indent=2))
        print(f"{key}: {value:.4f}", flush=True)

    def keys(self, corpus: str, size: str, model: str) -> list[str]:
        layers, width, _, batch_size = SIZES[size]
        data = [f"data.{split}={DATA / corpus / split}.txt" for split in ("train", "valid")]
        data += [f"tokenizer.vocab_size={VOCABULARY}", f"data.seq_len={LENGTH}"]
        if model != "default":
            shared = self.scratch / corpus
            if not shared.exists():
                pretrainer.prepare(None, *data, *MODELS[REFERENCE], save=shared)
            data.append(f"tokenizer.path={shared}")
        shape = [f"model.layers={layers}", f"model.width={width}", f"train.batch_size={batch_size}"]
        quiet = ["validation.every=null", "checkpoint.export=false"]
        return [*data, *shape, *MODELS[model], *PLAIN_RECIPE, *quiet]

    def train(self, corpus: str, size: str, model: str, seed: int, share: float = 1.0) -> None:
        """Record the validation bits per byte of one whole run, unless they are known."""
        key, out = f"bits {corpus} {size} {model} {share} {seed}", self.scratch / "run"
        if key in self.results:
            return
        budget = [f"train.tokens={round(share * SIZES[size][2])}", f"train.seed={seed}"]
        result = pretrainer.train(None, f"out={out}", *self.keys(corpus, size, model), *budget)
        shutil.rmtree(out)
        self.record(key, result["valid"]["bits_per_byte"])

    def time_steps(self, size: str, models: list[str]) -> None:
        """Record each model's tokens per second, on which the text has no effect."""
        runs = {model: self.scratch / f"{size}-{model}" for model in models}
        steps = TIMED_STEPS[size]
        budget = [f"train.steps={steps + 1}", f"train.stop_at={steps}"]  # so it does not validate
        command = [HERE / "ours.py", "train", *budget]
        take_turns({x: [*command, f"out={runs[x]}", *self.keys("zh-tw", size, x)] for x in models})
        for model, out in runs.items():
            lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            speeds = [line["tokens_per_second"] for line in lines if "loss" in line]
            speed = steady_speed([1 / speed for speed in speeds], [1] * len(speeds))
            self.record(f"speed {size} {model}", speed)

    def bits(self, corpus: str, size: str, model: str, share: float = 1.0) -> dict[str, float]:
        """Return the recorded bits per byte by seed."""
        prefix = f"bits {corpus} {size} {model} {share} "
        return {k.removeprefix(prefix): x for k, x in self.results.items() if k.startswith(prefix)}

    def row(self, corpus: str, size: str, model: str) -> dict[str, str] | None:
        """Compare a model with the reference, seed by seed, or return None if a run is missing.

        Near one budget, bits per byte fall linearly in the logarithm of the tokens. The reference's
        shorter run gives that slope, which turns a gap in bits into a ratio of tokens.
        """
        own, reference = self.bits(corpus, size, model), self.bits(corpus, size, REFERENCE)
        shorter = self.bits(corpus, size, REFERENCE, SHORTER)
        gaps = [bits - reference[seed] for seed, bits in own.items() if seed in reference]
        if not gaps or not shorter:
            return None
        slope = mean(x - reference[seed] for seed, x in shorter.items()) / -math.log(SHORTER)
        tokens, least, most = (math.exp(pick(gaps) / slope) for pick in (mean, min, max))
        timed = "qwen3" if model == "default" else model
        speeds = [self.results.get(f"speed {size} {name}") for name in (REFERENCE, timed)]
        step = speeds[0] / speeds[1] if all(speeds) else math.nan
        return {
            "setting": f"{corpus}, {size}",
            "model": model,
            "seeds": str(len(gaps)),
            "bits per byte": f"{mean(own.values()):.4f}",
            "tokens": f"{tokens:.2f} ({least:.2f} to {most:.2f})",
            "seconds per token": f"{step:.2f}",
            "time": f"{tokens * step:.2f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["loss", "speed"])
    parser.add_argument("--results", type=Path, required=True, help="a JSON file to add to")
    parser.add_argument("--corpora", nargs="+", default=["english", "zh-tw"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args.results, Path(scratch))
        if "loss" in args.parts:
            for size, corpus in product(args.sizes, args.corpora):
                for seed, model in product(args.seeds, [REFERENCE, *args.models]):
                    comparison.train(corpus, size, model, seed)
                comparison.train(corpus, size, REFERENCE, args.seeds[0], SHORTER)
        if "speed" in args.parts:
            for size in args.sizes:
                comparison.time_steps(size, [model for model in MODELS if model != "default"])
    rows = [comparison.row(*setting) for setting in product(args.corpora, SIZES, MODELS)]
    if any(rows):
        table(f"Ratios to {REFERENCE}, at its bits per byte", list(filter(None, rows)))


if __name__ == "__main__":
    main()
