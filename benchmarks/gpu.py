"""Everything that needs a GPU: its tests, then GPT-2 124M beside the Trainer."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from pretrainer.training.clusters import GPUS

from common import DATA, HERE, machine, peer, pretrainer, run, table

VOCABULARY, UNTIMED_STEPS = 50304, 2


def peak_flops(args: argparse.Namespace) -> tuple[float, str]:
    facts = machine()
    if name := args.gpu or next((x for x in GPUS if x in facts["name"].lower().split()), None):
        return GPUS[name].teraflops * 1e12, f"the {name.upper()}'s stated peak"
    return max(facts["flops"].values()), "the measured matrix peak"


def compare(args: argparse.Namespace, scratch: Path) -> None:
    """The sides run one after another, since together they would not fit."""
    tokenizer, size = scratch / "tokenizer", {"layers": args.layers, "width": 768, "heads": 12}
    pretrainer("tokenizer", "train", tokenizer, "--data", args.corpus, "--vocab-size", 32000)
    work = {"vocab_size": VOCABULARY, "batch_size": args.batch_size, "seq_len": 1024}
    work |= size | {"corpus": args.corpus, "tokenizer": tokenizer, "steps": args.steps}
    results = {
        "Trainer" + ", compiled" * compiled: run(
            *peer(**work, gpt2=True, bf16=True, compile=compiled)
        )
        for compiled in (False, True)
    }
    fastest = max(result["tokens_per_second"] for result in results.values())
    keys = [f"data.train={args.corpus}", f"tokenizer.path={tokenizer}", "data.seq_len=1024"]
    keys += [f"model.{key}={value}" for key, value in size.items()]
    keys += ["model.family=gpt2", f"model.vocab_size={VOCABULARY}", "optim.name=adamw"]
    keys += [f"train.batch_size={args.batch_size}", f"train.steps={args.steps}"]
    keys += ["train.precision=bf16", "validation.every=null"]
    for name, more in {
        "Pretrainer": ["train.compile=false"],
        "Pretrainer, compiled": ["train.compile=true"],
        "Pretrainer, compiled, not deterministic": [
            "train.compile=true",
            "train.deterministic=false",
        ],
    }.items():
        out = scratch / str(len(results))
        results[name] = run(HERE / "rank.py", *keys, *more, f"out={out}")
        lines = [json.loads(x) for x in (out / "metrics.jsonl").read_text().splitlines()]
        # Steps are timed in groups, of which the first holds the start-up. The peer drops that too.
        first, last = lines[max(UNTIMED_STEPS, args.steps // 4) - 1], lines[args.steps - 1]
        tokens, seconds = (last[key] - first[key] for key in ("tokens", "seconds"))
        results[name]["tokens_per_second"] = tokens / seconds
    # As in PaLM (Chowdhery et al., 2022), nanoGPT and torchtitan: attention counts in full.
    weights = results["Pretrainer"]["parameters"] - 1024 * size["width"]
    flops, (peak, basis) = 6 * weights + 12 * args.layers * size["width"] * 1024, peak_flops(args)
    rows = [
        {
            "": name,
            "tokens/s": f"{result['tokens_per_second']:,.0f}",
            "vs fastest": f"{result['tokens_per_second'] / fastest:.2f}",
            "model-FLOP utilisation": f"{result['tokens_per_second'] * flops / peak:.0%}",
            "GPU MB": f"{result['gpu_mb']:,.0f}",
        }
        for name, result in results.items()
    ]
    table(f"GPT-2, {args.layers} layers, {args.batch_size} x 1,024 in bf16, against {basis}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument(
        "--gpu", choices=GPUS, help="whose stated peak to use, if not found by name"
    )
    parser.add_argument("--no-tests", action="store_true")
    for name, default in (("batch-size", 32), ("steps", 48), ("layers", 12)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    tests = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = 0 if args.no_tests else subprocess.call(tests, cwd=HERE.parent)
    with tempfile.TemporaryDirectory() as scratch:
        compare(args, Path(scratch))
    sys.exit(status)


if __name__ == "__main__":
    main()
