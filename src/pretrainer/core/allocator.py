"""Process-wide memory settings, which a command may make and a library may not."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, since page faults on fresh ones slow every matrix product."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_TRIM_THRESHOLD, 2**30)
        if not mallopt(_MMAP_THRESHOLD, 2**28):
            mallopt(_MMAP_THRESHOLD, 2**25)  # the most that older versions take
