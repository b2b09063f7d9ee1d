"""Tunes glibc's memory allocator.

The settings affect the whole process, so the command applies them and the Python API does not.
"""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of mallopt(3)
_MAX_KEPT_BYTES = 2**28
_keeps_freed_memory = False


def _call_glibc(name: str, *values: int) -> bool:
    """Call a glibc function, and return whether it exists and returned a nonzero value."""
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    return bool(function and function(*values))


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks, since page faults on fresh memory slow every matmul."""
    global _keeps_freed_memory
    _keeps_freed_memory = _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**30)
    if not _call_glibc("mallopt", _M_MMAP_THRESHOLD, _MAX_KEPT_BYTES):
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 2**25)  # the maximum in older versions of glibc


def limit_kept_block_size(size: int) -> None:
    """Limit `keep_freed_memory`, if it is active, to blocks smaller than `size` bytes."""
    if _keeps_freed_memory and size < _MAX_KEPT_BYTES:
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, size)


def return_freed_memory() -> None:
    """Return glibc's free pages to the system, since imports and mapped files cannot reuse them."""
    _call_glibc("malloc_trim", 0)
