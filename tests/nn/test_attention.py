"""Every attention backend computes the definition, and none needs quadratic memory."""

import weakref
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
from attention_support import (
    CASES,
    VARLEN_CASES,
    assert_close,
    build_stack,
    expected_mask,
    gpu_kernels_on_cpu,
    make_sequences,
    results,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.attention import flex_attention as torch_flex
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrainer.data.sampling.collate import collate
from pretrainer.nn import block
from pretrainer.nn.attention_backends import check, choice, dense, flex, varlen
from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import has_c_kernels
from pretrainer.nn.masks import self_attention_mask
from pretrainer.nn.sequence_batch import DocumentLimits, unpad
from pretrainer.parallel.device import to_device

from support import random_model, thorough

LENGTH = 71
CPU = torch.device("cpu")
HAS_WINDOWS = torch.__version__ >= "2.11"  # in `varlen_attn`


def some(names, *default):
    """Put all but the `default` cases in the thorough tier."""
    return [*default, *thorough(*(name for name in names if name not in default))]


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    """Run the GPU's kernels on the CPU. Compiling only traces, and generates no code."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(flex, "failed_calls", set())
    cached = (block, "_compiled_block"), (flex, "_compiled_attend"), (check, "passes_trial")
    for module, name in cached:
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    with gpu_kernels_on_cpu():
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def new_gpu(monkeypatch):
    """Choose as on a GPU that passes every trial."""
    monkeypatch.setattr(check, "is_ampere_or_newer", lambda device: True)
    monkeypatch.setattr(check, "passes_trial", lambda *_: True)


def stack_for(backend, case, monkeypatch, length=LENGTH, **options):
    if backend == "native" and not has_c_kernels():
        pytest.skip("needs AVX2 and a C compiler")
    if backend == "varlen" and not HAS_WINDOWS and not case.fits_old_varlen:
        pytest.skip("needs torch 2.11")
    if backend == "chunked":
        monkeypatch.setattr(choice, "MAX_DENSE_LENGTH", 0)
        monkeypatch.setattr(dense, "CHUNK_QUERIES", 30)
    attention = "sdpa" if backend == "chunked" else backend
    return build_stack(case, length, attention=attention, **options)


def assert_computes_the_definition(case, stack, sequences):
    expected = results(
        case, build_stack(case, sequences.tokens.shape[1], layers=stack.depth), sequences, True
    )
    assert_close(results(case, stack, sequences), expected, 1e-4)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *((backend, name) for backend in ("sdpa", "native") for name in CASES),
        *some([("eager", name) for name in CASES], ("eager", "prefix"), ("eager", "alibi")),
        *(("chunked", name) for name, case in CASES.items() if case.is_irregular),
        *(("varlen", name) for name in VARLEN_CASES),
        *some([("flex", name) for name in CASES], ("flex", "causal relative")),
    ],
)
def test_values_and_gradients_match_the_definition(backend, name, monkeypatch):
    case = CASES[name]
    stack, sequences = stack_for(backend, case, monkeypatch), make_sequences(case, LENGTH)
    assert stack.attention_args(sequences)[0].backend == backend
    assert_computes_the_definition(case, stack, sequences)
    assert not flex.failed_calls


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.cross])
def test_flex_skips_and_trusts_only_the_right_tiles(name):
    """The eager FlexAttention ignores the lists of tiles, which the GPU's kernel goes by."""
    case, length = CASES[name], 5 * flex.TILE + 17
    sequences = make_sequences(case, length)
    window = build_stack(case, length).config.blocks[0].window
    mask = self_attention_mask(sequences, case.mask).with_window(window)
    actual = flex.build_mask(mask).block_mask
    visible = torch_flex.create_mask(actual.mask_mod, 2, 1, length, length, CPU)[:, 0]
    real = ... if sequences.lengths is None else sequences.token_mask
    assert torch.equal(visible[real], expected_mask(case, sequences)[real])
    assert visible.any(-1).all()
    expected = torch_flex.create_block_mask(actual.mask_mod, 2, None, length, length, CPU)
    for side in ("kv", "q", "full_kv", "full_q"):
        for field in (f"{side}_num_blocks", f"{side}_indices"):
            torch.testing.assert_close(
                getattr(actual, field), getattr(expected, field), check_stride=True
            )


@pytest.mark.parametrize("backend", some(["flex"], "sdpa", "native", "chunked"))
@pytest.mark.parametrize("name", ["causal relative", "grid"])
def test_a_rank_with_some_heads_gets_their_biases(name, backend, monkeypatch):
    stack = stack_for(backend, CASES[name], monkeypatch)
    args = stack.attention_args(make_sequences(CASES[name], LENGTH))[0]
    qkv = torch.randn(3, 2, 4, LENGTH, 16)
    if stack.offsets:
        args = stack._add_grid_bias(args, 0, qkv)
    layer = stack.blocks[0].attention
    whole, _ = layer._attend(tuple(qkv), args)
    layer.first_head = 2
    torch.testing.assert_close(layer._attend(tuple(qkv[:, :, 2:]), args)[0], whole[:, 2:])


@pytest.mark.parametrize("backend", ["sdpa", "native", "varlen"])
@pytest.mark.parametrize("name", ["local", "relative", "grid"])
def test_the_last_layer_may_compute_only_the_first_query(name, backend, monkeypatch):
    stack = stack_for(backend, CASES[name], monkeypatch, layers=2)
    hidden, sequences = torch.randn(2, LENGTH, 64), make_sequences(CASES[name], LENGTH)
    expected = stack(hidden, sequences)[:, :1]
    torch.testing.assert_close(
        stack(hidden, sequences, first_only=True), expected, rtol=1e-4, atol=1e-4
    )


def test_chunks_repeat_their_dropout_in_the_backward_pass(monkeypatch):
    stack = stack_for("chunked", CASES["window"], monkeypatch)
    args = stack.attention_args(make_sequences(CASES["window"], LENGTH))[0]
    queries, keys, values, upstream = torch.randn(4, 2, 4, LENGTH, 16)
    values.requires_grad_()
    outputs = dense.chunked_attention((queries, keys, values), args, 0.5, 0.25, range(4))
    (outputs * upstream).sum().backward()
    # The outputs are linear in the values, so this holds only under the same dropout.
    torch.testing.assert_close(
        (values * values.grad).sum(), (outputs * upstream).sum(), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize(("family", "layers"), [("llama", 2), ("bart", 6)])
def test_a_model_takes_collated_batches_to_varlen(family, layers):
    rng, examples = np.random.default_rng(0), []
    for size in (40, 17):
        names = "inputs", "labels", "decoder_inputs"
        examples.append({name: rng.integers(96, size=size) for name in names})
        if family == "llama":
            examples[-1]["documents"] = np.arange(size) // 11
    batch, model = to_device(collate(examples), CPU), random_model(family, dropout=0)
    expected = model(batch)["lm"].loss
    model.set_kernels(Kernels(attention="varlen"))
    with mock.patch(
        "pretrainer.nn.attention.varlen_attention", wraps=varlen.varlen_attention
    ) as spy:
        torch.testing.assert_close(model(batch)["lm"].loss, expected)
    assert spy.call_count == layers


def test_document_limits_hold_after_the_padding_of_context_parallelism(monkeypatch):
    from pretrainer.nn.sequence_parallel import SequenceSplit

    case = CASES["documents"]
    sequences = make_sequences(case, LENGTH)
    for documents in (0, 1):  # the padding, which is document 0, extends a document or adds one
        whole = replace(
            sequences,
            documents=torch.full_like(sequences.tokens, documents),
            document_limits=DocumentLimits(2, LENGTH),
        )
        padded = SequenceSplit(None, None, 0, 16).padded(whole)
        assert_computes_the_definition(case, stack_for("varlen", case, monkeypatch, 80), padded)


@pytest.mark.integration
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("varlen", "documents"),
        *thorough(*(("varlen", name) for name in ("documents and window", "local", "cross"))),
        *thorough(*(("flex", name) for name in ("alibi", "prefix", "relative", "grid"))),
        *thorough(*((x, name) for x in ("chunked", "native") for name in ("alibi", "relative"))),
    ],
)
def test_all_layers_and_batches_share_one_graph(backend, name, monkeypatch):
    counter, case = CompileCounterWithBackend("aot_eager"), CASES[name]
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    stack = stack_for(backend, case, monkeypatch, layers=2, compile=True, recompute=True)
    for seed in range(3):  # each has another number of documents, and another longest one
        assert_computes_the_definition(case, stack, make_sequences(case, LENGTH, seed=seed))
    assert counter.frame_count == 1


