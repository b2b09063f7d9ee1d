"""Building and calling the kernels. Where that cannot be done, nothing else is affected."""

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

FOLDER = Path(__file__).parent
FLAGS = "-O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -D_GNU_SOURCE -fPIC"
INSTRUCTIONS = {
    "AVX2": ["-DLANES=8", "-mavx2", "-mfma"],
    "AVX512": ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}
DTYPES = (torch.float32, torch.bfloat16)
_Tensor = ctypes.c_int64 * 9  # as in vectors.h


def supported(dtype: torch.dtype) -> bool:
    """Say whether this machine would have the kernels, given a compiler."""
    known = torch.backends.cpu.get_cpu_capability() in INSTRUCTIONS
    return sys.platform == "linux" and known and dtype in DTYPES


def _stored(path: Path) -> bytes | None:
    """Return a library that this user built, if it still ends in its own SHA-256."""
    with suppress(OSError), path.open("rb") as file:
        status, content = os.fstat(file.fileno()), file.read()
        private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if private and hashlib.sha256(content[:-32]).digest() == content[-32:]:
            return content
    return None


def _build(flags: list[str], path: Path) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as private:
        built = Path(private, path.name)
        line = [*compiler, *flags, *map(str, sorted(FOLDER.glob("*.c"))), "-lm", "-o", str(built)]
        subprocess.run(line, check=True, capture_output=True, errors="replace")
        content = built.read_bytes()
    content += hashlib.sha256(content).digest()
    with suppress(OSError), atomic(path) as temporary:  # without it, they are only built again
        temporary.touch(0o600)
        temporary.write_bytes(content)
    return content


def _load(content: bytes) -> ctypes.CDLL:
    """Load from memory, so that these very bytes run, even if the cache is mounted `noexec`."""
    descriptor = os.memfd_create("pretrainer-kernels")  # it stays open, to keep its name in use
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
    if content := _stored(path):
        with suppress(OSError):  # it may need a library that this machine lacks
            return _load(content)
    fix = "Install gcc, or set CC to a compiler with OpenMP."
    try:
        content = _build(flags, path)
        fix = "This system does not let a process load code that it has built."
        return _load(content)
    except (OSError, subprocess.CalledProcessError) as error:
        said = (getattr(error, "stderr", "") or str(error)).strip().splitlines()
        cause = next((line for line in said if "error" in line), said[0])
        notice(
            f"The kernels in C could not be built ({cause}), so training on this CPU is "
            f"slower. {fix}"
        )
        return None


def available(dtype: torch.dtype = torch.float32) -> bool:
    """The first question builds them, in about a second."""
    return _library(dtype) is not None


def takes(inputs: Tensor) -> bool:
    """Whether a kernel should handle `inputs`. The compiler does better to fuse the plain code."""
    return not torch.compiler.is_compiling() and inputs.dtype in DTYPES and inputs.numel() > 0


def by_rows(values: Tensor) -> Tensor:
    return values if values.stride(-1) == 1 else values.contiguous()


def _passed(value: Tensor | float | None) -> Any:
    if isinstance(value, Tensor):
        if not value.is_cpu:
            raise TypeError(f"the kernels in C cannot reach a tensor on {value.device}")
        missing = (0,) * (4 - value.ndim)
        return _Tensor(value.data_ptr(), *value.shape, *missing, *value.stride())
    if value is None:
        return None
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float | None) -> None:
    """Run a kernel on values of `dtype`. It takes an int as a Size and a float as a double."""
    if (library := _library(dtype)) is None:
        raise TypeError(f"there are no kernels in C for {dtype} here")
    if getattr(library, name)(*map(_passed, arguments), torch.get_num_threads()):
        raise MemoryError
