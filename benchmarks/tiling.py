"""Makes a large prepared corpus out of a small one, by repeating its training records."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.files import value_digest
from pretrainer.data.store.cache import CHECKSUM_FILE
from pretrainer.data.store.checksums import write_checksums
from pretrainer.data.store.token_shards import INDEX, SHARD_TOKENS


def _write(path: Path, blocks: Iterable[np.ndarray]) -> None:
    with path.open("wb") as file:
        file.writelines(block.tobytes() for block in blocks)


def _repeat_file(path: Path, times: int) -> None:
    if path.exists():
        _write(path, [np.fromfile(path, "u1")] * times)


def _repeat_store(folder: Path, description: dict[str, Any], times: int) -> None:
    assert description["tokens"] * times <= SHARD_TOKENS
    index = np.fromfile(folder / INDEX, "<i8").reshape(-1, 2)
    _write(folder / INDEX, (index[1 if n else 0 :] + n * index[-1] for n in range(times)))
    _repeat_file(folder / "tokens-00000.bin", times)
    for key in ("documents", "tokens", "bytes"):
        description[key] *= times
    description["fingerprint"] = value_digest(description["fingerprint"], times)


def repeat_records(entry: Path, times: int) -> int:
    """Repeat the records of a cache entry of `tokens` or `tasks`, and return their new number."""
    manifest = json.loads((entry / "manifest.json").read_text())
    main = manifest["main"]
    _repeat_store(entry / "main", main["texts"], times)
    _repeat_store(entry / "main" / "pairs", main["pairs"], times)
    for name in ("main/marks.bin", "main/digests.bin", "facts.jsonl"):
        _repeat_file(entry / name, times)
    main["marks"]["count"] *= times
    if (entry / "items.bin").exists():  # a task's copies get new groups, as distinct records would
        items = np.fromfile(entry / "items.bin", "<i8").reshape(-1, 3)
        step = np.array([items[-1, 0], times, 0])
        _write(entry / "items.bin", (items + n * step for n in range(times)))
    (entry / "manifest.json").write_text(json.dumps(manifest))
    files = [path for path in entry.rglob("*.*") if path.name != CHECKSUM_FILE]
    write_checksums(entry / CHECKSUM_FILE, files)
    return main["marks"]["count"] or main["texts"]["documents"]
