"""Preparation beside bare `encode_batch`, on one and two workers, and from 100 MB to 1 GB."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import DATA, pretrainer, run, table

BARE_BATCH = 2**22  # characters per call; all at once needs gigabytes and is no faster


def write_corpus(source: Path, path: Path, megabytes: int) -> None:
    """Deal the source's paragraphs into new documents until the file is large enough."""
    paragraphs = [line for line in source.read_bytes().split(b"\n") if line]
    rng = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(b"\n".join(rng.choices(paragraphs, k=rng.randint(1, 30))) + b"\n\n")


def bare(corpus: str, tokenizer: str) -> None:
    """Time only the calls to the library, on text that is already in memory."""
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").encode_batch
    documents = Path(corpus).read_text(encoding="utf-8").strip().split("\n\n")
    count = len(documents) * BARE_BATCH // sum(map(len, documents)) + 1
    started = time.perf_counter()
    for first in range(0, len(documents), count):
        encode(documents[first : first + count], add_special_tokens=False)
    print(json.dumps({"seconds": time.perf_counter() - started}))


def prepare(corpus: Path, *keys: str) -> dict[str, Any]:
    """Time the whole command, start-up and hashing included, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PRETRAINER_CACHE"] = cache
        started = time.perf_counter()
        result = pretrainer("prepare", f"data.train={corpus}", *keys)
        return result | {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DATA / "english" / "train.txt")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000])
    args = parser.parse_args()
    (small, large), results = args.megabytes, []
    with tempfile.TemporaryDirectory() as scratch:
        corpus, tokenizer = Path(scratch, "corpus.txt"), Path(scratch, "tokenizer")
        pretrainer("tokenizer", "train", tokenizer, "--data", args.source, "--vocab-size", 8192)
        given = f"tokenizer.path={tokenizer}"
        write_corpus(args.source, corpus, small)
        results.append(("bare encode_batch", small, run(__file__, "bare", corpus, tokenizer)))
        results.append(("prepare", small, prepare(corpus, given)))
        for count in (1, 2):
            keys = given, f"engine.workers={count}"
            results.append((f"prepare, engine.workers={count}", small, prepare(corpus, *keys)))
        results.append(("prepare, training the tokenizer too", small, prepare(corpus)))
        write_corpus(args.source, corpus, large)
        results.append(("prepare", large, prepare(corpus, given)))
    speed = small / results[0][2]["seconds"]
    rows = [
        {
            "": name,
            "text MB": size,
            "seconds": f"{result['seconds']:.1f}",
            "speed vs bare": f"{size / result['seconds'] / speed:.0%}",
            "peak MB": f"{result['peak_mb']:.0f}",
        }
        for name, size, result in results
    ]
    table("Preparation", rows)


if __name__ == "__main__":
    bare(*sys.argv[2:]) if sys.argv[1:2] == ["bare"] else main()
