"""Chooses a run's kernels. They round differently, so a resume on the same device keeps them."""

import torch

from pretrainer.core.console import notice
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import AttentionKernel, Kernels
from pretrainer.nn.linear import matmul_backend_available
from pretrainer.training.config import Config
from pretrainer.training.planning.device_profile import device_name
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolved_run import Backends, Plan
from pretrainer.training.run_dir.manifest import RunManifest

MAX_EAGER_LENGTH = 1024  # longer sequences need SDPA, whose memory is linear in the length


def is_deterministic(config: Config, device: torch.device, manifest: RunManifest | None) -> bool:
    """Resolve `train.deterministic`. A resume on the same kind of device keeps the old value.

    On CUDA, determinism rules out cuDNN's attention and slows FlashAttention's backward pass.
    """
    if config.train.deterministic != "auto":
        return config.train.deterministic
    if manifest and manifest.device_name == device_name(device):
        return manifest.config["train"]["deterministic"]
    return device.type != "cuda"


def choose_backends(hardware: Hardware, same_device_run: RunManifest | None) -> Backends:
    """Return the fastest backends, or those of the run being resumed, if they are available."""
    matmul: str = hardware.profile.matmul
    native = hardware.native
    if same_device_run:
        matmul, native = same_device_run.matmul, same_device_run.native
    if not matmul_backend_available(matmul) or (native and not hardware.native):
        notice("The kernels that this run began with are missing. PyTorch's round differently.")
    return Backends(
        matmul if matmul_backend_available(matmul) else "torch", native and hardware.native
    )


def choose_attention(
    config: Config, arch: Architecture, device: torch.device, native: bool
) -> AttentionKernel:
    """Return `Kernels.attention`. Under `auto`, each layer chooses by its mask."""
    if native:
        return "native"
    unfused = arch.dropout or "relative" in arch.positions.kinds  # the CPU's SDPA fuses neither
    is_short = int(config.data.seq_len) <= MAX_EAGER_LENGTH
    if device.type == "cpu" and is_short and (config.train.compile is True or unfused):
        return "eager"
    return "auto"


def choose_kernels(plan: Plan, hardware: Hardware, backends: Backends) -> Kernels:
    return Kernels.parse(
        {
            "matmul": backends.matmul if hardware.precision == "fp32" else "torch",
            "attention": choose_attention(plan.config, plan.arch, hardware.device, backends.native),
            "native": backends.native,
            "loss": "chunked",
            "compile": plan.config.train.compile is True,
            "recompute": plan.config.train.activation_checkpointing,
        }
    )
