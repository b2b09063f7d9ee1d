"""Checks of one rank's device: matmuls, attention kernels and `torch.compile`."""

import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pretrainer.core.config import value_or
from pretrainer.core.console import byte_size, muted
from pretrainer.diagnostics.results import Check, Context, Finding
from pretrainer.nn.native import library
from pretrainer.nn.native.attention import attend
from pretrainer.parallel.device import DTYPES, total_memory
from pretrainer.training import float8, preflight
from pretrainer.training.planning.device_profile import MIN_SPEEDUP, device_name, measure, profile

# The largest error that rounding explains, as a fraction of the result's largest value.
TOLERANCE = {"fp32": 2e-3, "bf16": 4e-2, "fp16": 1e-2}
FLOAT8_TOLERANCE = 0.15
FUSED_ATTENTION = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
BAD_KERNELS_FIX = (
    "Install the PyTorch build that matches the driver, from pytorch.org. If other machines pass "
    "with the same versions, this device is faulty: leave it out."
)


def _precision(context: Context) -> str:
    return value_or(context.config.train.precision, profile(context.device).precision)


def _forward_backward(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Return a function's result and its gradients, on the host."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    weights = torch.linspace(-1, 1, result.shape[-1]).to(result)
    gradients = torch.autograd.grad((result * weights).sum(), leaves)
    return [tensor.detach().cpu().double() for tensor in (result, *gradients)]


def relative_error(
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: list[tuple[int, ...]],
    device: torch.device,
    precision: str,
) -> float:
    """Return the largest relative error in the output and gradients of `function` on `device`.

    The inputs are random tensors of the given `shapes`, and `reference` runs in fp64 on the CPU.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(DTYPES[precision]) for shape in shapes]
    results = _forward_backward(function, [tensor.to(device) for tensor in inputs])
    references = _forward_backward(reference, [tensor.double() for tensor in inputs])
    errors = [
        (actual - expected).abs().max() / expected.abs().max()
        for actual, expected in zip(results, references, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def _unused_gpu() -> str | None:
    """Return the name of a GPU that the driver lists although PyTorch cannot use it."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None


def _check_devices(context: Context) -> Finding:
    device, requested = context.device, context.config.train.device
    if requested in ("auto", "cuda") and device.type == "cpu" and (gpu := _unused_gpu()):
        cause = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        return Finding(
            f"The driver lists {gpu}, but PyTorch {torch.__version__}, which {cause}, finds no GPU",
            "Install a CUDA build of PyTorch that is no newer than the CUDA version that "
            "`nvidia-smi` shows, and check CUDA_VISIBLE_DEVICES. To use the CPU, set "
            "train.device=cpu.",
        )
    if requested not in ("auto", device.type):
        return Finding(
            f"PyTorch {torch.__version__} finds no {requested} device; the other checks use the "
            "CPU",
            "Run this where there is one, with its driver and a build of PyTorch for it. To train "
            "on this CPU, set train.device=cpu.",
        )
    detail = (
        f"{device_name(device)}, {byte_size(total_memory(device))}; PyTorch {torch.__version__}"
    )
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:
            return Finding(
                f"{detail}; only {byte_size(free)} of it is free",
                "Stop the other processes that `nvidia-smi` lists, or choose another GPU with "
                "CUDA_VISIBLE_DEVICES.",
            )
    return Finding(detail)


def _float8_error(context: Context) -> float:
    """Return the relative error of the three matmuls of a linear layer in float8."""
    train, device, precision = context.config.train, context.device, _precision(context)
    preflight.require_float8_extra(context.config)
    float8.require_device(train, device, precision)
    layer = torch.nn.Linear(256, 256, bias=False, device="meta")
    float8.convert_layers([layer], train, device)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.func.functional_call(layer, {"weight": weight}, inputs)

    return relative_error(multiply, F.linear, [(256, 256)] * 2, device, precision)


def _check_precision(context: Context) -> Finding:
    device, precision = context.device, _precision(context)
    for tested in dict.fromkeys(("fp32", precision)):
        error = relative_error(torch.mm, torch.mm, [(256, 256)] * 2, device, tested)
        if error > TOLERANCE[tested]:
            return Finding(f"A matmul in {tested} is wrong by {error:.1%}", BAD_KERNELS_FIX)
    machine = measure(device)
    detail = f"matmuls in {precision} are right, at {machine.peak(precision) / 1e12:.3g} TFLOP/s"
    if context.config.train.fp8:
        if (error := _float8_error(context)) > FLOAT8_TOLERANCE:
            return Finding(f"A matmul in float8 is wrong by {error:.1%}", BAD_KERNELS_FIX)
        detail += "; so are those in float8" + ("" if device.type == "cuda" else ", emulated")
    if (
        precision != "fp32"
        and MIN_SPEEDUP * machine.flops.get(precision, 0) < machine.flops["fp32"]
    ):
        return Finding(
            f"{precision} is slower than fp32 on this device",
            f"Set train.precision={machine.precision}, or leave it at auto.",
        )
    return Finding(detail)


def _reference_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores = queries @ keys.mT * queries.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ values


def _attention_error(kernel: Callable[..., Tensor], context: Context) -> float:
    shapes: list[tuple[int, ...]] = [(2, 4, 256, 64)] * 3
    return relative_error(kernel, _reference_attention, shapes, context.device, _precision(context))


def _check_attention(context: Context) -> Finding:
    device, precision = context.device, _precision(context)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True)
    errors = {"PyTorch's default": _attention_error(sdpa, context)}
    if device.type == "cuda":
        for name, backend in FUSED_ATTENTION.items():
            try:
                with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                    errors[name] = _attention_error(sdpa, context)
            except RuntimeError:  # this card or this precision has no such kernel
                continue
        if len(errors) == 1:
            return Finding(
                f"No fused attention kernel runs in {precision}, so memory grows with the square "
                "of the length",
                "Leave train.precision at auto, and install a PyTorch build for this GPU.",
            )
    elif device.type == "cpu" and library.supported(DTYPES[precision]):
        with muted(True):
            built = library.available(DTYPES[precision])
        if not built:
            return Finding(
                "The kernels in C cannot be built, so training on this CPU is slower",
                "Install gcc, or set CC to a compiler with OpenMP.",
            )
        errors["the kernel in C"] = _attention_error(
            lambda *parts: attend(parts, True, 64**-0.5, 0.0), context
        )
    for name, error in errors.items():
        if error > TOLERANCE[precision]:
            return Finding(f"Attention by {name} is wrong by {error:.1%}", BAD_KERNELS_FIX)
    return Finding(f"right in {precision}, forward and backward: {', '.join(errors)}")


