"""Joins selections into the files of a corpus, with a task for each shard and each index."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.data.io.limits import batched
from pretrainer.data.preprocess.segments.arrays import (
    offsets_of,
    read_arrays,
    splice,
    unsynced_output,
)
from pretrainer.data.preprocess.segments.select import BLOCK_STRIDE, Selection
from pretrainer.data.preprocess.segments.store import STORES, SegmentStore, store_folder
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.store import token_shards
from pretrainer.data.store.dataset import DIGESTS, MARKS, PARTS
from pretrainer.data.store.token_shards import INDEX, describe_store, shard_name

MIN_CHARS_TO_SHARE = 2**19  # a block keeps its own copy of fewer characters' tokens
Checksums = dict[str, tuple[int, str]]  # the size and the SHA-256 of files, by relative path


class _Output:
    """A file that is being written, and its checksum so far."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._file = files.enter_context(files.enter_context(unsynced_output(path)).open("wb"))
        self._digest, self._size = hashlib.sha256(), 0

    def write(self, array: np.ndarray) -> None:
        content = array.tobytes()
        self._file.write(content)
        self._digest.update(content)
        self._size += len(content)

    @property
    def checksum(self) -> tuple[int, str]:
        return self._size, self._digest.hexdigest()


class _Index(NamedTuple):
    """What the index files of one dataset add up to."""

    checksums: Checksums
    totals: dict[str, list[int]]  # the tokens and the bytes of each store
    digests: dict[str, bytes]  # of each store's token offsets


def _relative(store: str, file: str) -> str:
    return store_folder(Path(), store).joinpath(file).as_posix()


def _read_ahead(paths: Sequence[Path]) -> Iterator[dict[str, np.ndarray]]:
    for batch in batched(paths, storage.MAX_PARALLEL_REQUESTS, lambda _: 0):
        yield from (arrays for arrays, _ in storage.in_parallel(read_arrays, batch))


def _write_index(target: Path, dataset: str, selections: Sequence[Path]) -> _Index:
    """Write all the files of a dataset but its tokens."""
    totals = {name: np.zeros(2, "<i8") for name in STORES}
    digests = {name: hashlib.sha256() for name in STORES}
    with ExitStack() as files:
        names = [MARKS, DIGESTS, *(_relative(name, INDEX) for name in STORES)]
        outputs = {name: _Output(target / dataset / name, files) for name in names}
        for name in STORES:
            outputs[_relative(name, INDEX)].write(totals[name])
        for arrays in _read_ahead(selections):
            outputs[MARKS].write(arrays[f"{dataset}/marks"])
            outputs[DIGESTS].write(arrays[f"{dataset}/digests"])
            for name in STORES:
                sizes = arrays[f"{dataset}/{name}/sizes"]
                ends = np.cumsum(sizes, axis=0, dtype="<i8") + totals[name]
                outputs[_relative(name, INDEX)].write(ends)
                digests[name].update(ends[:, 0].tobytes())
                if len(ends):
                    totals[name] = ends[-1]
    return _Index(
        {name: output.checksum for name, output in outputs.items()},
        {name: total.tolist() for name, total in totals.items()},
        {name: digest.digest() for name, digest in digests.items()},
    )


def _selected_tokens(store: SegmentStore, selection: Path, dataset: str, name: str) -> np.ndarray:
    arrays, blocks = read_arrays(selection)
    read_block = lru_cache(maxsize=1)(store.read_tokens)

    def read(start: int, stop: int) -> np.ndarray:
        number, first = divmod(start, BLOCK_STRIDE)
        return read_block(blocks[number])[name][first : first + stop - start]

    return splice(arrays[f"{dataset}/{name}/ranges"], arrays[f"{dataset}/{name}/rest"], read)


def _write_shard(
    store: SegmentStore, path: Path, dataset: str, name: str, slices: list[tuple[Path, int, int]]
) -> tuple[int, str]:
    """Write a shard from (selection, start, stop) slices, and return its size and checksum."""
    with ExitStack() as files:
        output = _Output(path, files)
        for selection, start, stop in slices:
            output.write(_selected_tokens(store, selection, dataset, name)[start:stop])
    return output.checksum


def _slices_by_shard(
    selections: Sequence[Selection], key: str
) -> list[list[tuple[Path, int, int]]]:
    shards: list[list[tuple[Path, int, int]]] = []
    room = 0
    for selection in selections:
        start, tokens = 0, selection.tokens[key]
        while start < tokens:
            if not room:
                shards.append([])
                room = token_shards.SHARD_TOKENS
            stop = min(tokens, start + room)
            shards[-1].append((selection.path, start, stop))
            room, start = room - (stop - start), stop
    return shards


