"""Files that exist only in memory, on Linux."""

import ctypes
import os

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def create_memory_file(name: str) -> int:
    """Return the descriptor of a new file without a path, which ends with its last user.

    This calls the C library, because conda builds Python without `os.memfd_create`.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
