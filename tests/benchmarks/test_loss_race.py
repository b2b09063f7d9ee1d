"""Each contender of benchmarks/loss.py that runs on a CPU computes the same loss."""

import pytest
from loss import race

from support import thorough


@pytest.mark.parametrize(
    "contender",
    [
        "pretrainer-eager",
        "torch",
        *thorough("pretrainer", "torch-compiled", "linear-cross-entropy"),
    ],
)
def test_a_contender_agrees_with_float64(contender):
    result = race(contender, 64, 8, 500, "cpu")
    if "has no linear_cross_entropy" in result.get("reason", ""):
        pytest.skip(result["reason"])
    assert result["seconds"] > 0
    for key in ("loss_error", "hidden_grad_error", "weight_grad_error"):
        assert result[key] < 1e-5


def test_smaller_chunks_take_less_memory():
    small, large = (race("pretrainer-eager", 64, 8, 500, "cpu", rows) for rows in (16, 64))
    assert small["peak_memory_bytes"] < 4 * 64 * 500 < large["peak_memory_bytes"]


def test_a_contender_that_cannot_run_says_why():
    assert race("liger", 64, 8, 500, "cpu") == {"reason": "its Triton kernels need a GPU"}
