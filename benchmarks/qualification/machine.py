"""The first case of every part: describe the machine, and write the corpus that the others use."""

import platform
import time
from importlib import metadata
from pathlib import Path

import torch

import pretrainer
from pretrainer.training.planning.gpu_specs import datasheet_flops

from qualification import corpus
from qualification.environment import usable_cores
from qualification.worker import Job

PACKAGES = (
    *("transformers", "accelerate", "triton", "tokenizers", "numpy", "pydantic"),
    *("torchao", "torchtitan", "liger-kernel", "cut-cross-entropy"),
)


def _versions(device: str) -> dict[str, str | int | None]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    if device == "cuda":
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return versions


def _matmul_teraflops(device: str) -> float:
    """Time a large bf16 matmul on random data, which is about the most that training can reach."""
    size, repeats = (8192 if device == "cuda" else 128), 20
    left, right = torch.randn(2, size, size, device=device).bfloat16()
    synchronize = torch.get_device_module(device).synchronize
    torch.mm(left, right)
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        torch.mm(left, right)
    synchronize()
    return repeats * 2 * size**3 / (time.perf_counter() - started) / 1e12


def _stated_teraflops(card: str) -> float | None:
    flops = datasheet_flops(card, "bf16")
    return flops / 1e12 if flops else None


def set_up(job: Job, with_corpus: bool) -> None:
    job.record(versions=_versions(job.device), cores=usable_cores())
    card = "CPU"
    if job.device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU. To rehearse without one, add --device cpu.")
        properties = torch.cuda.get_device_properties(0)
        card = properties.name
        job.record(cards=torch.cuda.device_count(), card_memory_bytes=properties.total_memory)
    measured = _matmul_teraflops(job.device)
    stated = job.teraflops or _stated_teraflops(card)
    job.record(
        card=card,
        matmul_teraflops=measured,
        peak_teraflops=stated or measured,
        peak_is_measured=stated is None,
    )
    if with_corpus:
        # Pretrainer measures a machine once, and must not do so while other cases share the GPU.
        pretrainer.plan(None, "model.size=tiny", "train.steps=1", f"train.device={job.device}")
        corpus.prepare(Path(job.scratch), tiny=job.device == "cpu")
