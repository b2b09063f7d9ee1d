"""What ten times the corpus, the files or a record's length cost, to prepare and to start on.

With `--starts`, it compares starts and resumes on 300,000 and on 3,000,000 prepared documents.
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image
from tiling import repeat_records

from common import table

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
SENTENCE = 60  # bytes, roughly
STEPS = ["train.steps=1000", "train.stop_at=3", "train.batch_size=8", "train.precision=fp32"]
STEPS += ["train.compile=false", "model.layers=2", "model.width=32", "model.heads=2"]
PRELOAD = ["pretrainer.cli.commands", "pretrainer.training.finish", "torch._dynamo"]


class Size(NamedTuple):
    records: int
    length: int  # sentences, or an image's pixels
    files: int = 1


def sentences() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        yield " ".join(rng.choices(WORDS, k=11)).capitalize() + "."


def lines_of(ending: str, header: str, line: Callable[[int, str], str]) -> Callable[..., None]:
    def write(folder: Path, size: Size) -> None:
        source = sentences()
        for number in range(size.files):
            with (folder / f"{number}{ending}").open("w", encoding="utf-8") as file:
                file.write(header)
                for row in range(size.records // size.files):
                    file.write(line(row, " ".join(islice(source, size.length))) + "\n")

    return write


def images(folder: Path, size: Size) -> None:
    rng, side = np.random.default_rng(0), round(size.length**0.5)
    for number in range(size.records):
        (home := folder / "abcd"[number % 4]).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        image.resize((side, side)).save(home / f"{number}.jpg")


text = lines_of(".txt", "", lambda _, x: x)
pairs = lines_of(".csv", "source,target\n", lambda _, x: f"{x},{x[:SENTENCE]}")
labelled = lines_of(".tsv", "label\ttext\n", lambda row, x: f"{row % 2}\t{x}")
# For each objective: its files, their smallest size, and the usual size before each field grows.
KINDS = {
    "lm": (
        text,
        Size(40, 10),
        {"records": Size(5000, 10), "files": Size(1000, 2, 1000), "length": Size(1, 50_000)},
    ),
    "bert": (text, Size(40, 10), {"records": Size(3000, 10), "length": Size(2, 15_000)}),
    "mt": (
        pairs,
        Size(40, 1),
        {"records": Size(15_000, 1), "files": Size(1000, 1, 500), "length": Size(100, 300)},
    ),
    "classifier": (
        labelled,
        Size(40, 1),
        {"records": Size(8000, 1), "files": Size(1000, 1, 500), "length": Size(100, 300)},
    ),
    "vit": (images, Size(40, 1024), {"records": Size(2000, 1024), "length": Size(40, 10**6)}),
}
NAMES = {"records": "records", "files": "files", "length": "record length"}


def short_lines(ending: str, line: Callable[[int, list[str]], str]) -> Callable[[Path], Path]:
    """Return a writer of `TILE` records. `line` makes one from its number and three sentences."""

    def write(folder: Path) -> Path:
        rng = random.Random(0)
        with (path := folder / f"tile{ending}").open("w", encoding="utf-8") as file:
            for row in range(TILE):
                texts = (" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) for _ in range(3))
                file.write(line(row, [f"{text.capitalize()}." for text in texts]) + "\n")
        return path

    return write


def short_records(*fields: str) -> Callable[[Path], Path]:
    return short_lines(".jsonl", lambda _, x: json.dumps(dict(zip(fields, x, strict=False))))


TILE = 3000
documents = short_lines(".jsonl", lambda _, x: json.dumps({"text": " ".join(x)}))
classes = short_lines(".jsonl", lambda row, x: json.dumps({"label": row % 2, "text": x[0]}))
token_ids = short_lines(".jsonl", lambda _, x: json.dumps({"input_ids": list(x[0].encode())}))
# The data of each objective on text, and of one task.
START_CASES = {
    **dict.fromkeys(("lm", "mlm", "bilm", "t5", "bert", "albert", "bart", "gsg"), documents),
    **dict.fromkeys(("mt", "prefixlm"), short_records("source", "target")),
    **dict.fromkeys(("cls", "cls_mlm"), classes),
    "classifier train.batch_size=64": classes,  # a task is validated when it stops
    **dict.fromkeys(("sft", "sft objective.packing=true"), short_records("prompt", "completion")),
    "dpo": short_records("prompt", "chosen", "rejected"),
    "tokenized": token_ids,
}


def skip_reference_model(model: Any, objective: Any, datasets: Any, *_: Any) -> None:
    """Stand in for DPO's reference model, which scores every pair once in a new run."""
    for dataset in datasets:
        shape = len(objective.source(dataset)), 2
        objective.reference_outputs[dataset.fingerprint] = np.zeros(shape, np.float32)


