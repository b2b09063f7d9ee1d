"""A mixture of 8 experts with 2 active, beside the Trainer and a dense model of its active size.

`speed` times steps, `loss` trains both models at equal tokens and at equal time, and `upcycling`
continues SmolLM2-135M with and without experts.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from common import (
    BASE,
    DATA,
    HERE,
    PEER_SIZE,
    PLAIN_RECIPE,
    machine,
    peer,
    peer_settings,
    pretrainer,
    table,
    take_turns,
)

EXPERTS, ACTIVE = 8, 2
VOCAB_SIZE, BATCH_SIZE, SEQ_LEN = 8192, 16, 256
MIXTURE = ["model.family=qwen3_moe", f"model.experts={EXPERTS}", f"model.active_experts={ACTIVE}"]
DENSE = ["model.family=qwen3"]
PEER_KERNELS = ("grouped_mm", "eager")  # `batched_mm` copies an expert's weights for each token


def speed(args: argparse.Namespace, scratch: Path) -> None:
    facts, tokenizer = machine(), scratch / "tokenizer"
    pretrainer("tokenizer", "train", tokenizer, "--data", args.corpus, "--vocab-size", VOCAB_SIZE)
    keys = [f"data.train={args.corpus}", f"tokenizer.path={tokenizer}", f"data.seq_len={SEQ_LEN}"]
    keys += [f"model.{key}={value}" for key, value in PEER_SIZE.items()]
    pretrainer("prepare", *keys)
    keys += [f"train.batch_size={BATCH_SIZE}", f"train.steps={args.steps}", "optim.name=adamw"]
    keys += ["validation.every=null"]
    expert_width = PEER_SIZE["ffn_width"] // ACTIVE
    work = {"vocab_size": VOCAB_SIZE, "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN}
    work |= {"corpus": args.corpus, "tokenizer": tokenizer, "steps": args.steps}
    work |= {"experts": EXPERTS, "active_experts": ACTIVE, "expert_width": expert_width}
    commands = {
        f"{label}, {kernel}": peer(**work, **setting, experts_implementation=kernel)
        for label, setting in peer_settings(facts).items()
        for kernel in PEER_KERNELS
    }
    peers = [label for label in commands if not any(text in label for text in args.without)]
    commands = {label: commands[label] for label in peers}
    models = {"mixture": [*MIXTURE, f"model.expert_width={expert_width}"], "dense": DENSE}
    variants = {
        "": ["train.compile=false"],
        ", compiled": ["train.compile=true"],
        ", Muon": ["train.compile=false", "optim.name=muon"],
    }
    for name, model in models.items():
        for suffix, own in variants.items():
            out = f"out={scratch / f'run-{len(commands)}'}"
            commands[f"Pretrainer, {name}{suffix}"] = [
                HERE / "ours.py",
                "train",
                *keys,
                *model,
                *own,
                out,
            ]
    results = take_turns(commands)
    speeds = {label: result["tokens_per_second"] for label, result in results.items()}
    fastest = max(speeds[label] for label in peers)
    rows = [
        {
            "": label,
            "tokens/s": f"{speeds[label]:,.0f}",
            "vs the Trainer's fastest": f"{speeds[label] / fastest:.2f}",
            "vs dense": (
                f"{speeds[label] / speeds[label.replace('mixture', 'dense')]:.0%}"
                if "mixture" in label
                else ""
            ),
            "peak MB": f"{result['peak_mb']:,.0f}",
        }
        for label, result in results.items()
    ]
    table(f"Throughput, {args.steps} steps", rows)


def _row(runs: list[dict[str, Any]]) -> dict[str, str]:
    scores = [run["valid"]["bits_per_byte"] for run in runs]
    return {
        "parameters": f"{runs[0]['parameters']:,}",
        "active": f"{runs[0]['active_parameters']:,}",
        "tokens": f"{median(run['tokens'] for run in runs):,.0f}",
        "seconds": f"{median(run['seconds'] for run in runs):.0f}",
        "bits per byte": f"{median(scores):.4f}",
        "by seed": ", ".join(f"{score:.4f}" for score in scores),
    }


def loss(args: argparse.Namespace, scratch: Path) -> None:
    """Both models get `auto`'s settings. For equal time, the dense one trains on more tokens."""
    keys = [f"data.train={args.corpus}", f"data.valid={args.valid}", "validation.every=null"]
    keys += [f"model.width={args.width}", *PLAIN_RECIPE, "train.compile=false"]
    keys += [f"model.ffn_width={3 * args.width}"]
    runs: dict[str, list[dict[str, Any]]] = {}

    def train(name: str, model: list[str], seed: int, tokens: float) -> dict[str, Any]:
        own = [f"out={scratch / f'{name} {seed}'}", f"train.seed={seed}"]
        result = pretrainer("train", *keys, *model, *own, f"train.tokens={round(tokens)}")
        runs.setdefault(name, []).append(result)
        return result

    for seed in args.seeds:
        mixture = train(
            "mixture",
            [*MIXTURE, f"model.expert_width={3 * args.width // ACTIVE}"],
            seed,
            args.tokens,
        )
        dense = train("dense, equal tokens", DENSE, seed, args.tokens)
        train("dense, equal time", DENSE, seed, mixture["seconds"] * dense["tokens_per_second"])
    table("Validation loss", [{"": name} | _row(results) for name, results in runs.items()])


def upcycling(args: argparse.Namespace, scratch: Path) -> None:
    keys = [f"model.path={BASE}", f"data.train={args.corpus}", "data.seq_len=256"]
    keys += [f"data.valid=[{{path: {args.valid}, max_records: 1}}]", "train.batch_size=4"]
    keys += [f"train.steps={args.steps}", "checkpoint.every=1000000"]
    rows = []
    for name, model in (("dense", []), ("upcycled", MIXTURE[1:])):
        result = pretrainer("train", *keys, *model, f"out={scratch / name}")
        with (scratch / name / "metrics.jsonl").open() as lines:
            start = json.loads(next(lines))
        losses = {"loss at step 0": start["valid_loss"], "at the end": result["valid"]["loss"]}
        rows.append({"": name} | _row([result]) | {x: f"{y:.4f}" for x, y in losses.items()})
    table(f"{BASE}, {args.steps} steps", rows)


def main() -> None:
    parts = {"speed": speed, "loss": loss, "upcycling": upcycling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--corpus", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument("--valid", type=Path, default=DATA / "english" / "valid.txt")
    parser.add_argument("--steps", type=int, default=30, help="for speed and upcycling")
    parser.add_argument("--without", nargs="+", default=[], help="skip these Trainer settings")
    parser.add_argument("--tokens", type=float, default=2e6, help="for loss")
    parser.add_argument("--width", type=int, default=128, help="for loss")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="for loss")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
