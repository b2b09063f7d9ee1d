"""The files through which one step's tasks pass arrays to the next step's tasks.

A task writes a single file, with a section for each reader. The file starts with the sections'
offsets. These also go to the driver, which tells each reader which bytes to fetch. So the number of
files grows only with the number of tasks, and an empty section costs no request.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.engine.task_files import output_file

_PREFETCH_BYTES = 2**24


def damaged(path: Path) -> DamagedFile:
    return DamagedFile(f"{path} is missing or damaged. Delete the output folder, and run again.")


def read_into(array: np.ndarray, path: Path, start: int) -> None:
    """Fill `array` from the file's byte `start` onwards."""
    buffer = array.view(np.uint8).data
    for offset in range(0, len(buffer), storage.MAX_REQUEST_BYTES):
        part = buffer[offset : offset + storage.MAX_REQUEST_BYTES]
        if storage.read_into(part, path, start + offset) != len(part):
            raise damaged(path)


def task_file(folder: Path, task: int) -> Path:
    return folder / f"{task:05}.bin"


def write_sections(path: Path, count: int, sections: Iterable[np.ndarray]) -> np.ndarray:
    """Write `count` arrays, one at a time, and return their `count + 1` offsets in bytes."""
    offsets = np.full(count + 1, 8 * (count + 1), "<i8")
    with output_file(path) as local, local.open("wb") as file:
        file.seek(offsets[0])
        for index, section in zip(range(count), sections, strict=True):
            file.write(np.ascontiguousarray(section).view(np.uint8).data)
            offsets[index + 1] = offsets[index] + section.nbytes
        file.seek(0)
        file.write(offsets.tobytes())
    return offsets


def stored_offsets(path: Path, count: int) -> np.ndarray | None:
    """Return the offsets of a file of `count` sections, or None if it has not been written."""
    size = storage.file_size(path)
    if size is None:
        return None
    offsets = np.empty(count + 1, "<i8")
    read_into(offsets, path, 0)
    if offsets[0] != offsets.nbytes or offsets[-1] != size:
        raise damaged(path)
    return offsets


class Inbox(NamedTuple):
    """One section of each file of a step."""

    folder: Path
    spans: np.ndarray  # for each of the step's tasks, the section's first byte and its end

    def read(self, task: int, dtype: DTypeLike) -> np.ndarray:
        """Return the section that `task` wrote."""
        start, stop = self.spans[task].tolist()
        section = np.empty((stop - start) // np.dtype(dtype).itemsize, dtype)
        if len(section):
            read_into(section, task_file(self.folder, task), start)
        return section

    def read_all(self, dtype: DTypeLike) -> Iterator[np.ndarray]:
        """Yield every task's section in order. An object store is asked for several at once."""
        if not storage.is_remote(self.folder):
            yield from (self.read(task, dtype) for task in range(len(self.spans)))
            return
        groups = np.cumsum(self.spans[:, 1] - self.spans[:, 0]) // _PREFETCH_BYTES
        for tasks in np.split(np.arange(len(groups)), np.flatnonzero(np.diff(groups)) + 1):
            yield from storage.in_parallel(lambda task: self.read(task, dtype), tasks.tolist())


class StepFiles(NamedTuple):
    """The files of a finished step."""

    folder: Path
    offsets: np.ndarray  # a row for each task

    def inbox(self, section: int) -> Inbox:
        return Inbox(self.folder, self.offsets[:, section : section + 2])
