"""Compares each C kernel with PyTorch in float64."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrainer.nn.activations import ACTIVATIONS
from pretrainer.nn.config import IGNORE
from pretrainer.nn.native import library
from pretrainer.nn.native.activation import KINDS, Activation
from pretrainer.nn.native.attention import attend
from pretrainer.nn.native.loss import cross_entropy_with_grad
from pretrainer.nn.native.matmul import multiply
from pretrainer.nn.native.norm import Norm
from pretrainer.nn.native.rotary import Rotate
from pretrainer.nn.rotary import rotate
from pretrainer.training.planning.device_profile import measure

LAYOUTS = ["rows", "columns", "slice", "strided", "broadcast"]
SIZES = st.integers(0, 40) | st.sampled_from([95, 97, 255, 256, 257, 515, 1030])


@pytest.fixture(scope="module", params=["host", pytest.param("wide", marks=pytest.mark.thorough)])
def kernel(request):
    """`wide` has the 16 lanes of AVX-512, which the compiler emulates on any machine."""
    if not library.available():
        pytest.skip("needs AVX2 and a C compiler")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "wide":
            patch.setitem(library.INSTRUCTIONS, "AVX2", ["-DLANES=16", "-mavx2", "-mfma"])
            patch.setattr(library, "_library", cache(library._library.__wrapped__))
        yield


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request, kernel):
    torch.manual_seed(0)
    return request.param


def with_gradients(function, inputs):
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    given = [x for x in inputs if x is not None]
    return output.detach(), *torch.autograd.grad(output, given, upstream.type_as(output))


def assert_near(actual, expected, dtype):
    limit = (3e-6 if dtype == torch.float32 else 0.012) * (1 + expected.abs().max())
    assert actual.shape == expected.shape and (actual - expected).abs().max() <= limit


def assert_same_function(native, reference, *inputs):
    exact = with_gradients(reference, [None if x is None else x.double() for x in inputs])
    for actual, expected in zip(with_gradients(native, inputs), exact, strict=True):
        assert_near(actual, expected, inputs[0].dtype)


def operand(layout, *shape):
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


def test_matmul_matches_pytorch_for_every_shape_and_memory_layout(kernel):
    @settings(deadline=None, max_examples=300)
    @given(st.sampled_from([(), (3,)]), SIZES, SIZES, SIZES, *[st.sampled_from(LAYOUTS)] * 2)
    def check(stack, rows, depth, columns, first, second):
        left, right = operand(first, *stack, rows, depth), operand(second, *stack, depth, columns)
        assert torch.equal(multiply(left, right), left @ right)

    check()


def test_matmul_accumulates_in_place(kernel):
    left, right = operand("columns", 37, 300), operand("rows", 300, 21)
    total = operand("rows", 37, 21)
    expected = total + left @ right
    assert multiply(left, right, total) is total and torch.equal(total, expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_activations_match_pytorch(kind, gated, dtype):
    inputs = torch.cat([3 * torch.randn(20_001), torch.zeros(1)]).to(dtype)
    assert_same_function(
        lambda x, up: Activation.apply(kind, x, up),
        lambda x, up: ACTIVATIONS[kind](x) * (up if gated else 1),
        inputs,
        torch.randn_like(inputs) if gated else None,
    )
    far = torch.tensor([-1e4, -100, 100, 1e4, torch.nan], dtype=dtype)
    torch.testing.assert_close(
        Activation.apply(kind, far, None), ACTIVATIONS[kind](far), equal_nan=True
    )


@pytest.mark.parametrize("width", [3, 16, 77])
@pytest.mark.parametrize("weights", [0, 1, 2])
@pytest.mark.parametrize("centre", [False, True])
def test_norms_match_pytorch(centre, weights, width, dtype):
    def plain(x, weight, bias):
        x = (F.layer_norm if centre else F.rms_norm)(x, (width,), weight, eps=0.01)
        return x if bias is None else x + bias

    inputs = (2 + torch.randn(3, 91, width + 2)).to(dtype)[..., 1:-1]
    given = [torch.randn(width) if n < weights else None for n in range(2)]
    assert_same_function(lambda *x: Norm.apply(*x, centre, 0.01), plain, inputs, *given)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (3, 6)])
def test_rope_matches_pytorch(rows, width, dtype):
    angles = torch.randn(rows, 9, 1, width // 2)
    cos, sin = angles.cos(), angles.sin()
    by = torch.stack([cos, cos], -2), torch.stack([-sin, sin], -2)
    heads = torch.randn(3, 9, 5, width).to(dtype)[:, :, 1:3]
    assert_same_function(lambda x: Rotate.apply(x, *by), lambda x: rotate(x, by), heads)


@pytest.mark.parametrize("classes", [5, 1003])
@pytest.mark.parametrize(("cap", "smoothing"), [(None, 0), (15, 0), (None, 0.1), (3, 0.2)])
def test_cross_entropy_matches_pytorch(cap, smoothing, classes, dtype):
    logits, bias = (4 * torch.randn(40, classes)).to(dtype), torch.randn(classes)
    labels = torch.randint(classes, (40,))
    labels[:9], labels[20:23] = (logits[:9] + bias).argmax(1), IGNORE
    exact = logits.double().requires_grad_()
    scores = cap * ((exact + bias) / cap).tanh() if cap else exact + bias
    share = smoothing * classes / (classes - 1)
    expected = F.cross_entropy(scores, labels, reduction="sum", label_smoothing=share)
    loss, hits, grad = cross_entropy_with_grad(logits, bias, labels, cap, smoothing)
    assert_near(loss, expected, torch.float32)
    assert_near(grad, torch.autograd.grad(expected, exact)[0], dtype)
    assert cap == 3 or hits == (scores.argmax(1) == labels).sum()  # such a low cap causes ties


def test_cross_entropy_handles_ties_infinities_and_bad_labels(kernel):
    def score(*logits, label=0, cap=None):
        inputs = torch.tensor([logits]), None, torch.tensor([label])
        return cross_entropy_with_grad(*inputs, cap, 0)[:2]

    assert score(1.0, 1.0, 0.0)[1] == 0, "a tie is no hit"
    assert score(0.0, 500.0, -torch.inf)[0] == 500
    assert score(0.0, torch.nan)[0].isnan() and score(0.0, torch.nan, cap=15)[0].isnan()
    assert not score(0.0, torch.inf)[0].isfinite()
    for label in (2, -1):
        with pytest.raises(IndexError):
            score(0.0, 0.0, label=label)


def key_ranges(kind, queries, keys):
    """Return each query's first key, the key after its last, and the keys of a prefix."""
    query = torch.arange(queries)[None]
    zeros, ends = torch.zeros_like(query), torch.full_like(query, keys)
    cuts = torch.randint(keys + 1, (2, 2, queries))
    return {
        "all": (zeros, ends, None),
        "causal": (zeros, query + 1, None),
        "padding": (zeros, torch.tensor([[keys], [2]]), None),
        "window": (query - 50, query + 51, None),
        "documents": (
            query // torch.tensor([[37], [5]]) * torch.tensor([[37], [5]]),
            query + 1,
            None,
        ),
        "prefix": (zeros, ends, torch.rand(2, keys) < 0.5),
        "random": (cuts.amin(0), cuts.amax(0), None),  # some queries see no key
    }[kind]


