"""Compares the files of a result with those of its unbroken twin."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MEASURED = ("seconds", "tokens_per_second", "mfu", "peak_memory_bytes", "data_wait_seconds")


def _content(path: Path) -> Any:
    """Return all of a file that must be equal: not times, nor the order of a header's keys."""
    if path.suffix == ".safetensors":
        from safetensors import deserialize

        return dict(deserialize(path.read_bytes()))
    text = path.read_text()
    records = map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])
    return [record | dict.fromkeys(MEASURED) for record in records]


def run_differences(run: Path, twin: Path, *patterns: str) -> list[str]:
    """Return the twin's files that match a pattern, and that the run lacks or has otherwise."""
    different = []
    for pattern in patterns:
        names = [path.relative_to(twin) for path in twin.glob(pattern)]
        assert names, f"{twin} has no {pattern}"
        for name in names:
            if not (run / name).exists() or _content(run / name) != _content(twin / name):
                different.append(str(name))
    return different


def digests(folder: Path) -> dict[str, str]:
    """Return all that is in a folder, hidden or not, with a digest of each file's bytes."""
    found = {}
    for path in folder.rglob("*"):
        digest = "a folder" if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
        found[str(path.relative_to(folder))] = digest
    return found


def snapshot(folder: Path) -> dict[str, tuple[str, int]]:
    """Return `digests` with the times of modification, which also show a write that was undone."""
    found = digests(folder) | {".": "a folder"}
    return {name: (digest, (folder / name).stat().st_mtime_ns) for name, digest in found.items()}


def unequal_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return sorted(key for key in first.keys() | second.keys() if first.get(key) != second.get(key))
