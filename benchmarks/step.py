"""Real tokens per second and peak memory on one model, beside every setting of the Trainer."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from pretrainer.core.hub import fetch_folder

from common import (
    BASE,
    DATA,
    HERE,
    PEER_SIZE,
    UNGATED_SIZE,
    machine,
    peer,
    peer_settings,
    pretrainer,
    table,
    take_turns,
)

# vocabulary, sequences, length
LLAMAS = {"base": (8192, 16, 256), "32k": (32000, 16, 256), "long": (8192, 4, 1024)}
PACKED = ["objective.full_sentences=true", "data.seq_len=256", "train.batch_size=16"]
OTHERS = {
    "masked": ["objective=mlm", "model.family=bert", "objective.mask_rate=0.15", *PACKED],
    "t5": ["objective=t5", "model.family=t5", *PACKED],
    "mt": [
        "objective=mt",
        "model.family=t5",
        "objective.label_smoothing=0",
        "train.batch_size=128",
    ],
}
IMAGES = {"vit": "fashion-mnist", "clip": "emoji-captions"}


def llama(name: str, args: argparse.Namespace, folder: Path) -> tuple[list[str], dict[str, Any]]:
    """Return our keys, and the peer's options."""
    (vocab_size, batch_size, seq_len), tokenizer = LLAMAS[name], folder / "tokenizer"
    pretrainer("tokenizer", "train", tokenizer, "--data", args.corpus, "--vocab-size", vocab_size)
    keys = [f"data.train={args.corpus}", f"tokenizer.path={tokenizer}", f"data.seq_len={seq_len}"]
    keys += [f"model.{key}={value}" for key, value in PEER_SIZE.items()]
    keys += ["model.family=llama", f"model.vocab_size={vocab_size}"]
    pretrainer("prepare", *keys)
    work = {"vocab_size": vocab_size, "batch_size": batch_size, "seq_len": seq_len}
    work |= {"corpus": args.corpus, "tokenizer": tokenizer}
    return [*keys, f"train.batch_size={batch_size}"], work


def continued(name: str, args: argparse.Namespace, _: Path) -> tuple[list[str], dict[str, Any]]:
    base = str(fetch_folder(BASE, ["*.json", "*.txt", "model.safetensors"]))
    keys = [f"model.path={base}", f"data.train={args.corpus}", "data.seq_len=512"]
    keys += [f"data.valid=[{{path: {DATA / 'english' / 'valid.txt'}, max_records: 1}}]"]
    keys += ["train.batch_size=4", f"checkpoint.every={args.steps}"]  # the peer never saves
    pretrainer("prepare", *keys)
    return keys, {"base": base, "corpus": args.corpus, "batch_size": 4, "seq_len": 512}


def other(name: str, args: argparse.Namespace, folder: Path) -> tuple[list[str], dict[str, Any]]:
    """The peer gets the config and the examples of a run of ours."""
    keys = [f"data.train={args.pairs if name == 'mt' else args.corpus}", *OTHERS[name]]
    keys += [f"model.{key}={value}" for key, value in UNGATED_SIZE.items()]
    keys += ["tokenizer.vocab_size=8192", "model.dropout=0"]
    model = pretrainer("train", *keys, "train.steps=1", f"out={folder / 'first'}")["model"]
    batch_size, examples = int(OTHERS[name][-1].partition("=")[2]), folder / "examples.json"
    count = batch_size * max(args.steps, 50 if name == "mt" else 0)  # it sorts 50 batches at once
    examples.write_text(json.dumps(pretrainer("preview", *keys, "--count", count)["examples"]))
    return keys, {"like": model, "examples": examples, "batch_size": batch_size}


def on_images(name: str, _: argparse.Namespace, folder: Path) -> tuple[list[str], dict[str, Any]]:
    """The peer gets the config and the processor of a run of ours, and the same file."""
    file = DATA / "images" / IMAGES[name] / "train.parquet"
    keys = [f"objective={name}", f"data.train={file}", "train.batch_size=64"]
    keys += [f"model.{key}={value}" for key, value in UNGATED_SIZE.items()]
    model = pretrainer("train", *keys, "train.steps=1", f"out={folder / 'first'}")["model"]
    return keys, {"like": model, "images": file, "batch_size": 64}


def _per_example(result: dict[str, Any], work: dict[str, Any]) -> dict[str, str]:
    waited = result.get("seconds_waiting_for_data")
    return {
        "examples/s": f"{result['step'] * work['batch_size'] / result['seconds']:.0f}",
        "waiting": "" if waited is None else f"{waited / result['seconds']:.1%}",
    }


def compare(name: str, args: argparse.Namespace, facts: dict[str, Any], scratch: Path) -> None:
    build = llama if name in LLAMAS else other if name in OTHERS else continued
    build = on_images if name in IMAGES else build
    keys, work = build(name, args, scratch / name)
    keys += ["optim.name=adamw", f"train.steps={args.steps}", "validation.every=null"]
    commands = {
        label: peer(**work, **setting, steps=args.steps)
        for label, setting in peer_settings(facts).items()
    }
    if name in IMAGES:
        commands |= {f"{label}, a worker": [*x, "--workers", 1] for label, x in commands.items()}
    peers = list(commands)
    if name == "mt":  # its batches are no longer random, so it stands beside the other settings
        commands |= {f"{label}, grouped": [*commands[label], "--group"] for label in peers}
    for label, compiled in (("Pretrainer", "false"), ("Pretrainer, compiled", "true")):
        if name == "mt" and compiled == "true":  # it would pad every row to the longest allowed
            continue
        own = [f"out={scratch / name / compiled}", f"train.compile={compiled}"]
        commands[label] = [HERE / "ours.py", "train", *keys, *own]
    commands = {x: words for x, words in commands.items() if not any(y in x for y in args.without)}
    peers = [label for label in peers if label in commands]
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
            "vs first": f"{result['peak_mb'] / results[peers[0]]['peak_mb']:.0%}",
            "start-up s": f"{result['startup_seconds']:.0f}",
        }
        | (_per_example(result, work) if name in IMAGES else {})
        for label, result in results.items()
    ]
    table(f"{name}, {args.steps} steps", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument("--pairs", type=Path, default=DATA / "parallel" / "train.tsv")
    names = [*LLAMAS, *OTHERS, "continued", *IMAGES]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--without", nargs="+", default=[], help="to save memory, skip the settings with this text"
    )
    args = parser.parse_args()
    facts = machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads:
            compare(name, args, facts, Path(scratch))


if __name__ == "__main__":
    main()
