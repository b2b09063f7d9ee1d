"""Builds, caches and calls the C kernels. If they cannot be built, PyTorch's kernels are used."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.files import atomic, cache_folder, file_digest, value_digest
from pretrainer.core.memory_files import create_memory_file

FOLDER = Path(__file__).parent
FLAGS = "-O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -D_GNU_SOURCE -fPIC"
INSTRUCTIONS = {
    "AVX2": ["-DLANES=8", "-mavx2", "-mfma"],
    "AVX512": ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}
DTYPES = (torch.float32, torch.bfloat16)
_Tensor = ctypes.c_int64 * 9  # as in vectors.h


def supported(dtype: torch.dtype) -> bool:
    """Return whether this machine can run the kernels in `dtype`, provided it has a compiler."""
    known = torch.backends.cpu.get_cpu_capability() in INSTRUCTIONS
    return sys.platform == "linux" and known and dtype in DTYPES


def _read_cached(path: Path) -> bytes | None:
    """Read a cached library, if only this user can write it and its trailing SHA-256 matches."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        content = file.read()
        private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if private and hashlib.sha256(content[:-32]).digest() == content[-32:]:
            return content
    return None


def _build(flags: list[str], path: Path) -> bytes:
    """Compile the library, try to cache it at `path`, and return its bytes."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as private:
        built = Path(private, path.name)
        line = [*compiler, *flags, *map(str, sorted(FOLDER.glob("*.c"))), "-lm", "-o", str(built)]
        subprocess.run(line, check=True, capture_output=True, errors="replace")
        content = built.read_bytes()
    content += hashlib.sha256(content).digest()
    with suppress(OSError), atomic(path) as temporary:  # if this fails, the next run rebuilds
        temporary.touch(0o600)
        temporary.write_bytes(content)
    return content


def _load(content: bytes) -> ctypes.CDLL:
    """Load a library from memory, so the verified bytes run, even with a `noexec` cache folder."""
    descriptor = create_memory_file("pretrainer-kernels")  # it stays open, to keep its name in use
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    if not supported(dtype):
        return None
    instructions = INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]
    flags = [*FLAGS.split(), *instructions, f"-DBF16={int(dtype == torch.bfloat16)}", "-shared"]
    sources = list(map(file_digest, sorted(FOLDER.glob("*.[ch]"))))
    key = value_digest(sources, flags, platform.libc_ver(), os.geteuid())
    path = cache_folder("kernels") / f"{key}.so"
    if content := _read_cached(path):
        with suppress(OSError):  # it may need a library that this machine lacks
            return _load(content)
    fix = "Install gcc, or set CC to a compiler with OpenMP."
    try:
        content = _build(flags, path)
        fix = "This system does not let a process load code that it has built."
        return _load(content)
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", "") or str(error)).strip().splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        notice(
            f"The kernels in C could not be built ({cause}), so training on this CPU is "
            f"slower. {fix}"
        )
        return None


def available(dtype: torch.dtype = torch.float32) -> bool:
    """Return whether the kernels can be used. The first call builds them, in about a second."""
    return _library(dtype) is not None


def accepts(inputs: Tensor) -> bool:
    """Return whether a C kernel should handle `inputs`. torch.compile fuses plain code better."""
    return not torch.compiler.is_compiling() and inputs.dtype in DTYPES and inputs.numel() > 0


def contiguous_rows(values: Tensor) -> Tensor:
    return values if values.stride(-1) == 1 else values.contiguous()


def _to_c(value: Tensor | float | None) -> Any:
    """Convert a kernel's argument to its C type."""
    if isinstance(value, Tensor):
        if not value.is_cpu:
            raise TypeError(f"the kernels in C cannot reach a tensor on {value.device}")
        missing = (0,) * (4 - value.ndim)
        return _Tensor(value.data_ptr(), *value.shape, *missing, *value.stride())
    if value is None:
        return None
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float | None) -> None:
    """Run the kernel `name` for `dtype`. An int is passed as a `Size`, and a float as a double."""
    if (library := _library(dtype)) is None:
        raise TypeError(f"there are no kernels in C for {dtype} here")
    if getattr(library, name)(*map(_to_c, arguments), torch.get_num_threads()):
        raise MemoryError
