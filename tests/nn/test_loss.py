"""The chunked loss as a GPU runs it: its arithmetic on a CPU, and its traffic on meta tensors."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pretrainer.nn import linear, loss
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.loss import ChunkedCrossEntropy, LossOptions, gpu_matmul_rows

from support import random_model

aten = torch.ops.aten
GIB = 2**30


class Writes(TorchDispatchMode):
    """Lists each operator that writes a tensor, with that tensor's shape and dtype."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not op.is_view and "empty" not in op.name():
            self.seen.append((op.overloadpacket, result.shape, result.dtype))
        return result

    def of_shape(self, shape):
        return [op for op, written, _ in self.seen if written == shape]


@pytest.mark.parametrize(
    ("vocab_size", "memory", "rows"),
    [(32000, 79, 8192), (128256, 79, 4096), (151936, 79, 4096), (128256, 139, 8192)],
)
def test_a_large_gpu_multiplies_thousands_of_rows_and_a_small_one_fewer(vocab_size, memory, rows):
    assert gpu_matmul_rows(vocab_size, 2, memory * GIB) == rows
    assert 4 * vocab_size * gpu_matmul_rows(vocab_size, 2, 8 * GIB) < 0.4 * GIB


def test_a_cpu_takes_more_rows_in_16_bits_while_their_logits_are_smaller_than_the_gradient():
    assert loss.cpu_matmul_rows(49152, 576, 4) == 256
    assert loss.cpu_matmul_rows(49152, 576, 2) == 1024


@pytest.mark.parametrize("mode", ["eager", "compiled", "compiled, any rows"])
@pytest.mark.parametrize(("cap", "smoothing"), [(None, 0.0), (5.0, 0.1)])
@pytest.mark.parametrize("padding", [0, 3])
def test_several_chunks_in_a_padded_matmul_match_float64(
    mode, cap, smoothing, padding, monkeypatch
):
    monkeypatch.setattr(loss, "matmul_rows", lambda *_: 16)
    monkeypatch.setattr(loss, "chunk_rows", lambda _: 5)
    monkeypatch.setattr(loss, "_aligned_matrix", lambda x, _: F.pad(x, (0, 0, 0, padding)))
    monkeypatch.setattr(loss, "_compiled_chunk_loss", lambda: loss._fusable_chunk_loss)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((37, 8), (13, 8), (13,))]
    labels = torch.randint(13, (37,))
    labels[::4] = IGNORE
    options = LossOptions(cap, smoothing, mode == "compiled", Kernels(compile=mode != "eager"))
    total, correct = ChunkedCrossEntropy.apply(*tensors, labels, options)

    logits = F.linear(*(x.double() for x in tensors))
    logits = cap * (logits / cap).tanh() if cap else logits
    expected = F.cross_entropy(
        logits, labels, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing * 13 / 12
    )
    assert total.item() == pytest.approx(expected.item(), rel=1e-6)
    assert correct == (logits.argmax(1) == labels).sum()
    gradients = [torch.autograd.grad(x / 7, tensors) for x in (total, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs `out_dtype` on meta tensors")
@pytest.mark.parametrize("vocab_size", [128256, 50257])
def test_only_matmuls_and_one_scaling_write_the_weights_gradient(vocab_size, monkeypatch):
    monkeypatch.setattr(loss, "total_memory", lambda _: 79 * GIB)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "accelerator", 2**28)  # fewer operators to trace
    monkeypatch.setattr(loss, "matmul_dtype", lambda x: x.dtype)  # meta tensors have no autocast
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    like = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    hidden, weight = torch.empty(16384, 768, **like), torch.empty(vocab_size, 768, **like)
    labels = torch.empty(16384, dtype=torch.long, device="meta")
    options = LossOptions(None, 0.0, True, Kernels())
    with Writes() as writes:
        total, _ = ChunkedCrossEntropy.apply(hidden, weight, None, labels, options)
        torch.autograd.grad(total, [hidden, weight])
    if vocab_size == 128256:
        assert writes.of_shape(weight.shape) == [aten.mm, *[aten.addmm] * 3, aten.mul]
    else:
        assert writes.of_shape((50304, 768)) == [aten.mm, aten.addmm]
        assert writes.of_shape(weight.shape) == [aten.copy_, aten.mul]
    fp32_sizes = [x.numel() for _, x, dtype in writes.seen if dtype == torch.float32]
    assert max(fp32_sizes) <= 2**28


def test_a_device_without_fp32_outputs_falls_back(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("only supported for CUDA devices with compute capability 8.0 or higher")

    monkeypatch.setattr(linear, "_has_fp32_output", linear._has_fp32_output.__wrapped__)
    monkeypatch.setattr(torch, "addmm", refuse)
    left = torch.empty(5, 3, dtype=torch.bfloat16, device="meta")
    total = linear.add_matmul(None, left, left.T, "torch")
    assert linear.add_matmul(total, left, left.T, "torch") is total
    assert total.dtype == torch.float32


def test_validation_casts_the_output_matrix_once(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(loss, "MIN_ROWS", 4)
    head = random_model("llama").heads["lm"]
    hidden, labels = torch.ones(12, head.weight.shape[1]), torch.zeros(12, dtype=torch.long)
    with torch.no_grad(), torch.autocast("cpu", cache_enabled=False), Writes() as writes:
        head(hidden, labels)
    assert writes.of_shape(head.weight.shape) == [aten._to_copy]
