"""`finetune retrieval` beside SentenceTransformerTrainer, with the same settings."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tasks import as_arguments

from common import DATA, HERE, machine, pretrainer, run, table

PEER = HERE / "peer_retrieval.py"
BATCH_SIZE = 64  # the task's default
Pairs = list[dict[str, str]]


class Case(NamedTuple):
    model: str
    length: int  # the model's own max_seq_length
    epochs: int
    max_pairs: int  # so that the benchmark takes minutes on two cores


CASES = {
    "drcd": Case("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, 1, 1280),
    "xquad": Case("sentence-transformers/paraphrase-MiniLM-L3-v2", 128, 3, 1280),
}


def read_articles(path: Path) -> list[Pairs]:
    """Return the pairs of a question and its paragraph in each article of a SQuAD file."""
    return [
        [
            {"query": question["question"].strip(), "passage": paragraph["context"].strip()}
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
        for article in json.loads(path.read_text(encoding="utf-8"))["data"]
    ]


def write_splits(name: str, args: argparse.Namespace) -> tuple[Path, Path, int]:
    """Write the files that both sides read. No article is in both of them."""
    if name == "drcd":
        train, valid = (read_articles(args.data / f"tasks/drcd/{x}.json") for x in ("train", "dev"))
    else:
        articles = read_articles(args.xquad)
        train, valid = [x for n, x in enumerate(articles) if n % 3], articles[::3]
    pairs = [pair for article in train for pair in article]
    count = len(pairs) if args.all_pairs else min(len(pairs), CASES[name].max_pairs)
    count -= count % BATCH_SIZE  # an epoch is then a whole number of steps
    splits = random.Random(0).sample(pairs, count), [pair for x in valid for pair in x]
    paths = Path(f"{name}-train.jsonl"), Path(f"{name}-valid.jsonl")
    for path, rows in zip(paths, splits, strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return *paths, count


def compare(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Time each side from its start until its model is validated and saved."""
    from huggingface_hub import snapshot_download

    case = CASES[name]
    train, valid, count = write_splits(name, args)
    model = snapshot_download(case.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    (base,) = run(PEER, valid, case.length, "score", model)["ndcg_at_10"]  # it warms the file cache
    keys = [f"model.path={model}", f"data.train={train}", f"data.valid={valid}", f"out={name}"]
    keys += [
        f"data.seq_len={case.length}",
        f"train.batch_size={BATCH_SIZE}",
        f"train.epochs={case.epochs}",
    ]
    keys += ["validation.every=null"]  # both sides are scored once, after their last step
    started = time.perf_counter()
    ours = pretrainer("finetune", "retrieval", *keys, f"train.seed={args.seed}")
    middle = time.perf_counter()
    settings = as_arguments(yaml.safe_load(Path(name, "config.yaml").read_text()))
    theirs = run(PEER, valid, case.length, "train", train, model, "peer", json.dumps(settings))
    whole, other = middle - started, time.perf_counter() - middle
    scores = run(PEER, valid, case.length, "score", ours["model"], "peer")["ndcg_at_10"]
    return {
        "": f"{name}, {count:,} pairs × {case.epochs}, {case.model.partition('/')[2]}",
        "untrained": f"{100 * base:.1f}",
        "ours": f"{100 * scores[0]:.1f}",
        "as we report it": f"{100 * ours['valid']['ndcg_at_10']:.1f}",
        "sentence-transformers": f"{100 * scores[1]:.1f}",
        "seconds": f"{whole:.0f} against {other:.0f}",
        "sooner": f"{other / whole:.2f}×",
        "steps alone": f"{theirs['seconds'] / ours['seconds']:.2f}×",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument(
        "--xquad", type=Path, help="xquad.en.json of github.com/google-deepmind/xquad"
    )
    parser.add_argument("--sets", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--all-pairs", action="store_true", help="train on all pairs, not a sample")
    parser.add_argument("--seed", type=int, default=0)
    args, rows = parser.parse_args(), []
    if "xquad" in args.sets and not args.xquad:
        parser.error("give the English set with --xquad, or leave it out with --sets drcd")
    args.data, args.xquad = args.data.resolve(), args.xquad and args.xquad.resolve()
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in args.sets:
            rows.append(compare(name, args))
            print(rows[-1], flush=True)
    table("nDCG@10, with each model scored by scikit-learn", rows)


if __name__ == "__main__":
    main()
