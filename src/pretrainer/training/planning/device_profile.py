"""Measures a device's matmul speed. The result is cached, so that two runs choose alike."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pretrainer.core.cache_usage import use_entry
from pretrainer.core.config import Section
from pretrainer.core.console import pluralize
from pretrainer.core.files import (
    DamagedFile,
    cache_folder,
    locked,
    read_versioned,
    value_digest,
    write_versioned,
)
from pretrainer.nn.config import Matmul
from pretrainer.nn.linear import matmul_backend_available, raw_matmul
from pretrainer.parallel.device import DTYPES, synchronize
from pretrainer.training.config import Precision

VERSION = 1
MIN_SPEEDUP = (
    1.35  # the speed-up that overrules the expected choice; it is wide, as timings are noisy
)


class DeviceProfile(Section):
    """A device's fastest precision and matmul backend, and its measured speed."""

    name: str
    precision: Precision
    matmul: Matmul
    flops: dict[str, float]  # the FLOP/s of large matmuls, for each precision that was measured

    def peak(self, precision: str) -> float:
        return self.flops.get(precision) or self.flops["fp32"]


def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        if fields.keys() >= {"model name", "cpu family", "model"}:
            return (
                f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
            )
    return platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    """Return the GPU's model, or the CPU's model and the number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = pluralize(torch.get_num_threads(), "thread")
    return f"{_processor()}, {threads}" if device.type == "cpu" else "MPS"


def _time_best(device: torch.device, runners: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each runner's best time. The runners take turns, so noise hits them equally."""
    best = dict.fromkeys(runners, float("inf"))
    for _ in range(7):
        for name, run in runners.items():
            started = time.perf_counter()
            run()
            synchronize(device)
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def _expected_matmul(name: str) -> Matmul:
    if "AMD" not in name:
        return "torch"
    return "native" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "onednn"


def _measure_cpu(name: str) -> DeviceProfile:
    cpu = torch.device("cpu")
    layer = torch.ones(2048, 256), torch.ones(1024, 256), torch.ones(2048, 1024)

    def linear_layer_matmuls(backend: str, inputs: Tensor, weight: Tensor, grad: Tensor) -> None:
        for left, right in ((inputs, weight.T), (grad, weight), (grad.T, inputs)):
            raw_matmul(left, right, backend)

    expected = _expected_matmul(name)
    backends = list(filter(matmul_backend_available, dict.fromkeys((expected, "torch", "onednn"))))
    runners: dict[str, Callable[[], object]] = {
        backend: partial(linear_layer_matmuls, backend, *layer) for backend in backends
    }
    # Emulated bf16 can be a hundred times slower, so try a small matmul before the real ones.
    small = torch.ones(128, 128)
    half = small.bfloat16()
    trial = _time_best(cpu, {"fp32": lambda: small @ small, "bf16": lambda: half @ half})
    if trial["bf16"] < 10 * trial["fp32"]:
        runners["bf16"] = partial(linear_layer_matmuls, "torch", *(x.bfloat16() for x in layer))
    work = 6 * layer[0].numel() * len(layer[1])
    speed = {key: work / seconds for key, seconds in _time_best(cpu, runners).items()}
    matmul = max(backends, key=lambda x: speed[x] * (MIN_SPEEDUP if x == backends[0] else 1))
    flops = {"fp32": speed[matmul]}
    if "bf16" in speed:
        flops["bf16"] = speed["bf16"]
    precision = "bf16" if flops.get("bf16", 0) > MIN_SPEEDUP * flops["fp32"] else "fp32"
    return DeviceProfile.parse(
        {"name": name, "precision": precision, "matmul": matmul, "flops": flops}
    )


def _measure_accelerator(device: torch.device, name: str) -> DeviceProfile:
    precision: Precision = "fp32"
    if device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    size = 4096
    flops = {}
    for dtype_name in {"fp32", "fp16", precision}:
        matrix = torch.ones(size, size, device=device, dtype=DTYPES[dtype_name]).normal_()
        seconds = _time_best(device, {dtype_name: partial(torch.mm, matrix, matrix)})
        flops[dtype_name] = 2 * size**3 / seconds[dtype_name]
    return DeviceProfile(name=name, precision=precision, matmul="torch", flops=flops)


def measure(device: torch.device) -> DeviceProfile:
    """Time matmuls on the device now, without the cache."""
    name = device_name(device)
    return _measure_cpu(name) if device.type == "cpu" else _measure_accelerator(device, name)


def profile(device: torch.device) -> DeviceProfile:
    """Return the device's cached profile, measuring it the first time."""
    # A compiler may be installed later.
    has_native = device.type == "cpu" and matmul_backend_available("native")
    key = value_digest(device_name(device), torch.__version__, has_native)
    path = cache_folder("machines") / f"{key}.json"
    use_entry(path, "measuring this machine")
    with locked(path.with_suffix(".lock"), "Waiting while this machine is measured.", wait=True):
        try:
            return DeviceProfile.parse(read_versioned(path, "machine", VERSION))
        except DamagedFile:
            measured = measure(device)
            write_versioned(path, "machine", VERSION, measured.model_dump())
            return measured
