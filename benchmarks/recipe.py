"""The shipped recipe for a new language, stage by stage, and what each does to held-out text."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from common import BASE, DATA, machine, pretrainer, table

EXTEND = ["tokenizer", "extend", BASE, "runs/taiwan-extended", "--data", "data/zh-tw/train.txt"]
STAGES = {
    "extended": [*EXTEND, "--add", 4000, "--init", "bigrams"],
    **{name: ["train", f"taiwan-{name}"] for name in ("embeddings", "language", "context", "chat")},
}
HELD_OUT = {"Chinese": "data/zh-tw/valid.txt", "English": "data/english/valid.txt"}


def scored(model: str, names: list[str]) -> dict[str, Any]:
    row = dict.fromkeys(
        ["Chinese tokens", *(f"{x} bits per byte" for x in HELD_OUT), "Reply loss"], ""
    )
    for name in HELD_OUT.keys() & names:
        words = ["--data", HELD_OUT[name], "--objective", "lm", "--seq-len", 1024]
        found = pretrainer("eval", model, *words)
        row[f"{name} bits per byte"] = f"{found['bits_per_byte']:.3f}"
        row |= {"Chinese tokens": f"{found['tokens']:,}"} if name == "Chinese" else {}
    if "replies" in names:
        words = ["--data", "data/tasks/chat/dev.jsonl", "--objective", "sft", "--seq-len", 1024]
        row["Reply loss"] = f"{pretrainer('eval', model, *words)['loss']:.3f}"
    print(model, row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    args, seconds = parser.parse_args(), {}
    data, everything = args.data.resolve(), [*HELD_OUT, "replies"]
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        os.chdir(folder)
        Path("data").symlink_to(data)
        for stage, words in STAGES.items():
            started = time.perf_counter()
            result = pretrainer(*words)
            seconds[stage] = time.perf_counter() - started
            print(stage, f"{seconds[stage]:.0f} s", result, flush=True)
        asked = {"language": ["Chinese"], "chat": everything}
        rows = [{"": "base", "minutes": ""} | scored(BASE, everything)]
        for stage, taken in seconds.items():
            found = scored(f"runs/taiwan-{stage}", asked.get(stage, []))
            rows.append({"": stage, "minutes": f"{taken / 60:.1f}"} | found)
    table(f"All stages took {sum(seconds.values()) / 60:.1f} minutes", rows)


if __name__ == "__main__":
    main()