@pytest.mark.parametrize(
    ("queries", "keys", "width", "shared", "biased", "tabled"),
    [(1, 7, 8, 4, 0, 1), (32, 32, 64, 4, 2, 0), (45, 130, 20, 2, 1, 1), (133, 133, 32, 1, 0, 1)],
)
@pytest.mark.parametrize(
    "kind", ["all", "causal", "padding", "window", "documents", "prefix", "random"]
)
def test_attention_matches_pytorch(kind, queries, keys, width, shared, biased, tabled, dtype):
    first, stop, prefix = ranges = key_ranges(kind, queries, keys)
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    mask = (first[..., None] <= key) & (key < stop[..., None])
    if prefix is not None:
        mask = mask & ((key <= query) | prefix[:, None])

    def plain(q, k, v, bias, table):
        bias = q.new_zeros(queries, keys) if bias is None else bias
        bias = bias if table is None else bias + table[:, query - key + keys - 1]
        bias = torch.where(mask[:, None], bias, -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, bias, scale=0.2, enable_gqa=True)

    def native(q, k, v, bias, table):
        given = None if kind in ("all", "causal") else ranges
        return attend((q, k, v), kind == "causal", 0.2, 0, given, bias, table)

    sizes = (queries, 4), (keys, shared), (keys, shared)
    parts = [torch.randn(2, *size, width).to(dtype).transpose(1, 2) for size in sizes]
    bias = torch.randn(biased, 4, queries, keys) if biased else None
    table = torch.randn(4, 2 * keys - 1) if tabled else None
    assert_same_function(native, plain, *parts, bias, table)


def test_attention_dropout_is_independent_and_the_same_in_forward_and_backward(kernel):
    def dropping(*parts, seed=0):
        torch.manual_seed(seed)
        return attend(parts, False, 0.1, 0.25)

    queries, keys, values = torch.randn(3, 4, 2, 100, 100)
    identity = torch.eye(100).expand_as(values)
    kept = dropping(queries, keys, identity) > 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    for other in [
        *(kept.roll(1, axis) for axis in range(4)),
        dropping(queries, keys, identity, seed=1),
    ]:
        assert (kept & (other > 0)).float().mean() == pytest.approx(0.75**2, abs=0.01)
    assert_same_function(
        dropping,
        lambda q, k, v: (0.1 * q @ k.mT).softmax(-1) * kept / 0.75 @ v,
        queries,
        keys,
        values,
    )


def test_no_result_depends_on_the_threads(kernel, monkeypatch):
    def everything(left, right, weight):
        mixed = attend(3 * (left.view(2, 7, 50, 600),), True, 0.01, 0).flatten(0, 2)
        return Norm.apply(mixed, weight, None, True, 0.1) + multiply(left, right)[:, :600].detach()

    inputs, results = (torch.randn(700, 600), torch.randn(600, 1100), torch.randn(600)), []
    for threads in (1, 2, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(
            with_gradients(lambda x, weight: everything(x, inputs[1], weight), inputs[::2])
        )
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_machine_without_a_compiler_falls_back_to_another_backend(
    kernel, empty_cache, monkeypatch, capsys
):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "_library", cache(library._library.__wrapped__))
    assert not library.available() and measure(torch.device("cpu")).matmul != "native"
    assert "no-such-compiler" in capsys.readouterr().err


def test_the_kernels_load_in_a_python_from_conda(kernel, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert library._library.__wrapped__(torch.float32) is not None


def test_unsupported_dtypes_and_devices_are_refused(kernel):
    for unfit in ({"dtype": torch.float16}, {"dtype": torch.float64}, {"device": "meta"}):
        with pytest.raises(TypeError):
            Activation.apply("relu", torch.ones(4, **unfit), None)


@pytest.mark.integration
def test_a_library_that_is_damaged_or_open_to_others_is_built_again(empty_cache):
    load = library._library.__wrapped__
    load(torch.float32)
    (path,) = empty_cache.glob("kernels/*.so")
    for damage in (lambda: path.write_bytes(b""), lambda: path.chmod(0o666)):
        damage()
        damaged_inode = path.stat().st_ino
        assert load(torch.float32) is not None and path.stat().st_ino != damaged_inode
