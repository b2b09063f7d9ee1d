"""What a budget in minutes gains on a small corpus, over the default run of four epochs."""

import argparse
import random
import sysconfig
import tempfile
from pathlib import Path
from statistics import median

from common import DATA, pretrainer, table

BLOCK_BYTES = 3000  # every tenth block is held out
NOT_CODE = {"test", "site-packages", "idlelib", "lib2to3", "encodings", "pydoc_data"}
SKIPPED_MODULES = 25


def source_code() -> str:
    """Return Python's standard library in a random order, with a module as a document."""
    library = Path(sysconfig.get_paths()["stdlib"])
    files = sorted(path for path in library.rglob("*.py") if not NOT_CODE & set(path.parts))
    random.Random(0).shuffle(files)
    modules = (path.read_text(errors="ignore").splitlines() for path in files[SKIPPED_MODULES:])
    return "".join("\n".join(filter(str.strip, lines)) + "\n\n" for lines in modules)


def write_corpus(text: str, size: int, folder: Path) -> list[str]:
    """Write about `size` bytes of training text and a ninth as much held out. Return their keys."""
    blocks, block, total = [], "", 0
    for line in text.splitlines(keepends=True):
        block += line
        if len(block.encode()) >= BLOCK_BYTES:
            blocks.append(block)
            block, total = "", total + len(block.encode())
            if total > size / 0.9:
                break
    train, valid = folder / "train.txt", folder / "valid.txt"
    train.write_text("".join(x for number, x in enumerate(blocks) if number % 10 != 9))
    valid.write_text("\n".join(blocks[9::10]))
    return [f"data.train={train}", f"data.valid={valid}", "data.documents=blank_line"]


def measure(keys: list[str], seeds: list[int]) -> tuple[float, float]:
    """Return the median bits per byte and seconds of training."""
    results = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            results.append(pretrainer("train", *keys, f"train.seed={seed}", f"out={out}"))
    bits = median(result["valid"]["bits_per_byte"] for result in results)
    return bits, median(result["seconds"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpora = ["english", "zh-tw", "python"]
    parser.add_argument("--corpora", nargs="+", choices=corpora, default=corpora)
    parser.add_argument("--bytes", type=int, default=300_000)
    parser.add_argument("--minutes", type=float, nargs="+", default=[20])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, rows = parser.parse_args(), []
    for name in args.corpora:
        text = source_code() if name == "python" else (DATA / name / "train.txt").read_text()
        with tempfile.TemporaryDirectory() as scratch:
            keys = write_corpus(text, args.bytes, Path(scratch))
            default, seconds = measure(keys, args.seeds)
            row = {"corpus": name, "no budget": f"{default:.3f}, {seconds:.0f} s"}
            for minutes in args.minutes:
                bits, seconds = measure([*keys, f"train.minutes={minutes}"], args.seeds)
                gain = f"{bits / default - 1:+.1%}"
                row[f"{minutes:g} minutes"] = f"{bits:.3f} ({gain}), {seconds:.0f} s"
        rows.append(row)
    table(f"Bits per byte from {args.bytes:,} bytes", rows)


if __name__ == "__main__":
    main()
