"""What the tests in tests/gpu share: the device under test, and the marks that go with it.

They run with `pytest tests/gpu` on CUDA or MPS, and are skipped elsewhere. With
PRETRAINER_TEST_DEVICE=cpu the CPU stands in for the GPU, to show that the tests themselves work.
"""

import os
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pretrainer.cli.main import main
from pretrainer.data.schemas import schema_of
from pretrainer.objectives.config import OBJECTIVES

from every_run import NAMES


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


def command_in_rank(args, *_):
    """Run the command in a forked rank. This is here because the rank must import it."""
    return main(args)


def command_over_gloo():
    """Run the command line with gloo in place of NCCL, which refuses two ranks on one GPU."""
    init_process_group = dist.init_process_group

    def over_gloo(backend, *args, **kwargs):
        init_process_group(backend.replace("nccl", "gloo"), *args, **kwargs)

    with mock.patch.object(dist, "init_process_group", over_gloo):
        sys.exit(main())
