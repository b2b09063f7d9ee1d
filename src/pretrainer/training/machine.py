"""What this machine is good at, measured once and cached, so that two runs choose alike."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch

from pretrainer.core.config import Section
from pretrainer.core.files import (
    DamagedFile,
    cache_folder,
    locked,
    read_record,
    value_digest,
    write_record,
)
from pretrainer.nn.linear import onednn_available, product, weight_gradient
from pretrainer.parallel.device import DTYPES, synchronize
from pretrainer.training.config import Precision

VERSION = 1
CLEARLY = 1.35  # timings are noisy, so only a wide margin overrules the expected winner


class Machine(Section):
    name: str
    precision: Precision
    matmul: Literal["torch", "onednn", "mixed"]
    flops: dict[str, float]  # per second, of large matrix products, for each precision measured

    def peak(self, precision: str) -> float:
        return self.flops.get(precision) or self.flops["fp32"]


def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        if "model name" in facts:
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor()}, {torch.get_num_threads()} threads" if device.type == "cpu" else "MPS"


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


def _measure_cpu(name: str) -> Machine:
    cpu = torch.device("cpu")
    inputs, weight, grad = torch.ones(2048, 256), torch.ones(1024, 256), torch.ones(2048, 1024)
    runners: dict[str, Callable[[], object]] = {"torch": lambda: inputs @ weight.T}
    if onednn_available():
        runners["onednn"] = lambda: product(inputs, weight.T, "onednn")
        runners["torch grad"] = lambda: weight_gradient(grad, inputs, "torch")
        runners["onednn grad"] = lambda: weight_gradient(grad, inputs, "onednn")
    # Emulated bf16 can be a hundred times slower, so try a small product before the real one.
    small = torch.ones(128, 128)
    half = small.bfloat16()
    trial = _race(cpu, {"fp32": lambda: small @ small, "bf16": lambda: half @ half})
    if trial["bf16"] < 10 * trial["fp32"]:
        half_inputs, half_weight = inputs.bfloat16(), weight.bfloat16()
        runners["bf16"] = lambda: half_inputs @ half_weight.T
    work = 2 * inputs.numel() * len(weight)
    speed = {key: work / seconds for key, seconds in _race(cpu, runners).items()}
    matmul: Literal["torch", "onednn", "mixed"] = "torch"
    if speed.get("onednn", 0) > speed["torch"] * (1 / CLEARLY if "AMD" in name else CLEARLY):
        matmul = "onednn" if speed["onednn grad"] > CLEARLY * speed["torch grad"] else "mixed"
    flops = {"fp32": speed["torch" if matmul == "torch" else "onednn"]}
    flops |= {"bf16": speed["bf16"]} if "bf16" in speed else {}
    precision: Precision = "bf16" if speed.get("bf16", 0) > CLEARLY * flops["fp32"] else "fp32"
    return Machine(name=name, precision=precision, matmul=matmul, flops=flops)


def _measure_accelerator(device: torch.device, name: str) -> Machine:
    precision: Precision = "fp32"
    if device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    size, flops = 4096, {}
    for kind in {"fp32", "fp16", precision}:
        matrix = torch.ones(size, size, device=device, dtype=DTYPES[kind]).normal_()
        seconds = _race(device, {kind: lambda matrix=matrix: matrix @ matrix})  # type: ignore[misc]
        flops[kind] = 2 * size**3 / seconds[kind]
    return Machine(name=name, precision=precision, matmul="torch", flops=flops)


def measure(device: torch.device) -> Machine:
    name = device_name(device)
    return _measure_cpu(name) if device.type == "cpu" else _measure_accelerator(device, name)


def profile(device: torch.device) -> Machine:
    path = cache_folder("machines") / f"{value_digest(device_name(device), torch.__version__)}.json"
    with locked(path.with_suffix(".lock"), "Waiting while this machine is measured.", wait=True):
        try:
            return Machine.parse(read_record(path, "machine", VERSION))
        except DamagedFile:
            machine = measure(device)
            write_record(path, "machine", VERSION, machine.model_dump())
            return machine
