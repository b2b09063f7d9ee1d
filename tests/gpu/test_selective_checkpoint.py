"""Selective activation checkpointing gives the same gradients with a GPU's attention kernels."""

import pytest
import torch

from pretrainer.models.build import build_initialized
from pretrainer.nn.config import Kernels

from gpu_support import DEVICE, eager_and_compiled, needs_cuda, needs_gpu
from support import arch_of, randomized

pytestmark = [*needs_gpu, needs_cuda]


@eager_and_compiled
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_the_gradients_are_those_without_checkpointing(dropout, compiled):
    arch = arch_of("gpt2", 2, 128, 96, 128, heads=2, dropout=dropout)
    model = randomized(build_initialized(arch, seed=0)).to(DEVICE).train()
    tokens = torch.randint(96, (2, 128), generator=torch.manual_seed(0)).to(DEVICE)

    def gradient(recompute):
        model.set_kernels(Kernels(compile=compiled, recompute=recompute))
        model.zero_grad()
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model({"inputs": tokens, "labels": tokens.flip(1)})["lm"].loss
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    kept, again = gradient(False), gradient("selective")
    assert (again - kept).norm() < 0.03 * kept.norm()  # other dropout masks give far more
