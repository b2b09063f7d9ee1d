import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrainer.nn import native
from pretrainer.training.machine import measure

LAYOUTS = ["rows", "columns", "slice", "strided", "broadcast"]
SIZES = st.integers(0, 40) | st.sampled_from([95, 97, 255, 256, 257, 515, 1030])


@pytest.fixture
def kernel():
    if not native.available():
        pytest.skip("needs AVX2 and a C compiler")


def factor(layout, *shape):
    """Small whole numbers, so that every order of summing gives the same result."""
    *stack, rows, columns = shape
    large = torch.randint(-4, 5, (*stack, 2 * rows + 1, 2 * columns + 1)).float()
    part = large[..., 1 : rows + 1, 1 : columns + 1]
    return {
        "rows": part.contiguous(),
        "columns": part.mT.contiguous().mT,
        "slice": part,
        "strided": large[..., 1::2, 1::2],
        "broadcast": part[..., :1, :].expand(shape),
    }[layout]


def test_every_shape_and_layout_gives_pytorchs_product(kernel):
    @settings(deadline=None, max_examples=300)
    @given(st.sampled_from([(), (3,)]), SIZES, SIZES, SIZES, *[st.sampled_from(LAYOUTS)] * 2)
    def check(stack, rows, depth, columns, first, second):
        left, right = factor(first, *stack, rows, depth), factor(second, *stack, depth, columns)
        assert torch.equal(native.multiply(left, right), left @ right)

    check()


def test_the_result_does_not_depend_on_the_threads(kernel, monkeypatch):
    left, right, results = torch.randn(700, 600), torch.randn(600, 1100), []
    for threads in (1, 2, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(native.multiply(left, right))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_machine_without_a_compiler_uses_something_else(empty_cache, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_kernel", native._kernel.__wrapped__)
    assert not native.available() and measure(torch.device("cpu")).matmul != "native"
