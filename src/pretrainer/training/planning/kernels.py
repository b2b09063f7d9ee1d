"""Which code paths a run takes. Each rounds in its own way, so on its machine a run keeps them."""

import torch

from pretrainer.core.console import notice
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.linear import available
from pretrainer.training.config import Config
from pretrainer.training.planning.device_profile import device_name
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.run_dir.manifest import RunManifest

LONGEST_PRODUCTS = 1024  # beyond this length attention needs the linear memory of PyTorch's kernel


def is_deterministic(config: Config, device: torch.device, record: RunManifest | None) -> bool:
    """Resolve `train.deterministic`. A run that resumes on the same kind of device keeps its own.

    On CUDA, determinism rules out cuDNN's attention and slows FlashAttention's backward pass.
    """
    if config.train.deterministic != "auto":
        return config.train.deterministic
    if record and record.device_name == device_name(device):
        return record.config["train"]["deterministic"]
    return device.type != "cuda"


def backends(hardware: Hardware, record: RunManifest | None) -> tuple[str, bool]:
    """Return what multiplies matrices, and whether the other kernels in C are used."""
    matmul, native = str(hardware.machine.matmul), hardware.native
    if record and record.device == hardware.name:
        matmul, native = record.matmul, record.native
    if not available(matmul) or (native and not hardware.native):
        notice("The kernels that this run began with are missing. PyTorch's round differently.")
    return matmul if available(matmul) else "torch", native and hardware.native


def _attention(config: Config, arch: Architecture, device: str, isolated: bool) -> str:
    compiled, length = config.train.compile is True, int(config.data.seq_len)
    unfused = arch.dropout or "relative" in arch.positions.kinds  # the CPU's kernel takes neither
    if (compiled or unfused) and device == "cpu" and length <= LONGEST_PRODUCTS:
        return "products"
    plain = not (arch.dropout or arch.positions.has_attention_bias or arch.attention.residual)
    plain &= not arch.attention.sliding_window or arch.attention.sliding_window >= length
    return "flex" if compiled and device == "cuda" and isolated and plain else "sdpa"


def choose_kernels(
    config: Config, arch: Architecture, device: str, matmul: str, native: bool, isolated: bool
) -> Kernels:
    return Kernels.parse(
        {
            "matmul": matmul if config.train.precision == "fp32" else "torch",
            "attention": "native" if native else _attention(config, arch, device, isolated),
            "native": native,
            "loss": "chunked",
            "compile": config.train.compile is True,
            "recompute": config.train.activation_checkpointing,
        }
    )
