"""On a GPU, each attention backend computes the definition, in linear memory and without a sync."""

from contextlib import nullcontext

import pytest
import torch
from attention_support import (
    CASES,
    VARLEN_CASES,
    assert_close,
    build_stack,
    gpu_kernels_on_cpu,
    make_sequences,
    results,
)

from pretrainer.nn.attention_backends import check, choice, dense, flex
from pretrainer.nn.attention_backends.prepare import is_ampere_or_newer
from pretrainer.nn.sequence_batch import unpad

from gpu_support import DEVICE, eager_and_compiled, needs_gpu

pytestmark = needs_gpu
LENGTH, HEAD_DIM = (145, 16) if DEVICE == "cpu" else (1025, 64)
TOLERANCE = 0.05  # rounding to bf16 costs about 0.01
HAS_KERNELS = DEVICE is not None and is_ampere_or_newer(torch.device(DEVICE))
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="needs an Ampere or newer GPU")


@pytest.fixture(autouse=True)
def _stand_ins_on_a_cpu():
    with gpu_kernels_on_cpu() if DEVICE == "cpu" else nullcontext():
        yield
    assert not flex.failed_calls


def autocast(enabled=True):
    dtype = torch.bfloat16 if HAS_KERNELS or DEVICE == "cpu" else torch.float16
    return torch.autocast(DEVICE, dtype, enabled)


def assert_close_to_fp32(case, stack, length=LENGTH, seed=0, half=True):
    sequences = make_sequences(case, length, DEVICE, seed)
    plain = build_stack(case, LENGTH, stack.blocks[0].attention.head_dim).to(DEVICE)
    expected = results(case, plain, sequences, reference=True)
    with autocast(half):
        assert_close(results(case, stack, sequences), expected, TOLERANCE)
        return stack.attention_args(sequences)[0].backend


@needs_kernels
@pytest.mark.parametrize("head_dim", [64, 96, 128])
@pytest.mark.parametrize(
    ("backend", "biases"),
    [("varlen", ()), ("flex", ()), ("flex", ("alibi",)), ("flex", ("relative", "grid"))],
)
def test_each_backend_passes_its_trial(backend, biases, head_dim):
    assert check.works(backend, torch.device(DEVICE), torch.bfloat16, head_dim, frozenset(biases))


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(("varlen", name) for name in VARLEN_CASES),
        *((backend, name) for backend in ("flex", "chunked") for name in CASES),
    ],
)
@eager_and_compiled
def test_each_backend_matches_the_definition(backend, name, compiled, monkeypatch):
    case = CASES[name]
    if backend != "chunked" and not HAS_KERNELS and DEVICE != "cpu":
        pytest.skip("needs an Ampere or newer GPU")
    if backend == "varlen" and torch.__version__ < "2.11" and not case.fits_old_varlen:
        pytest.skip("needs torch 2.11")
    if backend == "chunked":
        if not case.is_irregular:
            pytest.skip("needs no chunks")
        monkeypatch.setattr(choice, "MAX_DENSE_LENGTH", 0)
        monkeypatch.setattr(dense, "CHUNK_QUERIES", LENGTH // 3 + 1)
    attention = "sdpa" if backend == "chunked" else backend
    stack = build_stack(case, LENGTH, HEAD_DIM, attention=attention, compile=compiled).to(DEVICE)
    assert assert_close_to_fp32(case, stack) == backend
    with torch.compiler.set_stance("fail_on_recompile") if compiled else nullcontext():
        assert_close_to_fp32(case, stack, seed=1)  # which has more documents


@pytest.mark.parametrize("name", ["alibi", "prefix", "relative"])
def test_flex_takes_the_changing_lengths_of_validation(name):
    if not HAS_KERNELS and DEVICE != "cpu":
        pytest.skip("needs an Ampere or newer GPU")
    stack = build_stack(CASES[name], LENGTH, HEAD_DIM, attention="flex").to(DEVICE).eval()
    with torch.no_grad():
        for length in (LENGTH, LENGTH + 111, 2 * LENGTH):
            assert assert_close_to_fp32(CASES[name], stack, length) == "flex"


@pytest.mark.parametrize(("head_dim", "half"), [(12, True), (20, True), (64, False), (320, True)])
def test_auto_works_in_fp32_and_with_odd_heads(head_dim, half, monkeypatch):
    monkeypatch.setattr(choice, "MAX_DENSE_LENGTH", 0)
    case = CASES["documents and window"]
    assert_close_to_fp32(case, build_stack(case, LENGTH, head_dim).to(DEVICE), half=half)


@needs_kernels
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.cross])
def test_128k_tokens_take_linear_memory_and_no_host_sync(name):
    case, length = CASES[name], 2**17 + ("grid" in name)
    if torch.__version__ < "2.11" and not case.fits_old_varlen:
        pytest.skip("needs torch 2.11")
    stack = build_stack(case, length, HEAD_DIM).to(DEVICE)
    sequences = make_sequences(case, length, DEVICE)
    hidden = unpad(torch.randn(2, length, 4 * HEAD_DIM, device=DEVICE), sequences.unpadded)

    def step():
        with autocast():
            loss = stack(hidden, sequences).square().mean()
        loss.backward()

    step()  # which tries and compiles the kernels
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # A row of even a boolean mask would take 128 KiB for each token.
    assert torch.cuda.max_memory_allocated() / (2 * length) < 32 * 1024
    assert all(weight.grad.isfinite().all() for weight in stack.parameters())
