"""CUDA graphs, the loss's large matmuls, pinned batches and expandable segments on a real GPU."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrainer.nn import linear, loss
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.parallel import device
from pretrainer.training.dataloader import Loader

from every_run import run_args
from gpu_support import (
    BF16_TOLERANCE,
    DEVICE,
    ON_DEVICE,
    SMALL_RUN,
    eager_and_compiled,
    needs_cuda,
    needs_gpu,
)
from support import assert_same_run, losses, succeed, train

pytestmark = [*needs_gpu, needs_cuda]
only_on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
RUN = [*SMALL_RUN, ON_DEVICE, "train.micro_batch_size=3", "validation.every=4"]
GRAPHS = "train.cuda_graphs=true"


@pytest.fixture
def replays(monkeypatch):
    """List the replayed graphs. On a CPU the key has no effect, and there are none."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replayed.append(replay(x)))
    return replayed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lm", "train.precision=fp32 model.dropout=0.1"),
        ("lm", "train.precision=fp32 model.dropout=0.1 train.activation_checkpointing=true"),
        ("lm", "train.precision=fp16"),
        ("lm", "train.precision=bf16 data.isolate_documents=true"),
        ("lm", "train.precision=bf16 train.compile=true"),
        ("lm", "train.precision=bf16 train.compile=true data.isolate_documents=true"),
        ("mlm", "train.precision=bf16 model.dropout=0"),
        ("t5", "train.precision=fp32 model.dropout=0"),
    ],
)
def test_graphs_give_the_losses_of_ordinary_steps(name, options, replays):
    succeed(*run_args(name, "plain", *RUN, *options.split()))
    assert not replays
    succeed(*run_args(name, "graphs", *RUN, *options.split(), GRAPHS))
    assert len(replays) >= 2 * 12 or DEVICE == "cpu"
    tolerance = 1e-3 if "fp32" in options else BF16_TOLERANCE
    assert losses(Path("graphs")) == pytest.approx(losses(Path("plain")), abs=tolerance)


@pytest.mark.parametrize(
    "model",
    [
        "qwen3",
        "llama",
        "gpt2",
        "nanochat",
        "bloom",
        "mistral model.window=32",
        "qwen2",
    ],
)
def test_auto_replays_a_small_model_and_resumes_on_the_cpu(model, corpus, replays):
    keys = [*SMALL_RUN, ON_DEVICE, "train.precision=bf16", "train.steps=120", "train.stop_at=12"]
    keys += f"model.family={model}".split()
    train(corpus, "plain", *keys, "train.cuda_graphs=false")
    assert not replays
    train(corpus, "auto", *keys)
    assert len(replays) >= 12 or DEVICE == "cpu"
    assert losses(Path("auto")) == pytest.approx(losses(Path("plain")), abs=BF16_TOLERANCE)
    succeed("train", "auto", "train.device=cpu", "parallel.offload=true", "train.stop_at=13")


@eager_and_compiled
def test_a_resume_is_exact_with_graphs_and_may_drop_them(compiled, corpus):
    args = [*RUN, "train.precision=bf16", "train.deterministic=true", "model.dropout=0.1"]
    args += [f"train.compile={compiled}", "checkpoint.every=3", "checkpoint.background=true"]
    train(corpus, "straight", *args, GRAPHS)
    for run in ("resumed", "dropped"):
        train(corpus, run, *args, GRAPHS, "train.stop_at=5")
        train(corpus, run, *args, f"train.cuda_graphs={run == 'resumed'}")
    assert_same_run(Path("resumed"), Path("straight"))
    assert losses(Path("dropped")) == pytest.approx(losses(Path("straight")), abs=BF16_TOLERANCE)


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_two_replicas_with_graphs_follow_one_gpu(corpus):
    train(corpus, "alone", *RUN)
    train(corpus, "two", *RUN, GRAPHS, "parallel.processes=2")
    assert losses(Path("two")) == pytest.approx(losses(Path("alone")), abs=1e-3)


@pytest.mark.parametrize("vocab_size", [1000, 1001] if DEVICE == "cpu" else [50257, 128256])
@pytest.mark.parametrize("fixed_rows", [False, True])
@eager_and_compiled
def test_the_loss_matches_float64(vocab_size, fixed_rows, compiled, monkeypatch):
    rows = 40 if DEVICE == "cpu" else 1024
    monkeypatch.setattr(loss, "matmul_rows", lambda *_: rows)
    monkeypatch.setattr(loss, "chunk_rows", lambda _: rows // 4)
    torch.manual_seed(0)
    shapes = (rows * 5 // 2, 64), (vocab_size, 64), (vocab_size,)
    tensors = [torch.randn(x, device=DEVICE).mul_(0.5).requires_grad_() for x in shapes]
    labels = torch.randint(vocab_size, shapes[0][:1], device=DEVICE)
    labels[::7] = IGNORE
    options = loss.LossOptions(None, 0.0, fixed_rows, Kernels(compile=compiled))
    with torch.autocast(DEVICE, torch.bfloat16):
        total, _ = loss.ChunkedCrossEntropy.apply(*tensors, labels, options)
    logits = F.linear(*(x.double() for x in tensors))
    expected = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")
    assert total.item() == pytest.approx(expected.item(), rel=1e-3)
    gradients = [torch.autograd.grad(x, tensors) for x in (total, expected)]
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@only_on_cuda
def test_a_bf16_matmul_accumulates_in_fp32_without_a_temporary():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an NVIDIA GPU from Ampere on")
    left = torch.randn(64, 4096, device=DEVICE, dtype=torch.bfloat16)
    total = linear.add_matmul(None, left.T, left, "torch")
    torch.cuda.reset_peak_memory_stats()
    linear.add_matmul(total, left.T, left, "torch")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < total.nbytes / 4
    expected = 2 * left.T.double() @ left.double()
    torch.testing.assert_close(total.double(), expected, rtol=1e-4, atol=1e-3)


@only_on_cuda
def test_prefetched_batches_are_pinned_and_outlive_their_copies():
    gpu = torch.device(DEVICE)
    loader = Loader(lambda step: [{"inputs": np.full(2**16, step)}], gpu)
    copies = []
    with loader.ahead(2, 20):
        torch.cuda._sleep(10**9)  # the copies wait behind this, while the host goes on
        for step in range(1, 21):
            (batch,) = loader(step)
            assert batch.tensors["inputs"].is_pinned()
            copies.append(device.to_device(batch, gpu)["inputs"])
    assert [x.unique().tolist() for x in copies] == [[step] for step in range(1, 21)]


@only_on_cuda
@pytest.mark.skipif(any(map(os.getenv, device.ALLOCATOR_VARIABLES)), reason="is configured")
def test_segments_expand_only_during_a_run():
    def is_expandable():
        torch.cuda.empty_cache()
        tensor = torch.empty(2**30, dtype=torch.uint8, device=DEVICE)
        segments = [x for x in torch.cuda.memory_snapshot() if x["address"] <= tensor.data_ptr()]
        return max(segments, key=lambda x: x["address"])["is_expandable"]

    with device.expandable_segments(torch.device(DEVICE)):
        assert is_expandable() == device._suits_expandable_segments(torch.device(DEVICE))
    assert not is_expandable()
