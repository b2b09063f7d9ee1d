"""Keeps the pages of memory-mapped data from piling up in a process's resident memory.

Linux counts each page that was ever read in the process's RSS, and may map 2 MB to serve a read of
8 bytes. Random reads would therefore grow the RSS and the page tables with the corpus, in every
rank and loader worker. Unmapped pages stay in the page cache, so reading them again needs no disk.
"""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

MAX_RESIDENT_BYTES = 2**24
MIN_MAP_BYTES = 2**20  # smaller files stay mapped
BYTES_PER_MAP = 2**18  # unmapping takes a system call per file, so do it less often for many

_maps: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_resident_before = 0


def register_map(values: np.ndarray) -> None:
    """Let `limit_resident_pages` unmap the pages of `values`, a read-only map of a file."""
    assert not values.flags.writeable and not values.flags.owndata
    if sys.platform == "linux" and values.nbytes >= MIN_MAP_BYTES:
        _maps[id(values)] = values


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def resident_file_bytes() -> int:
    """Return the part of this process's RSS that is backed by files, or 0 if that is unknown."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[2]) * mmap.PAGESIZE
    except OSError:
        return 0


def limit_resident_pages() -> None:
    """Unmap the pages of all registered maps if many have been read since the last time."""
    global _resident_before
    if sys.platform != "linux" or not _maps:
        return
    resident = resident_file_bytes()
    _resident_before = min(_resident_before, resident)  # a forked worker starts with none
    if resident - _resident_before <= MAX_RESIDENT_BYTES + BYTES_PER_MAP * len(_maps):
        return
    for reference in _maps.valuerefs():
        if (values := reference()) is not None:
            start = values.ctypes.data
            offset = start % mmap.PAGESIZE
            _madvise()(start - offset, values.nbytes + offset, mmap.MADV_DONTNEED)
    _resident_before = resident_file_bytes()
