"""Several ranks on a CPU: their speed beside the Trainer's, their memory, and a save's stall."""

import argparse
import json
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from common import (
    DATA,
    HERE,
    jobs_take_turns,
    machine,
    peer,
    pretrainer,
    ranks,
    side_by_side,
    steady_speed,
    table,
)
from step import llama

LARGE = {"family": "llama", "layers": 18, "width": 1024, "ffn_width": 2816, "vocab_size": 32000}
LAYOUTS = {  # of the large model: ranks, and keys
    "1 process": (1, []),
    "2 shards": (2, ["parallel.shard=true"]),
    "4 shards": (4, ["parallel.shard=true"]),
    "2 shards x 2 tensor-parallel": (4, ["parallel.shard=true", "parallel.tensor=2"]),
    "2 pipeline stages": (2, ["parallel.pipeline=2", "train.micro_batch_size=1"]),
}


def step_seconds(out: Path) -> list[float]:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    clock = [0.0, *(line["seconds"] for line in lines if "seconds" in line)]
    return [later - earlier for earlier, later in pairwise(clock)]


def speed(args: argparse.Namespace, scratch: Path) -> None:
    """The settings take turns step by step, and both sides leave out the same warm-up steps."""
    keys, work = llama("base", args, scratch)
    keys += ["optim.name=adamw", f"train.steps={args.steps + 1}", f"train.stop_at={args.steps}"]
    keys += [f"data.valid=[{{path: {DATA / 'english' / 'valid.txt'}, max_records: 1}}]"]
    keys += ["validation.every=null", f"checkpoint.every={args.steps}"]  # the peer never saves
    pretrainer("prepare", *keys)
    bf16, tokens = machine()["precision"] == "bf16", work["batch_size"] * work["seq_len"]
    layouts = {
        "Pretrainer, 1 rank": (1, []),
        "Pretrainer, 2 ranks (DDP)": (2, ["parallel.shard=false"]),
        "Pretrainer, 2 ranks (FSDP)": (2, ["parallel.shard=true"]),
    }
    peers = {"Trainer, 1 rank": 1, "Trainer, 2 ranks (DDP)": 2}
    speeds: dict[str, list[float]] = {name: [] for name in (*layouts, *peers)}
    for number in range(args.rounds):
        outs = {name: scratch / f"{number}-{index}" for index, name in enumerate(layouts)}
        jobs = {
            name: ranks(size, HERE / "ours.py", "train", *keys, *layout, f"out={outs[name]}")
            for name, (size, layout) in layouts.items()
        }
        for name, size in peers.items():
            share = {"batch_size": work["batch_size"] // size}
            jobs[name] = ranks(size, *peer(**work | share, steps=args.steps, bf16=bf16))
        jobs_take_turns(jobs)
        for name, out in outs.items():
            speeds[name].append(steady_speed(step_seconds(out), [tokens] * args.steps))
        for name in peers:
            speeds[name].append(sum(side.result["tokens_per_second"] for side in jobs[name]))
    rows = []
    for name, found in speeds.items():
        alone = speeds[f"{name.partition(',')[0]}, 1 rank"]
        ratios = sorted(x / y for x, y in zip(found, alone, strict=True))
        ratio = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        rows.append({"": name, "tokens/s": f"{median(found):,.0f}", "vs its 1 rank": ratio})
    table(f"One thread a rank, {args.steps} steps, {args.rounds} rounds", rows)


def large_keys(args: argparse.Namespace, scratch: Path) -> list[str]:
    (scratch / "valid.txt").write_text(args.corpus.read_text("utf-8")[:4000], "utf-8")
    keys = [f"data.train={args.corpus}", f"data.valid={scratch / 'valid.txt'}", "data.seq_len=256"]
    keys += [f"model.{key}={value}" for key, value in LARGE.items()]
    keys += ["tokenizer.vocab_size=8192", "optim.name=adamw", "train.batch_size=8"]
    keys += ["train.micro_batch_size=8"]
    keys += ["train.compile=false", "validation.every=null", "checkpoint.keep=1", *args.keys]
    pretrainer("prepare", *keys)
    return keys


def large_run(size: int, scratch: Path, *keys: str) -> tuple[list[dict[str, Any]], list[float]]:
    """Return each rank's result, and each step's seconds."""
    results = side_by_side(ranks(size, HERE / "rank.py", *keys, f"out={scratch / 'large'}"))
    seconds = step_seconds(scratch / "large")
    shutil.rmtree(scratch / "large")
    return results, seconds


def memory(args: argparse.Namespace, scratch: Path) -> None:
    """Whole runs, with a save on the way, the last validation and the export."""
    keys, rows, whole = large_keys(args, scratch), [], 0
    keys += ["train.steps=4", "checkpoint.every=2"]
    for name in args.layouts:
        size, layout = LAYOUTS[name]
        planned = pretrainer("plan", *keys, *layout, "--devices", size)["memory_per_device"] / 1e6
        results, _ = large_run(size, scratch, *keys, *layout)
        print(name, [round(result["peak_mb"]) for result in results], file=sys.stderr)
        held, peak = (max(result[key] for result in results) for key in ("held", "peak_mb"))
        whole = whole or held
        rows.append(
            {
                "": name,
                "weights and optimizer MB": f"{held / 1e6:,.0f}",
                "vs first": f"{held / whole:.1%}",
                "peak MB": f"{peak:,.0f}",
                "plan MB": f"{planned:,.0f}",
                "plan's error": f"{planned / peak - 1:+.0%}",
            }
        )
    table(f"{results[0]['parameters'] / 1e6:.0f}M parameters, the fullest rank", rows)


def saving(args: argparse.Namespace, scratch: Path) -> None:
    """The steps after a save share the cores with its writing, so their delay is shown too."""
    keys, rows = [*large_keys(args, scratch), "train.steps=9", "checkpoint.every=3"], []
    for name in ("1 process", "4 shards"):
        size, layout = LAYOUTS[name]
        stall, first, steps = {}, {}, {}
        for background in ("false", "true"):
            words = *keys, *layout, f"checkpoint.background={background}"
            results, seconds = large_run(size, scratch, *words)
            stall[background] = max(median(result["stalls"]) for result in results)
            first[background] = max(result["stalls"][0] for result in results)
            steps[background] = sum(seconds[3:]) / 2
        rows.append(
            {
                "": name,
                "blocking s": f"{stall['false']:.2f}",
                "background s": f"{stall['true']:.2f}",
                "ratio": f"{stall['true'] / stall['false']:.0%}",
                "of the first save": f"{first['true'] / first['false']:.0%}",
                "the next three steps take longer by s": f"{steps['true'] - steps['false']:.2f}",
            }
        )
    table("The median of three saves", rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, saving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--keys", nargs="+", default=[], help="overrides for the large model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
