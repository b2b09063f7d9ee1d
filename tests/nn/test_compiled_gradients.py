"""Tests that tracing keeps the gradient of every custom autograd Function.

PyTorch 2.11 silently gives a gradient of zero to a traced Function whose output is the result of
an in-place operator, or of one that returns its input, such as `contiguous`.
"""

from functools import partial

import pytest
import torch

from pretrainer.models.build import build_initialized
from pretrainer.nn import block, linear, loss
from pretrainer.nn.config import Kernels, Lora
from pretrainer.nn.kernels import has_c_kernels, has_onednn
from pretrainer.parallel.device import autocast

from support import arch_of, randomized

pytestmark = pytest.mark.thorough
IN_C = {"native": True, "attention": "native", "matmul": "native"}


@pytest.fixture(autouse=True)
def traced_only(monkeypatch):
    def forget():
        block._compiled_block.cache_clear()
        loss._compiled_chunk_loss.cache_clear()
        torch.compiler.reset()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(linear, "MIN_MULTIPLY_ADDS", {"native": 0, "onednn": 0})
    forget()
    yield
    forget()


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(
    ("kernels", "precision", "variant"),
    [
        (IN_C, "fp32", ""),
        (IN_C, "bf16", ""),
        ({"matmul": "onednn", "attention": "eager"}, "fp32", ""),
        (IN_C, "fp32", "frozen"),
        ({}, "bf16", "frozen"),
        ({}, "bf16", "tensorwise"),
        ({}, "bf16", "rowwise"),
    ],
)
def test_a_traced_block_has_the_gradients_of_an_eager_one(family, kernels, precision, variant):
    if not (has_c_kernels() and has_onednn()):
        pytest.skip("this machine lacks a CPU backend")
    arch = arch_of(family, 2, 32, 96, 16, heads=2, dropout=0, ffn_width=64)
    if variant == "frozen":
        arch = arch.with_settings(lora=Lora(rank=2), trainable="adapters", frozen_dtype="fp16")
    model = randomized(build_initialized(arch, seed=0)).train()
    if variant.endswith("wise"):
        from pretrainer.nn.float8 import convert_to_float8

        layers = [x for x in model.encoder.modules() if isinstance(x, linear.Linear)]
        convert_to_float8(layers, variant, emulate=True)
    tokens = torch.randint(96, (2, 16), generator=torch.manual_seed(0))
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}

    def gradients(compiled):
        model.set_kernels(Kernels(**kernels, loss="chunked", compile=compiled))
        with autocast(tokens.device, precision):
            score = model({"inputs": tokens, "labels": tokens})["lm"]
        return torch.autograd.grad(score.loss, list(trained.values()))

    eager = gradients(False)
    floor = max(x.norm() for x in eager) / 1000  # a key's bias has no gradient but rounding
    tolerance = 1e-3 if precision == "fp32" else 0.3
    for name, actual, expected in zip(trained, gradients(True), eager, strict=True):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + floor), name
