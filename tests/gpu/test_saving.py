"""Pinned saves, and the fingerprints of frozen weights."""

from pathlib import Path

import pytest
import torch

from pretrainer.checkpoint.frozen import fingerprint
from pretrainer.checkpoint.host_buffers import HostBuffers
from pretrainer.parallel.shard_spec import ShardSpec

from gpu_support import DEVICE, ON_DEVICE, SMALL_RUN, needs_cuda, needs_gpu
from support import train

pytestmark = needs_gpu


def shards_of(tensors, device):
    return {k: ShardSpec.whole(x.shape).local_shard(x.to(device)) for k, x in tensors.items()}


def test_a_copy_is_pinned_and_complete_when_it_returns():
    tensors = {"large": torch.randn(2**12, 2**12), "odd": torch.randn(7).bfloat16()}
    shards, buffers = shards_of(tensors, DEVICE), HostBuffers()
    for step in range(1, 4):
        for shard in shards.values():
            shard.values.fill_(step)
        for copy in buffers.copy({"file": shards})["file"].values():
            assert copy.values.view(-1)[-1] == step and (copy.values == step).all()
            assert DEVICE != "cuda" or copy.values.is_pinned()
    buffers.release()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_is_the_same_on_any_device(dtype):
    tensors = {str(shape): torch.randn(shape).to(dtype) for shape in [(64, 128), (5, 3), (9,)]}
    assert fingerprint(shards_of(tensors, DEVICE)) == fingerprint(shards_of(tensors, "cpu"))


@needs_cuda
def test_a_pinned_save_writes_the_same_files_as_a_blocking_one(corpus):
    args = [*SMALL_RUN, ON_DEVICE, "train.deterministic=true", "train.steps=4"]
    args += ["checkpoint.every=1", "checkpoint.keep=4", "train.compile=false"]
    for background in ("true", "false"):
        train(corpus, f"run-{background}", *args, f"checkpoint.background={background}")
    files = sorted(Path("run-false").glob("checkpoints/*/*.safetensors"))
    assert len(files) == 8
    for path in files:
        assert Path("run-true", *path.parts[1:]).read_bytes() == path.read_bytes(), path