@pytest.mark.thorough
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("backend", "name"),
    [("varlen", "documents"), ("flex", "relative"), ("chunked", "relative"), ("native", "alibi")],
)
def test_selective_checkpointing_suits_every_backend(backend, name, compiled, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    case = CASES[name]
    stack = stack_for(backend, case, monkeypatch, compile=compiled, recompute="selective")
    assert_computes_the_definition(case, stack, make_sequences(case, LENGTH))
    assert not flex.failed_calls


@pytest.mark.thorough
@pytest.mark.usefixtures("fresh_compiler")
def test_flex_outside_a_compiled_block_is_not_compiled_for_each_length(monkeypatch):
    counter, case = CompileCounterWithBackend("aot_eager"), CASES["causal relative"]
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    stack = stack_for("flex", case, monkeypatch)
    for length in (130, 300, 390, 200):
        assert_computes_the_definition(case, stack, make_sequences(case, length))
    assert counter.frame_count == 2 and not flex.failed_calls


class PeakMemory(TorchDispatchMode):
    """Tracks the bytes of the live tensors that operators have returned, and refuses host syncs."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **kwargs or {})
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if storage._cdata not in self.live:
                    self.live[storage._cdata] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return outputs


def fused_flex(queries, keys, values, score_mod, block_mask, enable_gqa, **_):
    """Stand in for the compiled kernel, which allocates only its outputs and their log-sum-exp."""
    index = queries.new_zeros((), dtype=torch.int32)
    block_mask.mask_mod(*[index[None]] * 4)
    bias = 0 if score_mod is None else score_mod(0, *[index[None]] * 4).type_as(queries)
    fused = torch.nn.functional.scaled_dot_product_attention
    return fused(queries, keys, values, enable_gqa=enable_gqa) + bias


def peak_bytes(case, length, attention, monkeypatch):
    """Return the backend and the peak memory of a layer, from building the mask to the gradients.

    Fake tensors have no values, so reading one on the host would raise.
    """
    monkeypatch.setattr(flex, "_compiled_attend", lambda: flex._attend)
    monkeypatch.setattr(torch_flex, "flex_attention", fused_flex)
    length += "grid" in case.positions  # the class token
    stack = build_stack(case, length, attention=attention).requires_grad_()
    sequences = make_sequences(case, length)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, PeakMemory() as memory:
        fields = {x: mode.from_tensor(y) for x, y in vars(sequences).items() if torch.is_tensor(y)}
        sequences = replace(sequences, **fields)
        hidden = unpad(torch.empty(2, length, 64, requires_grad=True), sequences.unpadded)
        with torch.autocast("cpu", torch.bfloat16):
            backend = stack.attention_args(sequences)[0].backend
            cross_args = None
            if case.cross:
                cross_args = stack.cross_attention_args(sequences, sequences, hidden)
                backend = cross_args.backend
            loss = stack(hidden, sequences, cross_args=cross_args).sum()
        torch.autograd.grad(loss, list(stack.parameters()))
    return backend, memory.peak


@pytest.mark.usefixtures("new_gpu")
@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, "auto") for name in CASES),
        *some(
            [(name, "native") for name in CASES if name != "grid"],  # which runs in chunks
            ("documents and window", "native"),
            ("causal relative", "native"),
        ),
    ],
)
def test_memory_is_linear_at_128k_tokens(name, attention, monkeypatch):
    case = CASES[name]
    backend, peak = peak_bytes(case, 2**17, attention, monkeypatch)
    if attention == "auto" and HAS_WINDOWS:
        assert backend == (
            "sdpa" if name == "causal" else "varlen" if name in VARLEN_CASES else "flex"
        )
    # A row of even a boolean mask would take 128 KiB for each token. The layer takes a few.
    assert peak / 2**18 < 6 * 1024


@pytest.mark.parametrize("name", some(CASES))
def test_memory_is_linear_without_varlen_or_flex(name, monkeypatch):
    short, long = (peak_bytes(CASES[name], x, "auto", monkeypatch)[1] for x in (2**15, 2**17))
    assert long < 4.1 * short


def test_the_memory_of_chunks_doubles_with_the_length(monkeypatch):
    (backend, short), (_, long) = (
        peak_bytes(CASES["alibi"], x, "auto", monkeypatch) for x in (4096, 8192)
    )
    assert backend == "chunked" and long < 2.1 * short
    monkeypatch.setattr(choice, "MAX_DENSE_LENGTH", 8192)
    short, long = (peak_bytes(CASES["alibi"], x, "auto", monkeypatch)[1] for x in (4096, 8192))
    assert long > 3.5 * short, "the measurement would miss a dense mask"


@pytest.mark.usefixtures("new_gpu")
@pytest.mark.parametrize(
    ("name", "length", "settings", "expected"),
    [
        ("documents", 512, {}, "varlen"),
        ("documents", 512, {"fp32": True}, "sdpa"),
        ("documents", 512, {"fp32": True, "compile": True}, "flex"),
        ("documents", 4096, {"fp32": True}, "chunked"),
        ("documents", 4096, {"head_dim": 20}, "flex"),
        ("documents", 4096, {"head_dim": 12}, "chunked"),
        ("documents", 4096, {"dropout": True}, "chunked"),
        ("documents", 4096, {"dropout": True, "eval": True}, "varlen"),
        ("documents", 4096, {"no limits": True}, "flex"),
        ("causal", 4096, {"compile": True}, "sdpa"),
        ("padding", 4096, {"fp32": True, "compile": True}, "sdpa"),
        ("alibi", 512, {"compile": True}, "flex"),
        ("alibi", 512, {"compile": True, "eval": True}, "sdpa"),
        ("alibi", 4096, {"eval": True}, "flex"),
        ("relative", 512, {"compile": True}, "sdpa"),
        ("relative", 4096, {}, "flex"),
        ("relative", 4096, {"deterministic": True}, "chunked"),
    ],
)
def test_auto_chooses_a_backend_that_applies(name, length, settings, expected, monkeypatch):
    compiled, deterministic = "compile" in settings, "deterministic" in settings
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    stack = build_stack(CASES[name], length, settings.get("head_dim", 16), compile=compiled)
    stack.train("eval" not in settings)
    stack.config.blocks[0].dropout["attention"] = 0.1 if "dropout" in settings else 0
    sequences = make_sequences(CASES[name], length)
    if "no limits" in settings:
        sequences = replace(sequences, document_limits=None)
    with torch.autocast("cpu", torch.bfloat16, enabled="fp32" not in settings):
        assert stack.attention_args(sequences)[0].backend == expected


@pytest.mark.parametrize("fault", [None, "missing", "wrong"])
def test_a_varlen_kernel_that_fails_its_trial_is_not_used(fault, monkeypatch, capsys):
    def missing(*_):
        raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build")

    monkeypatch.setattr(check, "is_ampere_or_newer", lambda device: True)
    if fault == "missing":
        monkeypatch.setattr(varlen, "varlen_attention", missing)
    if fault == "wrong":  # it is never causal
        monkeypatch.setattr(
            varlen,
            "_options",
            lambda *_: {"enable_gqa": True} if "enable_gqa" in varlen._parameters() else {},
        )
    stack, sequences = (
        build_stack(CASES["documents"], LENGTH),
        make_sequences(CASES["documents"], LENGTH),
    )
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        backends = [stack.attention_args(sequences)[0].backend for _ in range(2)]
    assert backends == ["sdpa" if fault else "varlen"] * 2
    assert capsys.readouterr().err.count("does not work here") == (1 if fault else 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.thorough
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("biases", [(), ("alibi", "relative", "grid")])
def test_a_working_flex_kernel_passes_its_trial(biases):
    assert check.passes_trial("flex", CPU, torch.bfloat16, 16, frozenset(biases))


@pytest.mark.thorough
@pytest.mark.usefixtures("fresh_compiler", "new_gpu")
def test_flex_gives_way_to_chunks_if_the_compiler_fails(monkeypatch, capsys):
    def no_triton(*_):
        raise RuntimeError("Cannot find a working triton installation")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_triton))
    case = CASES["alibi"]
    stack = stack_for("flex", case, monkeypatch, layers=2, recompute=True)
    assert_computes_the_definition(case, stack, make_sequences(case, LENGTH))
    assert capsys.readouterr().err.count("failed to compile") == 1
    assert not check.works("flex", CPU, torch.bfloat16, 16, frozenset())
