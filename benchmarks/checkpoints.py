"""Counts the requests to an object store that save, resume and export llama-70b from 512 ranks.

    python benchmarks/checkpoints.py [COMMIT ...]

It measures the working tree, and then each commit by the same method. The real code runs against a
store that makes up the files' headers and moves no tensor's bytes. One rank runs in full and stands
for the others, which run only as far as it needs their messages. Uploads and streamed downloads
count in parts of 50 MiB, as in s3fs. "In series" is one rank's longest chain of requests.
"""

import hashlib
import inspect
import io
import json
import math
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from pretrainer.checkpoint import sharded, store
from pretrainer.core import storage
from pretrainer.model_io.inherited_files import Inheritance
from pretrainer.model_io.save import export
from pretrainer.models.build import build_on_meta
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.shard_spec import LocalShard, chunk_box, volume, whole_box
from pretrainer.training import checkpointer
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolve import resolve_from_stats

from common import HERE, Side, table

RANKS, MEASURED_RANK = 512, 37
PART_BYTES, PARALLEL_PARTS = 50 * 2**20, 10
NO_BYTES = hashlib.sha256().hexdigest()
CONFIG = load_config("llama-70b", [], data=False)
HARDWARE = cluster_hardware(CONFIG, Cluster(gpu="h100"), CONFIG.parallel.processes)
MODEL = build_on_meta(resolve_from_stats(CONFIG, assume_data(CONFIG), HARDWARE).arch)
SHAPES = {name: tuple(weight.shape) for name, weight in MODEL.weights().items()}
counts: Counter[str] = Counter()


def count(requests: int = 1, size: int = 0, in_series: int | None = None) -> None:
    counts.update(requests=requests, bytes=size, in_series=in_series or requests)


def in_parallel(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Stand in for the thread pool, and give each item to the thread that is free first."""
    threads, results = [counts["in_series"]] * storage.MAX_PARALLEL_REQUESTS, []
    for item in items:
        thread = threads.index(min(threads))
        counts["in_series"] = threads[thread]
        results.append(work(item))
        threads[thread] = counts["in_series"]
    counts["in_series"] = max(threads)
    return results


@cache
def box_of(shape: tuple[int, ...], rank: int, ranks: int, tp: int = 1, axis: int = 0) -> Any:
    """Return a rank's shard under FSDP, after tensor parallelism has split a matrix on `axis`."""
    if not shape:
        return ()
    box = chunk_box(whole_box(shape), axis, rank % tp, tp) if len(shape) > 1 else whole_box(shape)
    return chunk_box(box, 0, rank // tp, ranks // tp)


@cache
def contents(kind: str, first: bool) -> dict[str, tuple[int, ...]]:
    """Return the tensors of a file in their order there. The first rank also has AdamW's steps."""
    shapes = dict(SHAPES)
    if kind == store.OPTIMIZER:
        shapes = {f"{k}/{slot}": x for k, x in SHAPES.items() for slot in ("exp_avg", "exp_avg_sq")}
        if first:
            shapes |= dict.fromkeys([*(f"{k}/step" for k in SHAPES), "loss_scale"], ())
    order = sorted(shapes)  # that of the safetensors library
    if hasattr(sharded, "file_header"):
        boxes = {name: box_of(shape, 0, RANKS) for name, shape in shapes.items()}
        values = {name: torch.empty([*map(len, x)], device="meta") for name, x in boxes.items()}
        _, order = sharded.file_header(
            {x: LocalShard(values[x], shapes[x], boxes[x]) for x in order}
        )
    return {name: shapes[name] for name in order}


@lru_cache(maxsize=2)
def header(kind: str, rank: int) -> bytes:
    fields, sharding, start = {}, {}, 0
    for name, shape in contents(kind, rank == 0).items():
        box = box_of(shape, rank, RANKS)
        if size := 4 * volume(box):
            span = [start, start := start + size]
            fields[name] = {"dtype": "F32", "shape": [*map(len, box)], "data_offsets": span}
            sharding[name] = {"saved_offsets": [axis.start for axis in box], "shape": shape}
    text = json.dumps(fields | {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(sharding)}})
    return len(text).to_bytes(8, "little") + text.encode()


def tensor_bytes(kind: str, rank: int) -> int:
    shapes = Counter(contents(kind, rank == 0).values())
    return sum(4 * number * volume(box_of(x, rank, RANKS)) for x, number in shapes.items())


KINDS = store.WEIGHTS, store.OPTIMIZER
FILES = {store.file_name(kind, rank): (kind, rank) for kind in KINDS for rank in range(RANKS)}
SIZES = {name: tensor_bytes(*key) for name, key in FILES.items()} | {store.RUN: 1, store.STATE: 1}
ENTRIES = {name: {"size": size, "sha256": NO_BYTES} for name, size in SIZES.items()}


class Remote:
    """A path on the store, which is also its own file system."""

    def __init__(self, path: str) -> None:
        self.path, self.name, self.fs = path, path.rpartition("/")[2], self

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.path}/{name}")

    def __str__(self) -> str:
        return f"counted://{self.path}"

    def info(self, path: str) -> dict[str, Any]:
        count()
        return {"type": "file", "size": SIZES[self.name]}

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.info(self.path)["size"])

    def find(self, path: str) -> list[str]:
        count(math.ceil(len(SIZES) / 1000))
        return [f"{path}/step-1/{store.MANIFEST}"]

    def read_bytes(self) -> bytes:
        kind, fields = ("state", {})
        if self.name == store.MANIFEST:
            kind, fields = "checkpoint", {"files": ENTRIES}
        content = json.dumps({"format": f"pretrainer-{kind}", "version": 1} | fields).encode()
        count(2, len(content))  # opening a file asks for its size
        return content

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        count(1, end - start)
        return b""

    def put_file(self, source: str, target: str) -> None:
        parts = math.ceil((size := Path(source).stat().st_size) / PART_BYTES)
        count(2 + parts, size, 2 + math.ceil(parts / PARALLEL_PARTS))


