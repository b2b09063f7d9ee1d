"""A mixture of experts on the GPU, whose grouped matmuls are another kernel than a CPU's."""

import pytest
import torch

from pretrainer.nn.config import Kernels

from gpu_support import DEVICE, eager_and_compiled, needs_gpu
from support import random_model

pytestmark = needs_gpu


@eager_and_compiled
@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        (2, {"experts": 16, "expert_width": 64}),  # most experts get no token
        (333, {"experts": 4, "expert_width": 72}),
        (333, {"experts": 4, "expert_width": 30}),  # which the grouped kernel does not take
    ],
)
def test_outputs_and_gradients_in_bf16_follow_the_cpu(tokens, settings, compiled):
    generator = torch.Generator().manual_seed(0)
    hidden, direction = torch.randn(2, 1, tokens, 32, generator=generator)
    results = []
    for device, in_bf16 in (("cpu", False), (DEVICE, True)):
        model = random_model("qwen3_moe", **settings).to(device)
        model.set_kernels(Kernels())
        layer, inputs = model.encoder.blocks[0].ffn, hidden.to(device).requires_grad_()
        run = torch.compile(layer, fullgraph=True, dynamic=False) if compiled and in_bf16 else layer
        with torch.autocast(device, torch.bfloat16, enabled=in_bf16):
            outputs, _ = run(inputs)
        loss = (outputs * direction.to(device)).sum()
        results.append([outputs, *torch.autograd.grad(loss, [inputs, *layer.parameters()])])
    for expected, actual in zip(*results, strict=True):
        assert (actual.cpu() - expected).norm() <= 0.05 * expected.norm()
