"""A sharded checkpoint is read correctly, with few requests, a small index and bounded memory."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from pretrainer.checkpoint import sharded
from pretrainer.checkpoint.sharded import StoredShards, save_shards
from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.shard_spec import LocalShard, chunk_box, slices, whole_box


def layers(count, rows, columns=6):
    generator = torch.Generator().manual_seed(0)
    return {f"blocks.{n}.w": torch.randn(rows, columns, generator=generator) for n in range(count)}


def box_of(shape, rank, row_parts, column_parts=1):
    row, column = divmod(rank, column_parts)
    return chunk_box(chunk_box(whole_box(shape), 0, row, row_parts), 1, column, column_parts)


def save(tensors, row_parts, column_parts=1, remote=False):
    """Save the matrices in shards, with the scalars in rank 0's file, and return the paths."""
    paths = []
    for rank in range(row_parts * column_parts):
        shards = {}
        for name, x in tensors.items():
            if x.ndim or not rank:
                box = box_of(x.shape, rank, row_parts, column_parts) if x.ndim else ()
                shards[name] = LocalShard(x[slices(box)], tuple(x.shape), box)
        save_shards(shards, path := Path(f"{rank}.safetensors"))
        paths.append(storage.locate(f"memory://{Path.cwd().name}/{path}") if remote else path)
        if remote:
            storage.upload(path, paths[-1])
    return paths


@pytest.fixture
def reads(monkeypatch):
    """The size of every read."""
    sizes, read = [], storage.read_into
    monkeypatch.setattr(storage, "read_into", lambda x, *at: sizes.append(len(x)) or read(x, *at))
    return sizes


def on_ranks(size, work):
    """Run `work(comm)` in a thread for each rank. Return the bytes that each rank receives."""
    barrier, values, traffic = Barrier(size, timeout=60), [None] * size, SimpleNamespace(bytes=0)

    class Threads(Comm):
        def all_gather_object(self, value):
            values[self.rank] = json.dumps(value)
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            if self.is_main:
                traffic.bytes += sum(map(len, gathered))
            return list(map(json.loads, gathered))

    def run(rank):
        comm = Threads()
        comm.rank, comm.size = rank, size
        work(comm)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(run, range(size)))
    return traffic.bytes


def test_a_file_is_safetensors_and_its_checksum_is_known_without_reading_it():
    tensors = {"b": torch.ones(3, dtype=torch.bfloat16), "a": torch.randn(3, 5).T}
    tensors |= {"count": torch.tensor(7), "mask": torch.tensor([True])}
    shards = {k: LocalShard(x, tuple(x.shape), whole_box(x.shape)) for k, x in tensors.items()}
    entry = save_shards(shards, path := Path("file"))
    content = path.read_bytes()
    assert entry == {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("request_bytes", [8, 100, 2**25])
@pytest.mark.parametrize(("saved", "read"), [((5, 1), (3, 2)), ((2, 4), (7, 1)), ((1, 1), (2, 3))])
def test_any_layout_reads_any_other(saved, read, request_bytes, monkeypatch):
    monkeypatch.setattr(storage, "MAX_REQUEST_BYTES", request_bytes)
    tensors = layers(2, 11) | {"small": torch.randn(2, 6).bfloat16()}
    stored = StoredShards(save(tensors, *saved))
    for rank in range(read[0] * read[1]):
        boxes = {name: box_of(x.shape, rank, *read) for name, x in tensors.items()}
        stored.read_ahead(boxes)
        for name, box in boxes.items():
            assert torch.equal(stored.read(name, box), tensors[name][slices(box)])


def test_a_missing_or_short_file_is_never_read_as_anything():
    paths = save(layers(2, 8), 4)
    with pytest.raises(DamagedFile, match="holds 36 of 48 values"):
        StoredShards(paths[1:])["blocks.0.w"]
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    with pytest.raises(DamagedFile, match="cut short"):
        dict(StoredShards(paths))


@pytest.mark.parametrize("ranks", [4, 32])
def test_a_resume_costs_each_rank_four_requests_and_a_few_bytes_of_index(ranks, reads, monkeypatch):
    monkeypatch.setattr(sharded, "MAX_GAP_BYTES", 0)
    matrices = layers(12, 2 * ranks)
    steps = {f"{name}/step": torch.tensor(3.0) for name in matrices}
    tensors = matrices | steps
    paths = save(tensors, ranks, remote=True)

    def resume(comm):
        stored = StoredShards(paths, comm)
        boxes = {name: box_of(x.shape, comm.rank, ranks) for name, x in matrices.items()}
        boxes |= dict.fromkeys(steps, ())
        stored.read_ahead(boxes)
        for name, box in boxes.items():
            assert torch.equal(stored.read(name, box), tensors[name][slices(box)])

    received = on_ranks(ranks, resume)
    # A header's length, the header, the shards and rank 0's steps. Rank 0 may read one more header.
    assert len(reads) <= 4 * ranks + 2
    assert received < 2500 + 70 * ranks  # two tables of contents, and a line for each file


def test_whole_tensors_are_read_once_in_bounded_windows(reads, monkeypatch):
    tensors = layers(24, 8)
    stored = StoredShards(save(tensors, 4, remote=True))
    monkeypatch.setattr(sharded, "MAX_WINDOW_BYTES", 6 * 8 * 6 * 4)  # six tensors
    reads.clear()
    assert "blocks.0.w" in stored and not reads
    for name, tensor in tensors.items():
        assert torch.equal(stored[name], tensor)
    assert reads == [6 * 2 * 6 * 4] * 16  # four windows of each file


def test_reading_out_of_order_wastes_at_most_one_more_pass(reads, monkeypatch):
    tensors = layers(48, 8)
    stored = StoredShards(save(tensors, 2))
    monkeypatch.setattr(sharded, "MAX_WINDOW_BYTES", 6 * 8 * 6 * 4)
    reads.clear()
    for number in sorted(range(48), key=lambda number: number % 6):
        assert torch.equal(stored[f"blocks.{number}.w"], tensors[f"blocks.{number}.w"])
    assert sum(reads) <= 2 * sum(x.nbytes for x in tensors.values())


def test_a_remote_checksum_covers_every_byte(monkeypatch):
    monkeypatch.setattr(storage, "MAX_REQUEST_BYTES", 7)
    (path,) = save(layers(1, 8), 1, remote=True)
    content = path.read_bytes()
    assert storage.sha256(path, len(content)) == hashlib.sha256(content).hexdigest()
