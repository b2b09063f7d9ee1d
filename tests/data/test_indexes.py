"""Indexes give the examples that plain loops give, are built once, and stay out of the RSS.

Stopped runs resume on the order that the loops in this file define.
"""

import sys
import threading
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from pretrainer.data.sampling import chunks
from pretrainer.data.sampling.bin_packing import LEFT_OUT, Packs
from pretrainer.data.sampling.chunks import SentenceChunks, TokenChunks
from pretrainer.data.store import indexes, mapped_pages
from pretrainer.data.store.dataset import DatasetWriter, TokenizedDataset
from pretrainer.data.store.token_shards import memory_map
from pretrainer.objectives.common.lengths import fitting_length, text_lengths


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(indexes, "BLOCK_ROWS", 37)
    monkeypatch.setattr(chunks, "BLOCK_SENTENCES", 200)


@pytest.fixture
def always_cached(monkeypatch, empty_cache):
    monkeypatch.setattr(indexes, "MIN_CACHED_ROWS", 0)
    return empty_cache / "indexes"


@pytest.fixture
def store(tmp_path_factory):
    """Write texts of the given lengths, and return a function that opens them afresh."""

    def write(lengths, marks=()):
        folder = tmp_path_factory.mktemp("dataset") / "main"
        vocabulary = SimpleNamespace(vocab_size=2**20, output_vocab_size=2)
        with ExitStack() as files:
            writer = DatasetWriter(folder, vocabulary, files)
            sizes = np.stack([lengths, lengths], axis=1)
            writer.texts.append(np.arange(sum(lengths)), sizes, np.ones(len(lengths), bool))
            for mark in marks:
                writer.add_mark(int(mark))
        description = writer.describe()
        return lambda: TokenizedDataset(folder, description, "a.txt", {}, False)

    return write


def random_lengths(rng, count, longest):
    """Draw lengths that are even, mostly short, or few and repeated. Some are zero."""
    return [
        rng.integers(longest + 1, size=count),
        rng.geometric(4 / (longest + 4), count).clip(max=longest + 1) - 1,
        rng.choice(rng.integers(longest + 1, size=3), count),
    ][rng.integers(3)]


@pytest.mark.parametrize("seed", range(6))
def test_token_chunks_cut_each_document_in_turn(seed, store, small_blocks):
    rng = np.random.default_rng(seed)
    lengths, length, extra = random_lengths(rng, 150, 30), int(rng.integers(1, 20)), seed % 2
    expected = [
        (start, min(start + length, end), first, end)
        for first, end in pairwise([0, *np.cumsum(lengths)])
        for start in range(first, end + extra, length)
    ]
    source = TokenChunks(store(lengths)(), length, extra)
    assert [source.span(index) for index in range(len(source))] == expected


@pytest.mark.parametrize("seed", range(12))
def test_sentence_chunks_take_as_many_sentences_as_fit(seed, store, small_blocks):
    rng = np.random.default_rng(seed)
    marks = np.append(random_lengths(rng, 90, 8), [250, 3])  # one exceeds a block
    lengths, length = random_lengths(rng, marks.sum(), 25), int(rng.integers(1, 40))
    offsets, cuts = [0, *np.cumsum(lengths)], [0]
    for first, last in pairwise([0, *np.cumsum(marks)]):
        ends = offsets[first : last + 1]
        while (start := cuts[-1]) < ends[-1]:
            stop = ends[bisect_right(ends, start + length) - 1]
            cuts.append(stop if stop > start else start + length)
    source = SentenceChunks(store(lengths, marks)(), length)
    found = [np.concatenate(source[index]).tolist() for index in range(len(source))]
    assert found == [list(range(start, stop)) for start, stop in pairwise(cuts)]


def pack_one_by_one(lengths, capacity):
    rows, free_sizes, rows_by_free = [], [], defaultdict(list)
    for index in sorted(np.flatnonzero(lengths <= capacity), key=lambda index: -lengths[index]):
        position = bisect_left(free_sizes, lengths[index])
        if position == len(free_sizes):
            rows.append(row := [])
            free = capacity
        else:
            free = free_sizes[position]
            row = rows_by_free[free].pop()
            if not rows_by_free[free]:
                del free_sizes[position]
        row.append(index)
        free -= lengths[index]
        if not rows_by_free[free]:
            insort(free_sizes, free)
        rows_by_free[free].append(row)
    return [sorted(row) for row in rows]


