"""Checkpoints hold any dtype and persistent buffers, and restore them under any sharding."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from pretrainer.checkpoint.sharded import DTYPES, StoredShards, save_shards
from pretrainer.models.build import build_initialized
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn import block as block_module
from pretrainer.nn.config import FeedForwardConfig
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import LocalShard, chunk_box, slices, whole_box

from support import arch_of

CPU = torch.device("cpu")


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_any_slice_is_read_back_from_row_shards(dtype, tmp_path):
    whole = (torch.arange(35).view(7, 5) % 11).to(dtype)
    paths = [tmp_path / f"{rank}.safetensors" for rank in range(3)]
    for rank, path in enumerate(paths):
        box = chunk_box(whole_box(whole.shape), 0, rank, len(paths))
        save_shards({"x": LocalShard(whole[slices(box)], (7, 5), box)}, path)
    stored = StoredShards(paths)
    assert_identical(stored["x"], whole)
    assert_identical(stored.read("x", (range(1, 5), range(2, 4))), whole[1:5, 2:4])


class WithBuffers(block_module.FeedForward):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("router_bias", torch.zeros(5, dtype=torch.bfloat16, device="cpu"))
        self.register_buffer("tokens_seen", torch.zeros((), dtype=torch.int64, device="cpu"))
        self.register_buffer("scratch", torch.ones(3, device="cpu"), persistent=False)


@contextmanager
def as_rank(rank, arch, dims):
    """Yield one rank's share of a model. Saving and restoring need no real collectives."""
    dist.init_process_group("fake", FakeStore(), rank=rank, world_size=dims.world_size)
    try:
        yield ParallelModel.allocate(arch, Mesh(CPU, dims), "fp32")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("saving", "restoring"),
    [
        (ParallelDims(), ParallelDims(dp_shard=2)),
        (ParallelDims(dp_shard=3), ParallelDims(pp=2)),
        (ParallelDims(pp=2, dp_replicate=2, tp=2), ParallelDims()),
    ],
    ids=str,
)
def test_buffers_survive_resharding(saving, restoring, tmp_path, monkeypatch):
    monkeypatch.setitem(block_module.FFN_MODULES, FeedForwardConfig, WithBuffers)
    arch = arch_of("llama", 2, 32, 96, 24, heads=4)
    model = build_initialized(arch, seed=0)
    for index, block in enumerate(model.encoder.blocks):
        block.ffn.router_bias.normal_()
        block.ffn.tokens_seen.fill_(2**60 + 1 + index)  # no float holds this exactly
    expected = model.weights() | model.persistent_buffers()

    paths = [tmp_path / f"{rank}.safetensors" for rank in range(saving.world_size)]
    for rank, path in enumerate(paths):
        with as_rank(rank, arch, saving) as local:
            local.fill(lambda name, spec: spec.slice_of(expected[name]))
            for name, buffer in local.model.persistent_buffers().items():
                buffer.copy_(expected[name])
            save_shards(local.local_shards(), path)
    stored = StoredShards(paths)
    assert set(stored) == set(expected) and not any("scratch" in name for name in stored)
    model.checked_reader(stored)

    for rank in range(restoring.world_size):
        with as_rank(rank, arch, restoring) as local:
            local.restore(stored)
            assert len(local.model.persistent_buffers()) == 4 // restoring.pp
            for name, buffer in local.model.persistent_buffers().items():
                assert_identical(buffer, expected[name])
            for name, weight in local.weights.items():
                assert_identical(weight.detach(), local.shard_specs[name].slice_of(expected[name]))


def test_a_checkpoint_without_buffers_leaves_their_initial_values(tmp_path, monkeypatch):
    arch = arch_of("llama", 1, 32, 96, 24, heads=4)
    old = ParallelModel(build_initialized(arch, seed=0), Mesh(CPU))
    save_shards(old.local_shards(), tmp_path / "model.safetensors")
    monkeypatch.setitem(block_module.FFN_MODULES, FeedForwardConfig, WithBuffers)
    new = ParallelModel.allocate(arch, Mesh(CPU), "fp32")
    new.restore(StoredShards([tmp_path / "model.safetensors"]))
    torch.testing.assert_close(new.weights, old.weights, rtol=0, atol=0)
    assert new.model.encoder.blocks[0].ffn.tokens_seen == 0
