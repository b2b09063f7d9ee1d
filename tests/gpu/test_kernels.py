"""At shapes that reach the GPU's fused kernels, bf16 agrees with plain fp32."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pretrainer.models.build import build_initialized
from pretrainer.nn.config import Kernels

from gpu_support import DEVICE, eager_and_compiled, needs_cuda, needs_gpu
from support import arch_of

pytestmark = needs_gpu
# Most CPUs only emulate bf16, so a rehearsal is smaller.
LENGTH, HEAD_SIZES = (160, [8, 16]) if DEVICE == "cpu" else (2048, [64, 128])
VOCAB_SIZE = 512
# The relative error allowed. Rounding to bf16 costs about 0.01, and a missing mask 0.7 or more.
TOLERANCE = 0.05
FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
REFERENCE = Kernels(attention="eager")  # an explicit softmax between two matmuls
# Each kind of mask: the family and the settings that have it, and what the batch adds to tokens.
MASKS = {
    "causal": ("llama", {"kv_heads": 2}, ()),
    "documents": ("llama", {"kv_heads": 2}, ("documents",)),
    "window": ("mistral", {"kv_heads": 2, "window": LENGTH // 8}, ()),
    "prefix": ("llama", {"mask": "causal_with_prefix"}, ("segments",)),
    "padding": ("bert", {}, ("inputs.lengths",)),
    "local": ("modernbert", {}, ("inputs.lengths",)),
    "alibi": ("bloom", {}, ()),
    "relative": ("t5-v1_1", {}, ("inputs.lengths", "decoder_inputs")),
}


def make_batch(*keys):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCAB_SIZE, (2, LENGTH), generator=generator)
    positions = torch.arange(LENGTH)
    # No boundary falls on a multiple of a kernel's tile.
    extras = {
        "documents": torch.stack([positions // (LENGTH // 5 + 3), positions // (LENGTH // 2 + 7)]),
        "segments": (positions >= torch.tensor([[LENGTH // 3], [LENGTH // 2 + 5]])).long(),
        "inputs.lengths": torch.tensor([LENGTH, LENGTH // 3]),
        "decoder_inputs": tokens.flip(0),
    }
    return {"inputs": tokens} | {key: extras[key] for key in keys}


def states_and_gradients(arch, batch, device, kernels, bf16, loss_scale=1.0):
    """Return the last hidden states, and the gradients of a fixed random function of them."""
    model = build_initialized(arch, seed=0, device=device)
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.weights().items():
        if weight.ndim > 1:  # large enough that attention is far from uniform, and matters
            std = 1.0 if "embedding" in name else weight.shape[-1] ** -0.5
            if name.endswith(".query.weight") and not arch.attention.scaled:
                std *= arch.attention.head_dim**-0.5
            weight.copy_(std * torch.randn(weight.shape, generator=generator))
    model.train().set_kernels(kernels)
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        on_device = {key: value.to(device) for key, value in batch.items()}
        states = model(on_device, returns="states")["states"].float()
    if "inputs.lengths" in batch and "decoder_inputs" not in batch:
        real = torch.arange(LENGTH) < batch["inputs.lengths"][:, None]
        states = states[real.to(device)]
    direction = torch.randn(states.shape, generator=generator).to(device)
    (loss_scale * (states * direction).sum()).backward()
    # A key's bias has no true gradient, so the matrices are compared and the vectors are not.
    matrices = {name: x for name, x in model.named_parameters() if x.ndim > 1}
    gradients = {
        name: x.grad.cpu() / loss_scale for name, x in matrices.items() if x.grad is not None
    }
    return {"states": states.detach().cpu(), **gradients}


def assert_close_to_fp32(arch, batch, kernels, backends=FUSED, loss_scale=1.0, reference=DEVICE):
    expected = states_and_gradients(arch, batch, reference, REFERENCE, False, loss_scale)
    # On CUDA, falling back to the unfused kernel is an error.
    with sdpa_kernel(backends) if DEVICE == "cuda" else nullcontext():
        actual = states_and_gradients(arch, batch, DEVICE, kernels, True, loss_scale)
    assert actual.keys() == expected.keys() and len(expected) > 2
    errors = {name: float((actual[name] - x).norm() / x.norm()) for name, x in expected.items()}
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


def arch_with(family, head_size, **settings):
    return arch_of(family, 2, 4 * head_size, VOCAB_SIZE, LENGTH, heads=4, dropout=0, **settings)


@needs_cuda
@pytest.mark.parametrize("backend", FUSED[:2], ids=["cudnn", "flash"])
@pytest.mark.parametrize("kv_heads", [4, 1])
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_each_causal_kernel(head_size, kv_heads, backend):
    arch = arch_with("llama", head_size, kv_heads=kv_heads)
    assert_close_to_fp32(arch, make_batch(), Kernels(), [backend])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@eager_and_compiled
def test_each_mask(mask, head_size, compiled):
    family, settings, keys = MASKS[mask]
    kernels = Kernels(compile=compiled)
    arch = arch_with(family, head_size, **settings)
    if mask == "local":  # only a pretrained ModernBERT has such layers
        arch = arch.with_settings(local_layers=(1,), local_distance=LENGTH // 16)
    assert_close_to_fp32(arch, make_batch(*keys), kernels)


@pytest.mark.parametrize("encoder", ["rnn", "lstm", "gru", "bilstm"])
def test_small_recurrent_gradients_survive_bf16(encoder):
    """Under autocast, cuDNN would compute in fp16, where gradients of this size become zero."""
    arch = arch_of("plain", 2, 128, VOCAB_SIZE, LENGTH, ("cls",), encoder=encoder, dropout=0)
    batch = {"inputs": make_batch()["inputs"][:, :64]}
    assert_close_to_fp32(arch, batch, Kernels(), loss_scale=2.0**-30, reference="cpu")
