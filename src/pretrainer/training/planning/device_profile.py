"""What this machine is good at, measured once and cached, so that two runs choose alike."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pretrainer.core.config import Section
from pretrainer.core.console import counted
from pretrainer.core.files import (
    DamagedFile,
    cache_folder,
    locked,
    read_record,
    value_digest,
    write_record,
)
from pretrainer.nn.config import Matmul
from pretrainer.nn.linear import available, raw_matmul
from pretrainer.parallel.device import DTYPES, synchronize
from pretrainer.training.config import Precision

VERSION = 1
CLEARLY = 1.35  # timings are noisy, so only a wide margin overrules the expected winner


class Machine(Section):
    name: str
    precision: Precision
    matmul: Matmul
    flops: dict[str, float]  # per second, of large matrix products, for each precision measured

    def peak(self, precision: str) -> float:
        return self.flops.get(precision) or self.flops["fp32"]


def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        if facts.keys() >= {"model name", "cpu family", "model"}:
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = counted(torch.get_num_threads(), "thread")
    return f"{_processor()}, {threads}" if device.type == "cpu" else "MPS"


def _race(device: torch.device, runners: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each runner's best time. They take turns, so that noise hits all alike."""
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


def _measure_cpu(name: str) -> Machine:
    cpu = torch.device("cpu")
    layer = torch.ones(2048, 256), torch.ones(1024, 256), torch.ones(2048, 1024)

    def three_products(backend: str, inputs: Tensor, weight: Tensor, grad: Tensor) -> None:
        for left, right in ((inputs, weight.T), (grad, weight), (grad.T, inputs)):
            raw_matmul(left, right, backend)

    expected = _expected_matmul(name)
    backends = [kind for kind in dict.fromkeys((expected, "torch", "onednn")) if available(kind)]
    runners: dict[str, Callable[[], object]] = {
        backend: partial(three_products, backend, *layer) for backend in backends
    }
    # Emulated bf16 can be a hundred times slower, so try a small product before the real ones.
    small = torch.ones(128, 128)
    half = small.bfloat16()
    trial = _race(cpu, {"fp32": lambda: small @ small, "bf16": lambda: half @ half})
    if trial["bf16"] < 10 * trial["fp32"]:
        runners["bf16"] = partial(three_products, "torch", *(x.bfloat16() for x in layer))
    work = 6 * layer[0].numel() * len(layer[1])
    speed = {key: work / seconds for key, seconds in _race(cpu, runners).items()}
    matmul = max(backends, key=lambda kind: speed[kind] * (CLEARLY if kind == backends[0] else 1))
    flops = {"fp32": speed[matmul]} | ({"bf16": speed["bf16"]} if "bf16" in speed else {})
    precision = "bf16" if flops.get("bf16", 0) > CLEARLY * flops["fp32"] else "fp32"
    return Machine.parse({"name": name, "precision": precision, "matmul": matmul, "flops": flops})


def _measure_accelerator(device: torch.device, name: str) -> Machine:
    precision: Precision = "fp32"
    if device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    size, flops = 4096, {}
    for kind in {"fp32", "fp16", precision}:
        matrix = torch.ones(size, size, device=device, dtype=DTYPES[kind]).normal_()
        seconds = _race(device, {kind: partial(torch.mm, matrix, matrix)})
        flops[kind] = 2 * size**3 / seconds[kind]
    return Machine(name=name, precision=precision, matmul="torch", flops=flops)


def measure(device: torch.device) -> Machine:
    name = device_name(device)
    return _measure_cpu(name) if device.type == "cpu" else _measure_accelerator(device, name)


def profile(device: torch.device) -> Machine:
    built = device.type == "cpu" and available("native")  # a compiler may be installed later
    key = value_digest(device_name(device), torch.__version__, built)
    path = cache_folder("machines") / f"{key}.json"
    with locked(path.with_suffix(".lock"), "Waiting while this machine is measured.", wait=True):
        try:
            return Machine.parse(read_record(path, "machine", VERSION))
        except DamagedFile:
            machine = measure(device)
            write_record(path, "machine", VERSION, machine.model_dump())
            return machine
