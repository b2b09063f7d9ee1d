"""FSDP and the other layouts on GPUs, with as much as possible tested on a single one."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch

from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD

import gpu_support
from gpu_support import (
    BF16_TOLERANCE,
    DEVICE,
    LOOPBACK,
    ON_DEVICE,
    SMALL_RUN,
    ddp_on_one_rank,
    needs_cuda,
    needs_gpu,
)
from support import assert_same_run, losses, step_lines, train, train_args

pytestmark = [*needs_gpu, needs_cuda]
RUN = [*SMALL_RUN, ON_DEVICE, "train.batch_size=8", "train.micro_batch_size=2"]
RUN += ["train.deterministic=true"]
SPLITTABLE = ["model.heads=4", "model.layers=4"]  # in any two ways
LAYOUTS = {
    "shard=false": 2,
    "shard=true": 2,
    "tensor=2": 2,
    "context=2": 2,
    "pipeline=2 pipeline_chunks=2": 2,
    "tensor=2 shard=true": 4,
    "shard=true keep_gathered=false defer_reduce=false": 2,
    "pipeline=2 pipeline_chunks=1": 2,
    "tensor=2 context=2 shard=true": 4,
    "replicas=2": 4,
    "pipeline=2 pipeline_chunks=2 shard=true": 4,
    "expert=2": 2,
    "expert=2 tensor=2 shard=true": 4,
}  # and the ranks that each needs
each_precision = pytest.mark.parametrize("precision", ["bf16", "fp32"])


def assert_follows_one_gpu(run, precision, fp32_tolerance=1e-3):
    tolerance = fp32_tolerance if precision == "fp32" else BF16_TOLERANCE
    assert losses(Path(run)) == pytest.approx(losses(Path("alone")), abs=tolerance)


def assert_follows_and_resumes(corpus, precision, args, layout, **tolerance):
    args = [*RUN, f"train.precision={precision}", *args]
    train(corpus, "alone", *args)
    args += [*layout, "checkpoint.every=4", "checkpoint.background=true"]
    train(corpus, "straight", *args)
    train(corpus, "resumed", *args, "train.stop_at=5")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))
    assert_follows_one_gpu("straight", precision, **tolerance)


@each_precision
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_one_rank_with_fsdp_and_nccl(precision, compiled, corpus):
    """Offloading is the only layout that uses FSDP and NCCL with a single rank."""
    args = [f"train.compile={compiled}"]
    assert_follows_and_resumes(corpus, precision, args, ["parallel.offload=true"])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_one_rank_with_ddp_and_nccl(compiled, corpus):
    """A sum over one rank changes nothing, unless a bucket is read before it is complete."""
    args = [*RUN, f"train.compile={compiled}"]
    train(corpus, "alone", *args)
    with ddp_on_one_rank() as all_reduce:
        train(corpus, "ddp", *args)
    assert all_reduce.call_count >= len(losses(Path("ddp")))
    # Not exactly, since a kernel may add up a view of a bucket in another order.
    norm, expected = (step_lines(Path(run))[0]["grad_norm"] for run in ("ddp", "alone"))
    assert norm == pytest.approx(expected, rel=1e-5)
    assert_follows_one_gpu("ddp", "fp32")


@each_precision
@pytest.mark.parametrize("encoder", ["lstm", "gru"])
def test_one_rank_with_fsdp_trains_a_recurrent_encoder(encoder, precision, corpus):
    """If cuDNN moved the weights into its own buffer, FSDP would stop refreshing them."""
    args = [f"model.encoder={encoder}", "model.dropout=0"]
    # cuDNN's recurrent layers round to TF32, which magnifies the two optimizers' differences.
    layout = ["parallel.offload=true"]
    assert_follows_and_resumes(corpus, precision, args, layout, fp32_tolerance=5e-3)


def test_a_rank_from_the_fork_server_can_use_the_gpu(corpus):
    """A forked process cannot use CUDA if anything that the server imports has initialised it."""
    train(corpus, "alone", *RUN)
    args = train_args(corpus, "forked", *RUN, "parallel.offload=true")
    assert run_ranks(partial(gpu_support.command_in_rank, args), 1, PRELOAD, False) == 0
    assert_follows_one_gpu("forked", "fp32")


def layout_keys(layout):
    return [f"parallel.{key}" for key in layout.split()]


def model_for(layout):
    return [*SPLITTABLE, "model.experts=4"] if "expert" in layout else SPLITTABLE


def run_ranks_on_one_gpu(count, args):
    """Start each rank as a launcher would on a machine of its own, so that it takes GPU 0."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = [str(Path(gpu_support.__file__).parent), *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "GLOO_SOCKET_IFNAME": LOOPBACK}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-c", "import gpu_support; gpu_support.command_over_gloo()", *args]
    with ExitStack() as cleanup:
        log = cleanup.enter_context(open("ranks.log", "w"))
        ranks = []
        for rank in range(count):
            ranks.append(subprocess.Popen(command, env=env | {"RANK": str(rank)}, stderr=log))
            cleanup.callback(ranks[-1].kill)
        statuses = [process.wait(timeout=180) for process in ranks]
    assert statuses == [0] * count, Path("ranks.log").read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
@each_precision
def test_ranks_share_a_gpu_over_gloo(layout, precision, corpus):
    args = [*RUN, *model_for(layout), f"train.precision={precision}"]
    train(corpus, "alone", *args)
    run_ranks_on_one_gpu(LAYOUTS[layout], train_args(corpus, "shared", *args, *layout_keys(layout)))
    assert_follows_one_gpu("shared", precision)


def on_its_gpus(layout):
    too_few = DEVICE == "cuda" and torch.cuda.device_count() < LAYOUTS[layout]
    reason = f"needs {LAYOUTS[layout]} GPUs"
    return pytest.param(layout, marks=pytest.mark.skipif(too_few, reason=reason))


@pytest.mark.parametrize("layout", [on_its_gpus(layout) for layout in LAYOUTS])
@each_precision
def test_a_layout_follows_one_gpu_and_resumes_exactly(layout, precision, corpus):
    keys = [f"parallel.processes={LAYOUTS[layout]}", *layout_keys(layout)]
    assert_follows_and_resumes(corpus, precision, model_for(layout), keys)
