"""Where the wall time of a default run goes, beside its training steps.

The corpus is the Python source of the installed packages. It is too large to finish, so the run
takes the default ten minutes.
"""

import argparse
import os
import random
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pretrainer
from pretrainer.core.allocator import keep_freed_memory

from common import table

CORPUS_BYTES = 60_000_000
MODULE_BYTES = range(2_000, 60_000)


class Clock(pretrainer.Callback):
    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def on_start(self, run: Any) -> None:
        self.times["start"] = time.perf_counter()

    def on_step(self, run: Any, step: int, metrics: Mapping[str, Any]) -> None:
        self.times["last step"] = time.perf_counter()


def write_corpus(path: Path) -> None:
    """Write a module as a document, without its blank lines."""
    files = sorted(Path(sysconfig.get_paths()["purelib"]).rglob("*.py"))
    random.Random(0).shuffle(files)
    with path.open("w", encoding="utf-8") as corpus:
        for file in files:
            if corpus.tell() < CORPUS_BYTES and file.stat().st_size in MODULE_BYTES:
                lines = file.read_text(encoding="utf-8", errors="ignore").splitlines()
                corpus.write("\n".join(filter(str.strip, lines)) + "\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="changes to the default run, as KEY=VALUE")
    args, clock = parser.parse_args(), Clock()
    keep_freed_memory()  # as the command does
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch, "code.txt"))
        os.environ["PRETRAINER_CACHE"] = str(Path(scratch, "cache"))
        keys = [f"data.train={corpus}", "data.documents=blank_line", f"out={scratch}/run"]
        began = time.perf_counter()
        result = pretrainer.train(None, *keys, *args.keys, callbacks=[clock])
        ended = time.perf_counter()
    start, last_step = clock.times["start"], clock.times["last step"]
    seconds = {
        "Before training: the tokenizer, the tokens, timing and compiling": start - began,
        "Training steps": result["seconds"],
        "Validations and saves between them": last_step - start - result["seconds"],
        "The last validation and save, the export, its check and the report": ended - last_step,
    }
    rows = [
        {"": name, "seconds": f"{x:.1f}", "share": f"{x / (ended - began):.1%}"}
        for name, x in seconds.items()
    ]
    bits = result["valid"]["bits_per_byte"]
    table(f"{result['tokens']:,} tokens, {bits:.3f} bits per byte", rows)


if __name__ == "__main__":
    main()