def command(cache: Path, words: list[str]) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of this process, which has just been forked."""
    from pretrainer.cli.main import main

    os.environ["PRETRAINER_CACHE"] = str(cache)
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()),
        patch("pretrainer.training.build.compute_reference_outputs", skip_reference_model),
        patch("pretrainer.training.build.rehearse_export"),  # 2 s of imports, for any corpus
    ):
        if main([*words, "--json"]):
            raise RuntimeError(json.loads(out.getvalue())["error"])
    unit = 1 if sys.platform == "darwin" else 1024
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def forked(cache: Path, *words: object) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(command, cache, list(map(str, words))).result()


def measure(scratch: Path, objective: str, size: Size) -> np.ndarray:
    """Return the data's megabytes, then `command`'s figures for `prepare` and for three steps."""
    (data := scratch / "case" / "data").mkdir(parents=True)
    KINDS[objective][0](data, size)
    keys = [f"objective={objective}", f"data.train={data}", "train.device=cpu"]
    if objective == "vit":
        keys += ["image.size=32"]
    else:
        keys += [f"tokenizer.path={scratch / 'tokenizer'}", "data.seq_len=64"]
    cache = scratch / "cache"
    found = [sum(x.stat().st_size for x in data.rglob("*.*")) / 1e6]
    found += forked(cache, "prepare", *keys)
    found += forked(cache, "train", *keys, *STEPS, f"out={data.parent / 'run'}")
    for folder in (data.parent, *(cache / x for x in ("tokens", "tasks", "media"))):
        shutil.rmtree(folder, ignore_errors=True)
    return np.array(found)


def report_growth(scratch: Path, objectives: list[str]) -> None:
    rows = []
    for objective in objectives:
        _, least, cases = KINDS[objective]
        start_up = measure(scratch, objective, least) * [0, 1, 1, 1, 1]
        for field, usual in cases.items():
            grown = {"files": ("files", "records")}.get(field, (field,))
            larger = usual._replace(**{x: 10 * getattr(usual, x) for x in grown})
            one, ten = (measure(scratch, objective, x) - start_up for x in (usual, larger))
            both = [f"{a:.1f} → {b:.1f}" for a, b in zip(one, ten, strict=True)]
            whole = [f"{round(a)} → {round(b)}" for a, b in zip(one, ten, strict=True)]
            rows.append(
                {
                    "objective": f"`{objective}`",
                    "ten times the": NAMES[field],
                    "data MB": both[0],
                    "prepare, s": both[1],
                    "ratio": f"{ten[1] / one[1]:.1f}",
                    "prepare, MB": whole[2],
                    "3 steps, s": both[3],
                    "3 steps, MB": whole[4],
                }
            )
            print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    table("CPU seconds and peak memory, beyond those for 40 short records", rows)


def measure_starts(scratch: Path, case: str) -> dict[str, str]:
    """Return the cost of two steps on 300,000 → 3,000,000 documents, for each kind of start."""
    (folder := scratch / "case").mkdir()
    cache = scratch / "cache"
    keys = [*f"objective={case}".split(), f"data.train={START_CASES[case](folder)}"]
    keys += ["data.seq_len=128", "train.device=cpu"]
    if case == "tokenized":
        keys.append(f"tokenizer.path={scratch / 'tokenizer'}")
    else:  # each objective needs its own special tokens
        keys.append("tokenizer.vocab_size=2048")
    forked(cache, "prepare", *keys)
    (manifest,) = [*cache.glob("tokens/*/manifest.json"), *cache.glob("tasks/*/manifest.json")]
    starts = {"first start": ("a", 2), "warm start": ("b", 2), "resume": ("b", 4)}
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in starts}
    for times in (100, 10):
        count = repeat_records(manifest.parent, times)
        for name, (run, stop) in starts.items():
            run_keys = [
                "model.heads=auto",
                f"out={folder / f'{run}-{count}'}",
                f"train.stop_at={stop}",
            ]
            costs[name].append(forked(cache, "train", *STEPS, *keys, *run_keys))
    for finished in (folder, manifest.parent, cache / "indexes"):
        shutil.rmtree(finished, ignore_errors=True)
    row = {"objective": f"`{case}`"}
    for name, (small, large) in costs.items():
        row[f"{name}, s"] = f"{small[0]:.2f} → {large[0]:.2f}"
        row[f"{name}, MB"] = f"{small[1]:.0f} → {large[1]:.0f}"
    print(*row.values(), sep=" | ", file=sys.stderr)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", help=f"{', '.join(KINDS)}; more with --starts")
    parser.add_argument("--starts", action="store_true", help="measure starts and resumes")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}  # idle threads spin
    multiprocessing.set_forkserver_preload(PRELOAD)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        text(scratch, Size(500, 10))
        words = ["--data", scratch / "0.txt", "--kind", "bert", "--vocab-size", 2048]
        forked(scratch / "cache", "tokenizer", "train", scratch / "tokenizer", *words)
        measure(scratch, "lm", KINDS["lm"][1])  # whatever is found out once about the machine
        if args.starts:
            cases = [
                x for x in START_CASES if not args.objectives or x.split()[0] in args.objectives
            ]
            rows = [measure_starts(scratch, case) for case in cases]
            table("CPU seconds and peak RSS, on 300,000 → 3,000,000 documents", rows)
        else:
            report_growth(scratch, args.objectives or list(KINDS))


if __name__ == "__main__":
    main()
