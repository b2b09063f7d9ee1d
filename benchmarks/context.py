"""A small model learns line retrieval at one length, and is stretched to four times that."""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from common import machine, pretrainer, table

LENGTH, SIZES = 256, (16, 80)  # a question about so many lines nearly fills one length, and four
# Qwen 3's gains on queries and keys let attention grow sharp. Llama and NanoChat learn this slower.
MODEL = ["model.family=qwen3", "model.layers=2", "model.width=96", "model.heads=4"]
MODEL += ["model.head_width=32", "model.ffn_width=64", "model.init=zero_output", "optim.lr=0.01"]
MODEL += ["objective.template=chatml"]


def cases(name: str, sizes: str, count: int, seed: int) -> str:
    """Half have similar keys. Without those, a model gets by on one of a key's two words."""
    keys = [f"task.sizes={sizes}", f"task.cases={count // 2}", "task.questions=12"]
    Path(name).mkdir()
    for number, style in enumerate(("words", "similar")):
        own = [f"task.keys={style}", f"task.seed={2 * seed + number}"]
        pretrainer("cases", "lines", f"{name}/{style}.jsonl", *keys, *own)
    return name


def vocabulary(data: str) -> str:
    """Give each word a token, each digit, and the fixed text between a key and its value."""
    lines = Path(data, "words.jsonl").read_text().splitlines()[-500:]
    turns = (turn for line in lines for turn in json.loads(line)["messages"])
    text = "\n".join(f"{turn['role']}\n{turn['content']}" for turn in turns)
    Path("words.txt").write_text(re.sub(r"\d", "", text))
    pretrainer("tokenizer", "train", "tokenizer", "--data", "words.txt", "--vocab-size", 1000)
    tokenizer = Tokenizer.from_file("tokenizer/tokenizer.json")
    tokenizer.add_tokens([": REGISTER_CONTENT is <"])
    tokenizer.save("tokenizer/tokenizer.json")
    return "tokenizer.path=tokenizer"


def train(out: str, data: str, *keys: object) -> dict[str, Any]:
    common = ["objective=sft", "validation.every=null", "train.compile=false"]
    return pretrainer("train", f"out={out}", f"data.train={data}", *common, *keys)


def row(label: str, model: str, run: dict[str, Any] | None, count: int) -> dict[str, Any]:
    keys = [f"task.sizes={list(SIZES)}", f"task.cases={count}", "task.max_new_tokens=16"]
    found = pretrainer("eval", model, "--task", "lines", *keys, "--out", f"{model}-scores")
    cost = {"tokens": f"{run['tokens']:,}", "seconds": f"{run['seconds']:.0f}"} if run else {}
    scores = {
        f"{x['size']} lines, {x['tokens']} tokens": f"{x['acc']:.1%}" for x in found["by_size"]
    }
    print(label, cost, scores, flush=True)
    return {"": label, "tokens": "", "seconds": ""} | cost | scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2200)
    parser.add_argument("--tuning-steps", type=int, default=200)
    parser.add_argument("--scalings", nargs="+", default=["linear", "ntk", "yarn", "llama3"])
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and heat maps")
    args = parser.parse_args()
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        os.chdir(folder)
        short = cases("short-cases", "3,4,5,10,12,14,15,16", 2 * args.steps, 1)
        budget = [f"train.steps={args.steps}", "train.batch_size=16", f"data.seq_len={LENGTH}"]
        run = train("short", short, vocabulary(short), *MODEL, *budget)
        rows = [row("Trained at L", "short", run, args.cases)]
        long = cases("long-cases", "40,50,60,70,75,80", args.tuning_steps, 2)
        for kind in args.scalings:
            scaling = f"{{type: {kind}, factor: 4}}"
            pretrainer("export", "short", kind, "--rope-scaling", scaling)
            rows.append(row(f"{kind}, untuned", kind, None, args.cases))
            keys = ["model.path=short", f"model.rope_scaling={scaling}", "optim.lr=0.003"]
            keys += [f"train.steps={args.tuning_steps}", "train.batch_size=4", "optim.name=muon"]
            run = train(tuned := f"{kind}-tuned", long, *keys)
            rows.append(row(f"{kind}, tuned at 4L", tuned, run, args.cases))
    table(f"Line retrieval, {args.cases} new cases of each size", rows)


if __name__ == "__main__":
    main()
