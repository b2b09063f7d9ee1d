"""Device selection, autocast, random state and memory statistics for CPU, CUDA and MPS."""

import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.core.processes import cgroup_memory_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# If one of these is set, the user has configured the CUDA allocator, or NCCL's use of it.
ALLOCATOR_VARIABLES = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


def pick_device(name: str, key: str) -> torch.device:
    """Return the device `name`, or the best available for "auto". `key` is named in errors."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(backend for backend, is_available in available.items() if is_available)
    if not available.get(name):
        raise UserError(
            f"{key}: PyTorch {torch.__version__} finds no {name} device. Use auto or cpu."
        )
    return torch.device(name)  # "cuda" is the current GPU, which each rank sets to its own


def copies_from_pinned_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")  # MPS shares the host's memory


class PinnedBatch(dict[str, np.ndarray]):
    """A batch in pinned memory, whose arrays are views of its `tensors`.

    Copies must start from those tensors, so that PyTorch does not reuse their memory too early.
    """

    def __init__(self, batch: Mapping[str, np.ndarray]) -> None:
        self.tensors = {name: torch.from_numpy(x).pin_memory() for name, x in batch.items()}
        super().__init__({name: tensor.numpy() for name, tensor in self.tensors.items()})


def pinned_tensors(batch: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return (batch if isinstance(batch, PinnedBatch) else PinnedBatch(batch)).tensors


def to_device(batch: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Move a batch to `device`. GPU copies use pinned memory, so they do not block the host."""
    if copies_from_pinned_memory(device):
        return {name: x.to(device, non_blocking=True) for name, x in pinned_tensors(batch).items()}
    return {name: torch.from_numpy(array).to(device) for name, array in batch.items()}


def thread_initializer(device: torch.device) -> Callable[[], None] | None:
    """Return a function that selects this thread's GPU in a new thread, which would use GPU 0."""
    if device.type != "cuda":
        return None
    return partial(torch.cuda.set_device, torch.cuda.current_device())


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context for `precision`. It is disabled for fp32."""
    mixed = precision != "fp32"
    dtype = DTYPES[precision] if mixed else None
    return torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def seed_device(device: torch.device, seed: int) -> None:
    """Seed only the default generator of `device`, which is the one that dropout uses."""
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
    """Fork the random state, and enable deterministic CUDA kernels if `deterministic` is true.

    The caller's generators and deterministic mode are restored on exit.
    """
    already_enabled = torch.are_deterministic_algorithms_enabled()
    enable = deterministic and device.type == "cuda" and not already_enabled
    if enable:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if device.type == "cuda" else []):
            yield
    finally:
        if enable:
            torch.use_deterministic_algorithms(False)


def _suits_expandable_segments(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or any(map(os.getenv, ALLOCATOR_VARIABLES)):
        return False
    # PyTorch lacks them on Windows, and their driver calls are known to fail on WSL and Jetson.
    if sys.platform != "linux" or "microsoft" in platform.release().lower():
        return False
    return not torch.cuda.get_device_properties(device).is_integrated


@contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Let the CUDA allocator grow its segments, so that less memory is lost to fragmentation.

    This does nothing if the user has configured the allocator. PyTorch reads its environment
    variables only once, so the option is set and restored directly.
    """
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if not configure or not _suits_expandable_segments(device):
        yield
        return
    configure("expandable_segments:True")
    try:
        try:
            torch.cuda.empty_cache()
            torch.empty(2**25, dtype=torch.uint8, device=device)
        except RuntimeError:  # a virtual GPU may lack the driver's virtual memory management
            configure("expandable_segments:False")
        yield
    finally:
        configure("expandable_segments:False")


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated to tensors on a GPU, or the process's peak RSS on a CPU.

    MPS tracks no peak, so there this returns the driver's current allocation.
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
    """Return the GPU allocator's unused cached blocks to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def total_memory(device: torch.device) -> float:
    """Return the device's memory in bytes, or infinity if unknown. A CPU's is capped by cgroups."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(*limits, cgroup_memory_limit())
