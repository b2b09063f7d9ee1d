"""The host buffers of a background save. tests/gpu/test_saving.py pins real memory."""

from itertools import pairwise

import pytest
import torch

from pretrainer.checkpoint import host_buffers
from pretrainer.checkpoint.host_buffers import HostBuffers, pack
from pretrainer.parallel.shard_spec import ShardSpec


@pytest.mark.parametrize("ranks", [8, 64, 512])
def test_slabs_waste_little_of_a_70b_models_shards(ranks):
    block = [8192 * x for x in (8192, 1024, 1024, 8192, 28672, 28672, 28672, 1, 1)]
    sizes = [4 * x // ranks for x in (block * 80 + [32000 * 8192] * 2)] * 3
    slabs, places = pack(sizes)
    assert all(size.bit_count() == 1 for size in slabs) and sum(slabs) < 1.05 * sum(sizes)
    spans = sorted((*place, place[1] + size) for place, size in zip(places, sizes, strict=True))
    assert all(stop <= slabs[slab] for slab, _, stop in spans)
    assert all(a[0] < b[0] or a[2] <= b[1] for a, b in pairwise(spans))


@pytest.mark.parametrize("pinning_works", [True, False])
def test_copies_are_independent_and_reuse_their_buffers(pinning_works, monkeypatch):
    empty, events = torch.empty, []

    def allocate(*size, pin_memory=False, **options):
        if pin_memory and not pinning_works:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("synchronize"))
    monkeypatch.setattr(host_buffers, "warn", lambda message: events.append("warn"))
    monkeypatch.setattr(host_buffers, "_is_on_cuda", lambda tensor: True)
    tensors = {"a": torch.ones(3, 5).T, "b": torch.ones(7).bfloat16(), "step": torch.tensor(1)}
    tensors["empty"] = torch.ones(0, 4)
    files = {"file": {k: ShardSpec.whole(x.shape).local_shard(x) for k, x in tensors.items()}}
    buffers, addresses = HostBuffers(), []
    for _ in range(2):
        expected = {name: x.clone() for name, x in tensors.items()}
        copies = {name: x.values for name, x in buffers.copy(files)["file"].items()}
        for tensor in tensors.values():
            tensor += 1
        torch.testing.assert_close(copies, expected, rtol=0, atol=0)
        addresses.append([x.data_ptr() for x in copies.values()])
    assert addresses[0] == addresses[1]
    assert events == (["synchronize"] * 2 if pinning_works else ["warn"])
