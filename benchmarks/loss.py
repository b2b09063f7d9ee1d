"""Races the output matmul and its cross-entropy against PyTorch's and the fused kernels.

    python benchmarks/loss.py [--device cuda] [--rows 16384] [--chunk-rows 2048 4096 8192]

Each contender gets fp32 hidden states and an fp32 output matrix, as in mixed-precision training,
and leaves the mean loss's gradients in them. A GPU multiplies in bf16, and a CPU in fp32. Liger and
cut-cross-entropy need a GPU and `pip install liger-kernel cut-cross-entropy`.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.nn import loss as our_loss
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.kernels import has_c_kernels
from pretrainer.nn.linear import matmul_dtype
from pretrainer.parallel.device import autocast, pick_device, synchronize

SummedLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden states, weight and labels
WARMUP_CALLS, TIMED_CALLS = 2, 5
REFERENCE_ROWS = 1024


class Unavailable(Exception):
    """A contender cannot run here."""


def _pretrainer(device: torch.device, chunk_rows: int | None, fused: bool = True) -> SummedLoss:
    """With `fused`, this is the C kernel on a CPU, and the compiled loss on a GPU."""
    native = fused and device.type == "cpu" and has_c_kernels()
    compiled = fused and not native and device.type != "mps"
    options = our_loss.LossOptions(None, 0.0, True, Kernels(native=native, compile=compiled))
    rows = (lambda *_: chunk_rows) if chunk_rows else our_loss.matmul_rows

    def summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        with mock.patch.object(our_loss, "matmul_rows", rows):
            return our_loss.ChunkedCrossEntropy.apply(hidden, weight, None, labels, options)[0]

    return summed_loss


def _plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")


def _cast_first(summed_loss: SummedLoss) -> SummedLoss:
    """Do autocast's work for a contender that multiplies in the dtype of its arguments."""

    def with_casts(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        dtype = matmul_dtype(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return summed_loss(hidden.to(dtype), weight.to(dtype), labels)

    return with_casts


def _linear_cross_entropy(device: torch.device, chunk_rows: int | None) -> SummedLoss:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"PyTorch {torch.__version__} has no linear_cross_entropy")
    chunking = {"batch_chunk_size": chunk_rows, "chunking_method": None} if chunk_rows else {}
    options = torch.nn.LinearCrossEntropyOptions(**chunking)  # without options, it does not chunk
    keywords = {"ignore_index": IGNORE, "reduction": "sum", "options": options}
    return _cast_first(lambda *tensors: F.linear_cross_entropy(*tensors, **keywords))


def _require_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise Unavailable("its Triton kernels need a GPU")


def _liger(device: torch.device, chunk_rows: int | None) -> SummedLoss:
    _require_cuda(device)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    keywords = {"ignore_index": IGNORE, "reduction": "sum", "accum_dtype": torch.float32}
    return _cast_first(lambda *tensors: liger_fused_linear_cross_entropy(*tensors, **keywords))


def _cut_cross_entropy(device: torch.device, chunk_rows: int | None) -> SummedLoss:
    """By default it leaves out the gradient of improbable tokens, which its errors show."""
    _require_cuda(device)
    from cut_cross_entropy import linear_cross_entropy

    keywords = {"ignore_index": IGNORE, "reduction": "sum"}
    return _cast_first(lambda *tensors: linear_cross_entropy(*tensors, **keywords))


_BUILDERS: dict[str, Callable[[torch.device, int | None], SummedLoss]] = {
    "pretrainer": _pretrainer,
    "pretrainer-eager": lambda *args: _pretrainer(*args, fused=False),
    "torch": lambda *_: _plain,
    "torch-compiled": lambda *_: torch.compile(_plain, dynamic=False),
    "linear-cross-entropy": _linear_cross_entropy,
    "liger": _liger,
    "cut-cross-entropy": _cut_cross_entropy,
}
CONTENDERS = list(_BUILDERS)
TAKE_CHUNK_ROWS = ["pretrainer", "pretrainer-eager", "linear-cross-entropy"]


def _inputs(
    rows: int, hidden_size: int, vocab_size: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return inputs whose logits have a standard deviation of 3. One label in 16 is ignored."""
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(rows, hidden_size, generator=generator, device=device)
    weight = torch.randn(vocab_size, hidden_size, generator=generator, device=device)
    labels = torch.randint(vocab_size, (rows,), generator=generator, device=device)
    labels[15::16] = IGNORE
    return hidden.requires_grad_(), weight.mul_(3 * hidden_size**-0.5).requires_grad_(), labels


def _errors(loss: Tensor, hidden: Tensor, weight: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the relative errors of the mean loss and of the gradients, against float64."""
    device = "cpu" if hidden.device.type == "mps" else hidden.device  # MPS has no float64
    states, matrix = (x.detach().to(device).double().requires_grad_() for x in (hidden, weight))
    labels, total = labels.to(device), states.new_zeros(())
    for start in range(0, len(states), REFERENCE_ROWS):
        rows = slice(start, start + REFERENCE_ROWS)
        logits = states[rows] @ matrix.T
        part = F.cross_entropy(logits, labels[rows], ignore_index=IGNORE, reduction="sum")
        (part / len(states)).backward()
        total += part.detach() / len(states)
    pairs = {
        "loss_error": (loss, total),
        "hidden_grad_error": (hidden.grad, states.grad),
        "weight_grad_error": (weight.grad, matrix.grad),
    }
    return {name: float((x.to(device) - y).norm() / y.norm()) for name, (x, y) in pairs.items()}


def _peak_memory(call: Callable[[], object], device: torch.device) -> int | None:
    """Return the most bytes that the tensors of `call` take at once, or None on MPS."""
    if device.type == "mps":
        return None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def _measure(summed_loss: SummedLoss, inputs: tuple[Tensor, Tensor, Tensor]) -> dict[str, Any]:
    hidden, weight, _ = inputs
    device = hidden.device

    def forward_and_backward() -> Tensor:
        with autocast(device, "fp32" if device.type == "cpu" else "bf16"):
            loss = summed_loss(*inputs).float() / len(hidden)
        loss.backward()
        synchronize(device)
        return loss.detach()

    times = []
    for _ in range(WARMUP_CALLS + TIMED_CALLS):
        started = time.perf_counter()
        loss = forward_and_backward()
        times.append(time.perf_counter() - started)
        hidden.grad = weight.grad = None
    peak = _peak_memory(forward_and_backward, device)
    speed = {"seconds": median(times[WARMUP_CALLS:]), "peak_memory_bytes": peak}
    return speed | _errors(loss, *inputs)


def race(
    contender: str,
    rows: int,
    hidden_size: int,
    vocab_size: int,
    device: str | torch.device,
    chunk_rows: int | None = None,
) -> dict[str, Any]:
    """Measure one contender's forward and backward pass.

    The result has `seconds`, `peak_memory_bytes` (with the gradients, and without the inputs),
    `loss_error`, `hidden_grad_error` and `weight_grad_error`. If the contender is not installed or
    does not suit the device, it has only the `reason`.
    """
    if chunk_rows and contender not in TAKE_CHUNK_ROWS:
        raise ValueError(f"{contender} has no chunk size. These do: {', '.join(TAKE_CHUNK_ROWS)}.")
    device = torch.device(device)
    try:
        summed_loss = _BUILDERS[contender](device, chunk_rows)
    except (Unavailable, ImportError) as error:
        return {"reason": str(error)}
    torch.compiler.reset()  # past its recompile limit, Dynamo would run eagerly
    return _measure(summed_loss, _inputs(rows, hidden_size, vocab_size, device))


def main() -> None:
    from common import table

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--hidden-size", type=int)
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("--chunk-rows", type=int, nargs="+", default=[])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()
    device = pick_device(args.device, "--device")
    defaults = (16384, 2048, 128256) if device.type == "cuda" else (2048, 256, 16384)
    given = (args.rows, args.hidden_size, args.vocab_size)
    sizes = [size or default for size, default in zip(given, defaults, strict=True)]

    results = {}
    for contender in args.contenders:
        for chunk_rows in [None, *(args.chunk_rows if contender in TAKE_CHUNK_ROWS else [])]:
            name = f"{contender}, {chunk_rows} rows" if chunk_rows else contender
            try:
                result = race(contender, *sizes, device, chunk_rows)
            except Exception as error:  # a peer may run out of memory, or not suit this Triton
                if contender.startswith("pretrainer"):
                    raise
                result = {"reason": f"{error!r:.200}"}
            if "reason" in result:
                print(f"{name} is left out: {result['reason']}")
            else:
                results[name] = result
    if not results:
        return
    first = next(iter(results))
    lines = [
        {
            "": name,
            "ms": f"{result['seconds'] * 1e3:.1f}",
            f"time over {first}'s": f"{result['seconds'] / results[first]['seconds']:.2f}",
            "peak MB": f"{peak / 1e6:.0f}" if (peak := result["peak_memory_bytes"]) else "",
            **{key.replace("_", " "): f"{x:.1e}" for key, x in result.items() if "error" in key},
        }
        for name, result in results.items()
    ]
    table("{} rows, hidden size {}, vocabulary {}, on {}".format(*sizes, device), lines)


if __name__ == "__main__":
    main()
