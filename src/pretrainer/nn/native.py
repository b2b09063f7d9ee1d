"""Building and calling product.c. Where that cannot be done, nothing else is affected."""

import ctypes
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.files import atomic, cache_folder, file_digest, value_digest

SOURCE = Path(__file__).with_name("product.c")
FLAGS = ["-O2", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]


@cache
def _kernel() -> Any:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    library = cache_folder("kernels") / f"{value_digest(file_digest(SOURCE), FLAGS)}.so"
    try:
        if not library.exists():
            compiler = shlex.split(os.environ.get("CC") or "cc")
            with atomic(library) as built:
                line = [*compiler, *FLAGS, str(SOURCE), "-o", str(built)]
                subprocess.run(line, check=True, capture_output=True)
        kernel = ctypes.CDLL(str(library.absolute())).product
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int]
    return kernel


def available() -> bool:
    return _kernel() is not None


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two fp32 matrices, or two equally long stacks of them."""
    a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (left, right))
    a, b = (x if x.ndim == 3 else x[None] for x in (a, b))
    (count, rows, depth), columns = a.shape, b.shape[-1]
    if b.shape != (count, depth, columns) or not a.dtype == b.dtype == torch.float32:
        raise ValueError(
            f"cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape}"
        )
    if not a.numel() or not b.numel():
        return left @ right
    out = left.new_empty(*left.shape[:-1], columns)
    shape = (ctypes.c_int64 * 10)(count, rows, columns, depth, *a.stride(), *b.stride())
    if _kernel()(a.data_ptr(), b.data_ptr(), out.data_ptr(), shape, torch.get_num_threads()):
        raise MemoryError
    return out
