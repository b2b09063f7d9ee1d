"""Tokens per second and peak memory on one Llama, beside every setting of the Trainer."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from common import (
    DATA,
    HERE,
    PEER_SIZE,
    machine,
    peer,
    peer_settings,
    pretrainer,
    table,
    take_turns,
)

# vocabulary, sequences, length
WORKLOADS = {"base": (8192, 16, 256), "32k": (32000, 16, 256), "long": (8192, 4, 1024)}


def compare(name: str, corpus: Path, steps: int, facts: dict[str, Any], scratch: Path) -> None:
    vocab_size, batch_size, seq_len = WORKLOADS[name]
    tokenizer = scratch / f"tokenizer-{name}"
    pretrainer("tokenizer", "train", tokenizer, "--data", corpus, "--vocab-size", vocab_size)
    keys = [f"data.train={corpus}", f"tokenizer.path={tokenizer}", f"data.seq_len={seq_len}"]
    keys += [f"model.{key}={value}" for key, value in PEER_SIZE.items()]
    keys += ["model.family=llama", f"model.vocab_size={vocab_size}", "optim.name=adamw"]
    keys += [f"train.steps={steps}", f"train.batch_size={batch_size}", "validation.every=null"]
    pretrainer("prepare", *keys)
    work = {"vocab_size": vocab_size, "batch_size": batch_size, "seq_len": seq_len, "steps": steps}
    commands = {
        label: peer(corpus=corpus, tokenizer=tokenizer, **work, **setting)
        for label, setting in peer_settings(facts).items()
    }
    peers = list(commands)
    for label, compiled in (("Pretrainer", "false"), ("Pretrainer, compiled", "true")):
        own = [f"out={scratch / name / compiled}", f"train.compile={compiled}"]
        commands[label] = [HERE / "ours.py", "train", *keys, *own]
    results = take_turns(commands)
    fastest = max((results[label] for label in peers), key=lambda r: r["tokens_per_second"])
    peak_speed = max(facts["flops"].values()) / results["Pretrainer"]["flops_per_token"]
    rows = [
        {
            "": label,
            "tokens/s": f"{result['tokens_per_second']:,.0f}",
            "vs fastest": f"{result['tokens_per_second'] / fastest['tokens_per_second']:.2f}",
            "of peak": f"{result['tokens_per_second'] / peak_speed:.0%}",
            "peak MB": f"{result['peak_mb']:,.0f}",
            "vs default": f"{result['peak_mb'] / results[peers[0]]['peak_mb']:.0%}",
            "start-up s": f"{result['startup_seconds']:.0f}",
        }
        for label, result in results.items()
    ]
    table(f"{name}: vocabulary {vocab_size:,}, {batch_size} x {seq_len}, {steps} steps", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    facts = machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads:
            compare(name, args.corpus, args.steps, facts, Path(scratch))


if __name__ == "__main__":
    main()
