"""Chooses a run's kernels. They round differently, so a resume on the same device keeps them."""

import torch

from pretrainer.core.console import notice
from pretrainer.models.architecture import Architecture
from pretrainer.nn.attention_backends.args import Backend
from pretrainer.nn.attention_backends.check import accepts
from pretrainer.nn.attention_backends.choice import AttentionCall, choose_backend
from pretrainer.nn.config import AttentionKernel, Kernels
from pretrainer.nn.linear import matmul_backend_available
from pretrainer.nn.masks import self_attention_mask
from pretrainer.nn.sequence_batch import DocumentLimits, SequenceBatch
from pretrainer.parallel.device import DTYPES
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


def builds_dense_masks(
    config: Config, arch: Architecture, hardware: Hardware, isolates_documents: bool
) -> bool:
    """Predict whether training holds a mask, a bias or scores for each pair of a query and a key.

    This needs no GPU. It assumes that a backend works on any GPU that it is written for.
    """
    if arch.hf_model:
        return isolates_documents or arch.mask != "causal" or bool(arch.attention.sliding_window)
    if arch.second and builds_dense_masks(config, arch.second, hardware, False):
        return True
    if arch.encoder != "transformer" and not arch.decoder_layers:
        return False
    requested = choose_attention(config, arch, hardware.device, hardware.native)
    kernels = Kernels(attention=requested, compile=config.train.compile is True)
    dtype, deterministic = DTYPES[hardware.precision], config.train.deterministic is True
    is_ampere_or_newer = hardware.device.type == "cuda" and hardware.profile.precision == "bf16"

    def works(backend: Backend) -> bool:
        return is_ampere_or_newer and accepts(backend, dtype, arch.attention.head_dim)

    length = int(config.data.seq_len)
    if patches := arch.embedding.patches:
        length = 1 + patches.count + (length if arch.vocab_size else 0)
    tokens = torch.empty(1, length, dtype=torch.long, device="meta")
    sequences = SequenceBatch(
        tokens,
        segments=tokens,
        documents=tokens if isolates_documents else None,
        document_limits=DocumentLimits(1, length),
    )
    stack = arch.stack_config(decoder=arch.encoder != "transformer")
    mask = self_attention_mask(sequences, stack.mask)
    for block in stack.blocks:
        layer_mask = mask.with_window(block.window)
        call = AttentionCall(block, layer_mask, stack.biases, kernels, dtype, True, deterministic)
        backend = choose_backend(call, works)
        if backend == "eager" or (backend == "sdpa" and call.is_irregular):
            return True
        if backend == "native" and "grid" in stack.biases:
            return True
    return False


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
