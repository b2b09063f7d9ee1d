"""What the tests in tests/gpu share: the device under test, and the marks that go with it.

They run with `pytest tests/gpu` on CUDA or MPS, and are skipped elsewhere. With
PRETRAINER_TEST_DEVICE=cpu the CPU stands in for the GPU, to show that the tests themselves work.
"""

import os
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pretrainer.cli.main import main
from pretrainer.data.schemas import schema_of
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.gradient_sync import DdpSync

from every_run import NAMES
from support import train


def _find_device():
    if name := os.environ.get("PRETRAINER_TEST_DEVICE"):
        return name
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.mps.is_available() else None


DEVICE = _find_device()
ON_DEVICE = f"train.device={DEVICE}"
# At the `auto` learning rate, so small a run is chaotic, and rounding changes its course.
SMALL_RUN = ["train.steps=12", "model.width=64", "data.seq_len=128", "optim.lr=1e-3"]
# On a CPU, bf16 moves such a run's losses by up to 0.01, and not learning by 0.04 or more.
BF16_TOLERANCE = 0.03
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
AUDIO_PACKAGES = ("jiwer", "kaldi_native_fbank", "soundfile", "soxr")

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE, reason="needs CUDA or MPS")]
needs_cuda = pytest.mark.skipif(DEVICE == "mps", reason="needs CUDA")
eager_and_compiled = pytest.mark.parametrize(
    "compiled",
    [pytest.param(False, id="eager"), pytest.param(True, id="compiled", marks=needs_cuda)],
)


def _with_its_packages(name):
    modality = schema_of(OBJECTIVES[name].layout).modality
    lacking = modality == "audio" and not all(map(find_spec, AUDIO_PACKAGES))
    return pytest.param(name, marks=pytest.mark.skipif(lacking, reason="needs the audio extra"))


each_objective = pytest.mark.parametrize("name", [_with_its_packages(name) for name in NAMES])


def train_straight_and_resumed(corpus, *args):
    train(corpus, "straight", *args)
    train(corpus, "resumed", *args, "train.stop_at=5")
    assert train(corpus, "resumed", *args)["resumed_from"] == 5


def command_in_rank(args, *_):
    """Run the command in a forked rank. This is here because the rank must import it."""
    return main(args)


@contextmanager
def ddp_on_one_rank():
    """Give each run in this process DDP, over NCCL on a GPU. Yield a spy on its all-reduces."""
    allocate = ParallelModel.allocate

    def allocate_with_ddp(*args, **kwargs):
        parallel_model = allocate(*args, **kwargs)
        parallel_model.gradient_sync = DdpSync(parallel_model.model, dist.group.WORLD, None)
        return parallel_model

    backend = "nccl" if DEVICE == "cuda" else "gloo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            with (
                mock.patch.object(ParallelModel, "allocate", allocate_with_ddp),
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            ):
                yield all_reduce
        finally:
            dist.destroy_process_group()


def _all_gather_on_host(local, size, group):
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    local_copy = local.cpu().contiguous()
    parts = [torch.empty_like(local_copy) for _ in range(size)]
    dist.all_gather(parts, local_copy, group=group)
    return torch.cat(parts).to(local.device)


def _send_and_receive_on_host():
    send, recv = dist.ProcessGroup.send, dist.ProcessGroup.recv

    def send_from_host(group, tensors, *args):
        return send(group, [tensor.detach().to("cpu", copy=True) for tensor in tensors], *args)

    def receive_on_host(group, tensors, *args):
        (tensor,) = tensors
        buffer = torch.empty_like(tensor, device="cpu")
        work = recv(group, [buffer], *args)

        def wait():
            work.wait()
            tensor.data.copy_(buffer)

        return SimpleNamespace(wait=wait)

    return mock.patch.multiple(dist.ProcessGroup, send=send_from_host, recv=receive_on_host)


def command_over_gloo():
    """Run the command line with gloo in place of NCCL, which refuses two ranks on one GPU.

    Gloo takes CUDA tensors in neither its point-to-point calls nor the all-gather of DTensor, so
    those go through the host.
    """
    init_process_group = dist.init_process_group

    def over_gloo(backend, *args, **kwargs):
        init_process_group(backend.replace("nccl", "gloo"), *args, **kwargs)

    operators = torch.library.Library("_c10d_functional", "IMPL")
    operators.impl("all_gather_into_tensor", _all_gather_on_host, DEVICE.upper())
    with mock.patch.object(dist, "init_process_group", over_gloo), _send_and_receive_on_host():
        sys.exit(main())
