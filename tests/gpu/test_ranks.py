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
from gpu_support import BF16_TOLERANCE, DEVICE, ON_DEVICE, SMALL_RUN, needs_cuda, needs_gpu
from support import assert_same_run, losses, train, train_args

pytestmark = [*needs_gpu, needs_cuda]
RUN = [*SMALL_RUN, ON_DEVICE, "train.batch_size=8", "train.deterministic=true"]
each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16"])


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


def run_two_ranks_on_one_gpu(args):
    """Start them as a launcher would on two machines, so that each takes its first GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = [str(Path(gpu_support.__file__).parent), *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "GLOO_SOCKET_IFNAME": loopback()}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-c", "import gpu_support; gpu_support.command_over_gloo()", *args]
    with ExitStack() as cleanup:
        log = cleanup.enter_context(open("ranks.log", "w"))
        ranks = []
        for rank in "01":
            ranks.append(subprocess.Popen(command, env=env | {"RANK": rank}, stderr=log))
            cleanup.callback(ranks[-1].kill)
        statuses = [process.wait(timeout=120) for process in ranks]
    assert statuses == [0, 0], Path("ranks.log").read_text()


def loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.parametrize("layout", ["shard=false", "shard=true", "tensor=2"])
@each_precision
def test_two_ranks_share_a_gpu_over_gloo(layout, precision, corpus):
    """Pipelines are left out, since gloo cannot send or receive a CUDA tensor."""
    args = [*RUN, f"train.precision={precision}"]
    train(corpus, "alone", *args)
    run_two_ranks_on_one_gpu(train_args(corpus, "shared", *args, f"parallel.{layout}"))
    assert_follows_one_gpu("shared", precision)


def on_gpus(count, layout):
    too_few = DEVICE == "cuda" and torch.cuda.device_count() < count
    return pytest.param(
        count, layout, marks=pytest.mark.skipif(too_few, reason=f"needs {count} GPUs")
    )


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        *(on_gpus(2, x) for x in ("shard=false", "shard=true", "tensor=2", "pipeline=2")),
        *(on_gpus(4, x) for x in ("replicas=2", "tensor=2 shard=true", "pipeline=2 shard=true")),
    ],
)
@each_precision
def test_a_layout_follows_one_gpu_and_resumes_exactly(count, layout, precision, corpus):
    keys = [f"parallel.{key}" for key in (f"processes={count}", *layout.split())]
    assert_follows_and_resumes(corpus, precision, [], keys)