def _small_layer(hidden: Tensor, gate: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:], eps=1e-6) * F.silu(gate)


def _check_compilation(context: Context) -> Finding:
    if context.config.train.compile is False or context.device.type == "mps":
        return Finding("this run does not compile", skipped=True)
    precision = _precision(context)
    torch.compiler.reset()
    compiled = torch.compile(_small_layer, dynamic=False, fullgraph=True)
    error = relative_error(compiled, _small_layer, [(64, 256)] * 2, context.device, precision)
    if error > TOLERANCE[precision]:
        return Finding(
            f"Compiled code is wrong by {error:.1%}",
            "Set train.compile=false, and try another release of PyTorch.",
        )
    return Finding("torch.compile works, forward and backward")


_PYTHON_HEADERS = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
DEVICES = Check(
    "devices", _check_devices, "Check that `nvidia-smi` works, and install a matching PyTorch."
)
PRECISION = Check(
    "precision", _check_precision, f"Leave train.precision at auto. {BAD_KERNELS_FIX}"
)
ATTENTION = Check("attention", _check_attention, BAD_KERNELS_FIX)
COMPILATION = Check(
    "compilation",
    _check_compilation,
    f"Install gcc, g++ and Python's headers ({_PYTHON_HEADERS} on Debian), and on a GPU the Triton "
    "that comes with PyTorch. Without them, set train.compile=false.",
)