def assemble(
    selections: Sequence[Selection],
    store: SegmentStore,
    dtypes: dict[str, str],
    target: Path,
    workers: Workers,
) -> tuple[dict[str, Any], Checksums]:
    """Write both datasets into `target`. Return their entries for the manifest, and checksums.

    The caller must flush the files to the disk.
    """
    paths = [selection.path for selection in selections]
    tasks: dict[str, Callable[[], Any]] = {
        dataset: partial(_write_index, target, dataset, paths) for dataset in PARTS
    }
    sizes = [len(paths)] * len(tasks)
    shards: dict[tuple[str, str], list[str]] = {(x, y): [] for x in PARTS for y in STORES}
    for (dataset, name), files in shards.items():
        for number, slices in enumerate(_slices_by_shard(selections, f"{dataset}/{name}")):
            files.append(file := f"{dataset}/{_relative(name, shard_name(number))}")
            tasks[file] = partial(_write_shard, store, target / file, dataset, name, slices)
            sizes.append(sum(stop - start for _, start, stop in slices))
    outcomes = workers.map(operator.call, list(tasks.values()), "Writing the corpus", sizes)
    results = dict(zip(tasks, outcomes, strict=True))

    checksums: Checksums = {file: results[file] for files in shards.values() for file in files}
    descriptions: dict[str, Any] = {}
    for dataset in PARTS:
        index: _Index = results[dataset]
        checksums |= {f"{dataset}/{name}": x for name, x in index.checksums.items()}
        descriptions[dataset] = {}
        for name in STORES:
            tokens, text_bytes = index.totals[name]
            documents = index.checksums[_relative(name, INDEX)][0] // 16 - 1
            digests = [bytes.fromhex(results[file][1]) for file in shards[dataset, name]]
            descriptions[dataset][name] = describe_store(
                dtypes[name], documents, tokens, text_bytes, index.digests[name], digests
            )
        size, fingerprint = index.checksums[MARKS]
        descriptions[dataset]["marks"] = {"count": size // 8, "fingerprint": fingerprint}
    return descriptions, checksums


def _share_block(
    store: SegmentStore,
    dataset: Path,
    shard_tokens: int,
    task: tuple[str, list[tuple[Path, dict[str, int]]]],
) -> None:
    """Make a block refer to `dataset`, given the selections that use it and where those start."""
    block, uses = task
    # For each store, the (count, start in the dataset) by position in the block. Identical files
    # use a position twice.
    found: dict[str, dict[int, tuple[int, int]]] = {name: {} for name in STORES}
    with suppress(DamagedFile):  # the corpus is whole; a damaged block is made again when needed
        for selection, starts in uses:
            arrays, blocks = read_arrays(selection)
            for name in STORES:
                for position, count, address in arrays[f"main/{name}/ranges"].tolist():
                    number, first = divmod(address, BLOCK_STRIDE)
                    if blocks[number] == block:
                        found[name][first] = count, starts[name] + position
        ranges = {}
        for name in STORES:
            rows, end = [], 0
            for first, (count, start) in sorted(found[name].items()):
                if (overlap := max(0, end - first)) < count:
                    rows.append((first + overlap, count - overlap, start + overlap))
                    end = first + count
            ranges[name] = np.array(rows, np.int64).reshape(-1, 3)
        store.refer_to(block, dataset, shard_tokens, ranges)


def share_tokens(
    selections: Sequence[Selection], store: SegmentStore, corpus: Path, workers: Workers
) -> None:
    """Make the large blocks refer to the finished `corpus`, so that tokens are stored only once."""
    starts = {
        name: offsets_of(np.array([x.tokens[f"main/{name}"] for x in selections])).tolist()
        for name in STORES
    }
    uses: dict[str, list[tuple[Path, dict[str, int]]]] = {}
    sizes: dict[str, int] = {}
    for number, selection in enumerate(selections):
        for block, size in selection.blocks.items():
            own_starts = {name: starts[name][number] for name in STORES}
            uses.setdefault(block, []).append((selection.path, own_starts))
            sizes[block] = sizes.get(block, 0) + size
    tasks = [(block, uses[block]) for block in uses if sizes[block] >= MIN_CHARS_TO_SHARE]
    share = partial(_share_block, store, corpus / "main", token_shards.SHARD_TOKENS)
    workers.map(share, tasks, "Freeing space", [sizes[block] for block, _ in tasks])
