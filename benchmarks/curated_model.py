"""Trains one model for equal tokens on a corpus with planted copies and junk, raw and curated.

The corpus is 3 MB of English passages, as many characters of their copies, and as many of junk. The
planting decides the size of the gain, so this shows that curation works, not what a crawl gains.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from common import DATA, pretrainer, table
from crawl import passages, write_texts
from planted import near_copy

CLEAN_CHARS = 3_000_000
MODEL = ["model.layers=2", "model.width=64", "model.heads=2", "data.seq_len=128"]


def junk(words: Sequence[str], rng: random.Random) -> str:
    """Return a menu, keyword spam, a dump of numbers, or one line many times."""
    kinds: list[Callable[[], str]] = [
        lambda: "\n".join(" ".join(rng.sample(words, 2)).title() for _ in range(80)),
        lambda: " ".join(rng.choices(rng.sample(words, 6), k=200)),
        lambda: "\n".join(f"{rng.getrandbits(64):016x} {rng.random():.6f}" for _ in range(50)),
        lambda: f"Buy {' '.join(rng.sample(words, 4))} now.\n" * 30,
    ]
    return rng.choice(kinds)()


def dirty_corpus(clean: Sequence[str]) -> list[str]:
    """Add copies of 2% of the documents, half of them edited, and junk."""
    rng = random.Random(0)
    popular = rng.sample(clean, len(clean) // 50)
    words = sorted({word for text in clean for word in text.split() if word.isalpha()})

    def copy() -> str:
        text = rng.choice(popular)
        return text if rng.random() < 0.5 else near_copy(text, 0.9, "scattered", rng)[0]

    texts = list(clean)
    for make in (copy, lambda: junk(words, rng)):
        size = 0
        while size < CLEAN_CHARS:
            texts.append(make())
            size += len(texts[-1])
    rng.shuffle(texts)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1M")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    english = (DATA / "english").absolute()
    clean = passages(english / "train.txt", 1500)
    clean = clean[: len(clean) * CLEAN_CHARS // sum(map(len, clean))]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PRETRAINER_CACHE"] = f"{scratch}/cache"
        texts = dirty_corpus(clean)
        write_texts(Path("raw"), texts)
        pretrainer("tokenizer", "train", "tokenizer", "--data", "raw", "--vocab-size", 4096)
        documents = {"raw": len(texts)}
        for preset in ("safe", "web"):
            keys = ["data.train=raw", f"out={preset}", f"curate.preset={preset}"]
            documents[preset] = pretrainer("curate", *keys)["kept"]
        keys = [*MODEL, "tokenizer.path=tokenizer", f"data.valid={english / 'valid.txt'}"]
        keys.append(f"train.tokens={args.tokens}")
        rows = []
        for name, count in documents.items():
            scores = []
            for seed in range(args.seeds):
                run = [f"data.train={name}", f"train.seed={seed}", f"out=runs/{name}-{seed}"]
                scores.append(pretrainer("train", *keys, *run)["valid"]["bits_per_byte"])
            each = ", ".join(f"{score:.3f}" for score in scores)
            row = {"documents": count, "bits per byte": f"{median(scores):.3f}", "by seed": each}
            rows.append({"": name} | row)
    table(f"{args.tokens} tokens from {len(clean):,} clean documents, with copies and junk", rows)


if __name__ == "__main__":
    main()