def read_into(buffer: memoryview, path: Remote, start: int) -> int:
    count(1, len(buffer))
    if start <= 8:
        buffer[:] = header(*FILES[path.name])[start : start + len(buffer)]
    return len(buffer)


def file_digest(path: Any) -> str:
    if isinstance(path, Remote):
        count(1 + math.ceil(SIZES[path.name] / PART_BYTES), SIZES[path.name])
    else:
        counts["read_back"] += path.stat().st_size
    return NO_BYTES


class Rank(Comm):
    """One rank. Rank 0's work in a broadcast is counted once, however many ranks there are."""

    def __init__(self, rank: int, size: int, others: Iterable[list[Any]] = ()) -> None:
        self.rank, self.size, self.once, self._others = rank, size, Counter[str](), iter(others)

    def all_gather_object(self, value: Any) -> list[Any]:
        text = json.dumps(next(self._others, None) or [value] * self.size)
        counts["received"] += len(text)
        return json.loads(text)

    def broadcast_object(self, make: Callable[[], Any]) -> Any:
        before = counts.copy()
        text = json.dumps(make())
        self.once.update(counts - before)
        counts["received"] += len(text)
        return json.loads(text)


@cache
def header_messages(kind: str, ranks: int) -> list[Any]:
    """Return what each rank sends to the others as they open the files together."""
    if ranks < RANKS:  # a message has an item for each file that its rank has opened
        return [[x for (x,) in header_messages(kind, RANKS)[rank::ranks]] for rank in range(ranks)]
    messages = []

    class Sender(Rank):
        def all_gather_object(self, value: Any) -> list[Any]:
            messages.append(value)
            raise InterruptedError

    paths = store.tensor_files(Remote("run/checkpoints/step-1"), kind)
    for rank in range(ranks):
        with suppress(InterruptedError):
            sharded.StoredShards(paths, Sender(rank, ranks))
    return messages


