"""Process-wide memory settings, which a command may make and a library may not."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT = 2**28
_keeping = False


def _glibc(name: str, *values: int) -> bool:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    return bool(function and function(*values))


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, since page faults on fresh ones slow every matrix product."""
    global _keeping
    _keeping = _glibc("mallopt", _TRIM_THRESHOLD, 2**30)
    if not _glibc("mallopt", _MMAP_THRESHOLD, _LARGEST_KEPT):
        _glibc("mallopt", _MMAP_THRESHOLD, 2**25)  # the most that older versions take


def keep_only_below(size: int) -> None:
    """Limit `keep_freed_memory`, if it is in force, to blocks of under `size` bytes."""
    if _keeping and size < _LARGEST_KEPT:
        _glibc("mallopt", _MMAP_THRESHOLD, size)


def return_freed_memory() -> None:
    """Hand glibc's free pages back, since imports and mapped files cannot reuse them."""
    _glibc("malloc_trim", 0)
