"""Finds the stored segments of a corpus, and divides the rest of its files into tasks."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from pretrainer.core.console import Progress
from pretrainer.data.io.formats import File, extension_of
from pretrainer.data.parts.split import FilePart, split_file
from pretrainer.data.preprocess.segments.encode import encode_parts
from pretrainer.data.preprocess.segments.recipe import DOCUMENT_LAYOUTS, Recipe, segment_key
from pretrainer.data.preprocess.segments.store import Segment, SegmentStore
from pretrainer.data.preprocess.workers import Workers

T = TypeVar("T")

# These sizes decide only how the work is divided. No output depends on them.
MIN_TASK_BYTES, MAX_TASK_BYTES = 2**21, 2**26
MAX_TASK_FILES = 2**11
# Splitting a compressed file makes a copy of it. So a file between these sizes is split only if it
# is a large share of the work.
MIN_SPLIT_BYTES, ALWAYS_SPLIT_BYTES = 2**23, 2**29
MIN_TASKS = 256
COMPRESSION_RATIO = 3  # a guess, for text
OPENING_BYTES = 2**10  # opening a file takes as long as tokenizing this much


def _text_bytes(file: File) -> int:
    """Estimate the work in a file."""
    is_compressed = file.format == "parquet" or not file.name.lower().endswith(
        extension_of(file.name)
    )
    return OPENING_BYTES + (COMPRESSION_RATIO * file.size if is_compressed else file.size)


def _task_bytes(total: int, tasks: int) -> int:
    """Return a power of two, so that a file that has grown a little keeps its earlier parts."""
    return min(MAX_TASK_BYTES, max(MIN_TASK_BYTES, 2 ** (total // tasks).bit_length() // 2))


def group_by_size(items: Sequence[T], sizes: Sequence[int]) -> tuple[list[list[T]], list[int]]:
    """Group consecutive items into tasks. Return the tasks and their sizes."""
    limit = _task_bytes(sum(sizes), MIN_TASKS)
    groups: list[list[T]] = []
    totals: list[int] = []
    for item, size in zip(items, sizes, strict=True):
        if not groups or totals[-1] + size > limit or len(groups[-1]) == MAX_TASK_FILES:
            groups.append([])
            totals.append(0)
        groups[-1].append(item)
        totals[-1] += size
    return groups, totals


def _split(recipe: Recipe, scratch: Path, file: File) -> list[FilePart]:
    return split_file(file, recipe.corpus, _task_bytes(_text_bytes(file), 64), scratch)


def _split_large_files(
    files: Mapping[str, File], recipe: Recipe, scratch: Path, workers: Workers
) -> dict[str, list[FilePart]]:
    """Return the parts of each file that is worth splitting."""
    if recipe.layout not in DOCUMENT_LAYOUTS:
        return {}
    share = sum(map(_text_bytes, files.values())) // MIN_TASKS
    limit = max(MIN_SPLIT_BYTES, min(ALWAYS_SPLIT_BYTES, share))
    large = {key: file for key, file in files.items() if _text_bytes(file) > limit}
    sizes = [file.size for file in large.values()]
    split = partial(_split, recipe, scratch)
    parts = workers.map(split, list(large.values()), "Splitting large files", sizes)
    return dict(zip(large, parts, strict=True))


def _show_progress(progress: Progress, done: int, task_size: int, fraction: float) -> None:
    progress.update(done + fraction * task_size)


def _encode(
    parts: Mapping[str, FilePart], recipe: Recipe, store: SegmentStore, workers: Workers
) -> dict[str, Segment]:
    work = [x.extent.length if x.extent else _text_bytes(x.file) for x in parts.values()]
    groups, sizes = group_by_size(list(parts), work)
    tasks = [{key: parts[key] for key in group} for group in groups]
    workers.announce(sum(sizes))
    if engine := workers.engine_to_tokenize(sizes):
        packs = engine.map(partial(encode_parts, recipe, store), tasks, "Tokenizing", sizes)
        return {key: segment for pack in packs for key, segment in pack.items()}
    segments: dict[str, Segment] = {}
    done = 0
    with Progress("Tokenizing", sum(sizes)) as progress:
        for task, size in zip(tasks, sizes, strict=True):
            report_progress = partial(_show_progress, progress, done, size)
            segments |= encode_parts(recipe, store, task, report_progress)
            done += size
    return segments


def make_segments(
    files: Sequence[File], recipe: Recipe, store: SegmentStore, scratch: Path, workers: Workers
) -> tuple[list[tuple[FilePart, Segment]], set[int]]:
    """Return a corpus's parts in order with their segments, tokenizing those that are missing.

    Also return the positions of the files that were tokenized, wholly or in part.
    """
    whole = [FilePart(file, file.size) for file in files]
    keys = [segment_key(part) for part in whole]
    segments = store.find(keys)
    missing: dict[str, File] = {}
    for key, file in zip(keys, files, strict=True):
        if key not in segments:
            missing.setdefault(key, file)
    split = _split_large_files(missing, recipe, scratch, workers)
    parts = {
        key: [(segment_key(x), x) for x in split.get(key) or [FilePart(file, file.size)]]
        for key, file in missing.items()
    }
    if split:
        segments |= store.find(part_key for key in split for part_key, _ in parts[key])
    new: dict[str, FilePart] = {}
    for part_key, part in (x for own in parts.values() for x in own if x[0] not in segments):
        new.setdefault(part_key, part)
    segments |= _encode(new, recipe, store, workers)

    # A split file also gets one segment for the whole, so that it need not be split to be reused.
    for key in split.keys() - segments.keys():
        segments[key] = Segment()
        for part_key, _ in parts[key]:
            segments[key].extend(segments[part_key])
        store.write_pack({key: segments[key]})
    ordered = []
    for key, part in zip(keys, whole, strict=True):
        own = parts[key] if missing.get(key) is part.file else [(key, part)]
        ordered += [(x, segments[part_key]) for part_key, x in own]
    tokenized = {key for key, own in parts.items() if any(part_key in new for part_key, _ in own)}
    return ordered, {position for position, key in enumerate(keys) if key in tokenized}