def lengths_up_to(dataset, rows, capacity):
    lengths = text_lengths(dataset, rows)
    return np.where(lengths <= capacity, lengths, LEFT_OUT)


@pytest.mark.parametrize("seed", range(40))
def test_packs_are_those_of_placing_one_record_at_a_time(seed, store, small_blocks):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(1, 70))
    lengths = random_lengths(rng, rng.integers(1, 400), int(rng.integers(1, capacity + 9)))
    packs = Packs(store(lengths)(), capacity, lengths_up_to, capacity)
    assert [row.tolist() for row in packs] == pack_one_by_one(lengths, capacity)
    assert len(packs) == len(list(packs))


def test_packs_are_nearly_full_and_the_same_from_the_disk(store, small_blocks, always_cached):
    lengths = np.random.default_rng(0).integers(1, 300, 3000)
    packs = Packs(store(lengths)(), 512, text_lengths)
    assert [row.tolist() for row in packs] == pack_one_by_one(lengths, 512)
    assert len(packs) < 1.01 * lengths.sum() / 512


@pytest.mark.parametrize("count", [1, 2, 100, 101, 102, 350])
def test_the_fitting_length_follows_the_quantile(count, store, small_blocks):
    lengths = np.random.default_rng(count).permutation([3] * count + [40, 300, 1100])[:count]
    needed = min(lengths.max(), max(16, np.quantile(lengths, 0.99, method="higher")))
    assert fitting_length([store(lengths)()], 16, text_lengths) == 2 ** np.ceil(np.log2(needed))


passes = []


def counted_lengths(dataset, rows, factor):
    passes.append(factor)
    return factor * text_lengths(dataset, rows)


def test_an_index_is_built_once_for_each_content_and_setting(store, always_cached):
    passes.clear()
    first, moved, other = store([1, 2, 3]), store([1, 2, 3]), store([1, 3, 2])
    cases = [(first, 1), (first, 1), (moved, 1), (first, 2), (other, 1)]
    found = [indexes.record_cumsum(opened(), counted_lengths, n).tolist() for opened, n in cases]
    assert found == [[0, 1, 3, 6]] * 3 + [[0, 2, 6, 12], [0, 1, 4, 6]]
    assert passes == [1, 2, 1]


def test_ranks_that_start_together_build_an_index_once(store, always_cached):
    passes.clear()
    opened, found, start = store([1, 2, 3]), [], threading.Barrier(4)

    def rank():
        dataset = opened()
        start.wait()
        found.append(indexes.record_sum(dataset, counted_lengths, 1))

    ranks = [threading.Thread(target=rank) for _ in range(4)]
    for thread in ranks:
        thread.start()
    for thread in ranks:
        thread.join()
    assert found == [6] * 4 and passes == [1]


@pytest.mark.parametrize("name", ["values.bin", "manifest.json", ".seal"])
@pytest.mark.parametrize("damage", ["zeroed", "cut", "deleted"])
def test_a_damaged_index_is_built_again(name, damage, store, always_cached):
    opened = store([1, 2, 3])
    indexes.record_cumsum(opened(), text_lengths)
    (file,) = always_cached.glob(f"*/{name}")
    size = file.stat().st_size
    file.unlink()
    if damage != "deleted":
        file.write_bytes(bytes(size if damage == "zeroed" else 8))
    if name == ".seal":  # nothing vouches for the values now
        file.with_name("values.bin").write_bytes(bytes(32))
    assert indexes.record_cumsum(opened(), text_lengths).tolist() == [0, 1, 3, 6]


def test_a_small_corpus_leaves_no_index_in_the_cache(store, empty_cache):
    assert len(SentenceChunks(store([5] * 600, [3] * 200)(), 10)) == 400
    assert not empty_cache.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to unmap pages")
def test_reading_a_mapped_file_does_not_keep_it_resident(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_pages, "MAX_RESIDENT_BYTES", 2**21)
    count = 2**23
    np.arange(count).tofile(tmp_path / "values.bin")
    values = memory_map(tmp_path / "values.bin", "<i8", count)[::2]  # only a view is kept
    before = mapped_pages.resident_file_bytes()
    for _ in range(2):
        total = sum(int(values[rows].sum()) for rows in indexes.row_blocks(len(values)))
        assert total == len(values) * (len(values) - 1)
    assert mapped_pages.resident_file_bytes() - before < 8 * count / 2
