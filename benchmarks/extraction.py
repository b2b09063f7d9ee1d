"""Measures the quality and the speed of each HTML extractor.

    git clone https://github.com/scrapinghub/article-extraction-benchmark
    python benchmarks/extraction.py article-extraction-benchmark

The metric is that benchmark's: precision and recall of word 4-grams against each page's reference
text, averaged over pages. Speed is in CPU time, and includes decoding and parsing.
"""

import argparse
import gzip
import json
import re
import time
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import get_args

from pretrainer.curation.sources.config import Extractor
from pretrainer.curation.sources.html import html_to_text


def four_grams(text: str) -> Counter[tuple[str, ...]]:
    """Count a text's runs of four words. A shorter text is one run."""
    words = re.findall(r"\w+", text)
    starts = range(max(1, len(words) - 3) if words else 0)
    return Counter(tuple(words[start : start + 4]) for start in starts)


def score(texts: list[str], references: list[str]) -> tuple[float, float, float]:
    """Return F1, precision and recall."""
    precisions, recalls = [], []
    for found, wanted in zip(map(four_grams, texts), map(four_grams, references), strict=True):
        shared = (found & wanted).total()
        if found:
            precisions.append(shared / found.total())
        if wanted:
            recalls.append(shared / wanted.total())
    precision, recall = mean(precisions), mean(recalls)
    return 2 * precision * recall / (precision + recall), precision, recall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a clone of article-extraction-benchmark")
    parser.add_argument("--extractors", nargs="+", default=get_args(Extractor))
    args = parser.parse_args()
    truth = json.loads((args.folder / "ground-truth.json").read_bytes())
    references = [entry["articleBody"] for entry in truth.values()]
    pages = [gzip.decompress((args.folder / "html" / f"{x}.html.gz").read_bytes()) for x in truth]
    print("| Extractor | F1 | Precision | Recall | Pages per second |\n|---|---|---|---|---|")
    for extractor in args.extractors:
        html_to_text(b"<p>This call imports the libraries.", extractor)
        start = time.process_time()
        texts = [html_to_text(page, extractor) for page in pages]
        speed = len(pages) / (time.process_time() - start)
        scores = " | ".join(f"{value:.3f}" for value in score(texts, references))
        print(f"| `{extractor}` | {scores} | {speed:.0f} |")


if __name__ == "__main__":
    main()
