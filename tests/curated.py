"""Helpers for the tests of `curate`: a dirty corpus, and readers of the output."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq


def essay(seed, words=120):
    """Return a text of made-up words that shares no phrase with that of another seed."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("aeioubdklmnrst", k=6)) for _ in range(words)) + "."


def write_dirty_corpus(folder, files=3, documents=600):
    """Write JSON Lines in which every tenth record is an exact copy and another a near copy."""
    folder = Path(folder)
    folder.mkdir()
    for index in range(files):
        lines = []
        for number in range(index * documents, (index + 1) * documents):
            text = essay(number)
            if number % 10 == 8:
                text = essay(number // 20 * 10)
            elif number % 10 == 9:
                text = f"{essay(number // 20 * 10 + 1)} Copy {number}."
            lines.append(json.dumps({"text": text, "number": number}))
        (folder / f"{index}.jsonl").write_text("\n".join([*lines, '{"text": "cut']) + "\n")
    return files * (documents + 1)


def rows(out, part="kept"):
    files = sorted(Path(out, part).glob("*.parquet"))
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def contents(out):
    """Return the bytes of every file below a folder, except its lock."""
    files = (path for path in Path(out).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def remote_contents(s3, prefix):
    names = (name for name in s3.find(prefix) if "/.lease/" not in name)
    return {name.removeprefix(f"{prefix}/"): s3.cat_file(name) for name in names}