def measure(name: str, work: Callable[[], Any], comm: Rank) -> dict[str, str]:
    counts.clear()
    started = time.process_time()
    work()
    totals = {key: (counts[key] - comm.once[key]) * comm.size + comm.once[key] for key in counts}
    return {
        "job": name,
        "requests": f"{totals['requests']:,}",
        "GB": f"{totals['bytes'] / 1e9:,.0f}",
        "in series": f"{counts['in_series']:,}",
        "GB read back": f"{totals.get('read_back', 0) / 1e9:,.0f}",
        "MB of messages to a rank": f"{counts['received'] / 1e6:.1f}",
        "CPU seconds of a rank": f"{time.process_time() - started:.1f}",
    }


def save() -> dict[str, str]:
    def write(folder: Path) -> dict[str, Any]:
        entries = {}
        for name in (store.file_name(kind, comm.rank) for kind in KINDS):
            if sharded.save_shards({}, folder / name):  # it has hashed what it wrote
                entries[name] = ENTRIES[name]
            with (folder / name).open("wb") as file:
                file.truncate(SIZES[name])
        return entries

    comm = Rank(MEASURED_RANK, RANKS)
    return measure("save", lambda: store.Checkpoints(Remote("run")).save(2, write, 2, comm), comm)


def resume(ranks: int, tp: int) -> dict[str, str]:
    def spec(name: str, shape: tuple[int, ...]) -> Any:
        box = box_of(shape, comm.rank, ranks, tp, int(name.endswith("output.weight")))
        return SimpleNamespace(shape=shape, box=box)

    def restore(stored: Any) -> None:
        for name, x in model.shard_specs.items():
            stored.read(name, x.box)

    def load(shapes: dict[str, tuple[int, ...]], read: Any) -> None:
        for key, shape in shapes.items():
            read(key, model.shard_specs[key.partition("/")[0]].box if shape else ())

    def work() -> None:
        checkpoints = store.Checkpoints(Remote("run"))
        folder = checkpoints.path(checkpoints.newest_intact_step(comm))
        optimizer, objective = SimpleNamespace(load=load), SimpleNamespace()
        checkpointer.load_checkpoint(folder, model, optimizer, objective, comm)

    comm = Rank(MEASURED_RANK, ranks, [[], *(header_messages(kind, ranks) for kind in KINDS)])
    specs = {name: spec(name, shape) for name, shape in SHAPES.items()}
    model = SimpleNamespace(shard_specs=specs, restore=restore)
    return measure(f"verify and resume on {ranks} ranks, tensor={tp}", work, comm)


def export_weights(folder: Path) -> dict[str, str]:
    def write_shards(weights: dict[str, Any], *_: Any) -> None:
        for weight in weights.values():
            weight.make()

    def check_logits(*_: Any, read: Any) -> None:
        for name in SHAPES:
            read(name)

    def work() -> None:
        read = checkpointer.open_shards(Remote("run/checkpoints/step-1"), store.WEIGHTS).__getitem__
        args = [MODEL, read, {}, Inheritance(), torch.float32, folder, "model", 0]
        if "read_once" in inspect.signature(export.write_weights).parameters:
            args.append(True)
            patch.object(export, "FolderWeights").start()
            patch.object(export, "from_hf_weights").start()
            patch("pretrainer.model_io.parity.read_back._sample", lambda _: torch.ones(1)).start()
        export.write_weights(*args)

    export.write_shards, export.check_logits = write_shards, check_logits
    return measure("read for the export and its check", work, Rank(0, 1))


def measure_all() -> list[dict[str, str]]:
    storage.read_into = sharded.read_into = read_into
    storage.in_parallel, store.file_digest = in_parallel, file_digest
    storage.with_retries = lambda name, request: request()
    np.copyto = torch.Tensor.__setitem__ = lambda *_: None  # memory that is never touched is free
    with tempfile.TemporaryDirectory() as folder:
        resumes = [resume(RANKS, 1), resume(RANKS, 8), resume(64, 1)]
        return [save(), *resumes, export_weights(Path(folder))]


def report(title: str, source: Path) -> None:
    side = Side(__file__, "--measure", env={"PYTHONPATH": source})
    side.advance()
    table(title, side.result["rows"])


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps({"rows": measure_all()}))
        sys.exit()
    report("The working tree", HERE.parent / "src")
    for commit in sys.argv[1:]:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
        with tempfile.TemporaryDirectory() as old, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(old, filter="data")
            report(commit, Path(old, "src"))
