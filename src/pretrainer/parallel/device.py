"""The device that this process computes on."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
import torch
from torch import Tensor

from pretrainer.core.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str, key: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if not present.get(name):
        raise UserError(
            f"{key}: PyTorch {torch.__version__} finds no {name} device. Use auto or cpu."
        )
    return torch.device(name)  # "cuda" is the current GPU, which each rank sets to its own


def to_device(batch: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Copies to a GPU go through pinned memory, so the host loads on while the GPU computes."""
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    if device.type not in ("cpu", "mps"):  # MPS shares the host's memory
        return {name: t.pin_memory().to(device, non_blocking=True) for name, t in tensors.items()}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def autocast(device: torch.device, precision: str) -> torch.autocast:
    mixed = precision != "fp32"
    dtype = DTYPES[precision] if mixed else None
    return torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the one generator that dropout on `device` draws from."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def random_state(device: torch.device) -> Tensor:
    return (torch if device.type == "cpu" else torch.get_device_module(device)).get_rng_state()


def set_random_state(device: torch.device, state: Tensor) -> None:
    (torch if device.type == "cpu" else torch.get_device_module(device)).set_rng_state(state)


@contextmanager
def reproducible(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Ask a GPU for deterministic kernels, then restore the caller's settings and generators."""
    before = torch.are_deterministic_algorithms_enabled()
    asked = deterministic and device.type == "cuda" and not before
    if asked:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if device.type == "cuda" else []):
            yield
    finally:
        if asked:
            torch.use_deterministic_algorithms(False)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that tensors have taken on a GPU, or this process on a CPU.

    MPS keeps no peak, so there it is what the driver holds now.
    """
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def reset_peak_memory(device: torch.device) -> None:
    if device.type not in ("cpu", "mps"):
        torch.get_device_module(device).reset_peak_memory_stats()


def release_cached_memory(device: torch.device) -> None:
    """Hand the blocks that a GPU's allocator is not using back to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Return the lowest limit on this process's cgroup and those above it, as Slurm sets one."""
    groups, limits = [PurePosixPath("/")], [float("inf")]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups += [PurePosixPath(path), *PurePosixPath(path).parents]
    for group in groups:
        for name in (f".{group}/memory.max", f"memory{group}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / name).read_text()))
    return min(limits)


def total_memory(device: torch.device) -> float:
    """Bytes that the device has, or that this container may use; infinite if unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(*limits, cgroup_memory_limit())
