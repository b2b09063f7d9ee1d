"""Selective activation checkpointing gives the same gradients, and repeats only the cheap work."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from pretrainer.models.build import build_initialized
from pretrainer.nn import block, linear, selective_checkpoint
from pretrainer.nn.config import Kernels, Lora

from support import random_model, randomized, thorough

TOKENS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": TOKENS, "decoder_inputs": TOKENS, "labels": TOKENS.flip(1)}
PATHS = {
    "plain": {},
    "eager": {"attention": "eager", "matmul": "onednn"},
    "native": {"matmul": "native", "attention": "native", "native": True},
    "native without its matmul": {"attention": "native", "native": True},
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.name().partition("::")[2]] += 1
        return op(*args, **(kwargs or {}))


def gradients(model, dtype=None, **kernels):
    if not linear.matmul_backend_available(kernels.get("matmul", "torch")):
        pytest.skip("this machine lacks the matmul backend")
    if kernels.get("native") and not linear.has_c_kernels():
        pytest.skip("this machine lacks the kernels in C")
    model.set_kernels(Kernels(**kernels))
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        (score,) = model(BATCH).values()
    score.loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("family", "dropout"), [("nanochat", 0), ("gpt2", 0.3), *thorough(("bart", 0.3), ("t5", 0))]
)
def test_the_gradients_are_exactly_those_without_checkpointing(family, dropout, path, monkeypatch):
    monkeypatch.setattr(linear, "MIN_MULTIPLY_ADDS", {"native": 0, "onednn": 0})
    model = random_model(family, dropout=dropout)
    kept, again = (gradients(model, **PATHS[path], recompute=x) for x in (False, "selective"))
    torch.testing.assert_close(again, kept, rtol=0, atol=0)


def test_adapters_get_the_same_gradients_under_autocast():
    native = random_model("llama")
    arch = native.arch.with_settings(lora=Lora(rank=2, dropout=0.2), trainable="adapters")
    model = randomized(build_initialized(arch, seed=0))
    kept, again = (gradients(model, torch.bfloat16, recompute=x) for x in (False, "selective"))
    torch.testing.assert_close(again, kept, rtol=0, atol=0)


@pytest.mark.thorough
def test_float8_layers_get_the_same_gradients():
    pytest.importorskip("torchao")
    from pretrainer.nn.float8 import convert_to_float8

    model = random_model("gpt2").train()
    layers = [x for x in model.encoder.modules() if isinstance(x, linear.Linear)]
    convert_to_float8(layers, "tensorwise", emulate=True)
    kept, again = (gradients(model, torch.bfloat16, recompute=x) for x in (False, "selective"))
    torch.testing.assert_close(again, kept, rtol=0, atol=0)


def test_only_the_wide_matmuls_run_again(monkeypatch):
    monkeypatch.setattr(linear, "MAX_FUSED_INPUT_SIZE", 0)
    model, counts = random_model("llama"), {}
    for level in (False, "selective", True):
        with Operators() as operators:
            gradients(model, recompute=level)
        counts[level] = operators.counts
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    assert [x[attention] for x in counts.values()] == [2, 2, 4]
    assert counts["selective"]["mm"] - counts[False]["mm"] == 2 * 2  # each layer's gate and up


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_is_kept_unless_it_draws_dropout(kernel):
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default
    inputs = [None] * (3 if kernel == "flash" else 5)  # what comes before `dropout_p`
    policies = [selective_checkpoint._policy(None, op, *inputs, *p) for p in ([], [0.0], [0.1])]
    assert [x == CheckpointPolicy.MUST_SAVE for x in policies] == [True, True, False]


def test_the_operators_of_flex_and_varlen_attention_have_the_expected_names():
    import torch.nn.attention.flex_attention
    import torch.nn.attention.varlen

    for op in (torch.ops.higher_order.flex_attention, torch.ops.torch_attn._varlen_attn.default):
        assert selective_checkpoint._policy(None, op) == CheckpointPolicy.MUST_SAVE


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "dropout", "path", "backend"),
    [
        ("llama", 0, "plain", "aot_eager"),
        ("gpt2", 0.3, "native", "aot_eager"),
        ("gpt2", 0.3, "eager", "inductor"),
    ],
)
def test_a_compiled_block_is_one_graph_with_the_same_gradients(
    family, dropout, path, backend, monkeypatch, request
):
    monkeypatch.setattr(linear, "MIN_MULTIPLY_ADDS", {"native": 0, "onednn": 0})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    block._compiled_block.cache_clear()
    request.addfinalizer(block._compiled_block.cache_clear)
    model = random_model(family, dropout=dropout)
    kept, again = (
        gradients(model, **PATHS[path], compile=True, recompute=x) for x in (False, "selective")
    )
    torch.testing.assert_close(again, kept, rtol=1e-3, atol=1e-4)
