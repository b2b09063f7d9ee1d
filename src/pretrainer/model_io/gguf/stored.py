"""Reads rows of the tensors in a checkpoint or a model folder, without mapping their files."""

from math import prod

import numpy as np

from pretrainer.checkpoint import store
from pretrainer.checkpoint.shard_index import ShardIndex, read_exactly
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile
from pretrainer.model_io.gguf.arrays import LazyArray
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.weight_reader import FolderWeights, read_pickled_bytes
from pretrainer.parallel.comm import SINGLE_PROCESS

# By their names in safetensors. NumPy has no bfloat16, so its bits are read as integers.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def _to_fp32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:  # a bfloat16 is the upper half of a float32
        return np.left_shift(values, 16, dtype=np.uint32, order="C").view(np.float32)
    return np.ascontiguousarray(values, np.float32)


class StoredArrays:
    """A model's tensors under the names that they are stored with, in any sharding.

    Safetensors files are read by rows. A tensor in a pickle, or one that is to be transposed, is
    read whole, and kept until another one is.
    """

    def __init__(self, source: PretrainedSource) -> None:
        self._place = source.name
        self._pickled = {}
        if store.is_checkpoint(source.folder):
            self._paths = store.tensor_files(source.folder, store.WEIGHTS)
        else:
            folder = FolderWeights(source.folder, source.name)
            self._paths, self._pickled = folder.safetensors_files, folder.pickled_views()
        self._index = ShardIndex(self._paths, SINGLE_PROCESS)
        self.shapes = dict(self._index.shapes)
        self._dtypes = dict(self._index.dtypes)
        for name, (view, _) in self._pickled.items():
            self.shapes[name], self._dtypes[name] = view.shape, view.dtype.stored_as
        self._kept: dict[str, np.ndarray] = {}
        self._kept_matrix: tuple[tuple[str, int] | None, np.ndarray] = None, np.empty(0)

    def array(self, name: str, transposed: bool = False) -> LazyArray:
        if self._dtypes[name] not in _DTYPES:
            raise UserError(
                f"{self._place}: {name} has the dtype {self._dtypes[name]}. Use a model with "
                "weights in fp32, bf16 or fp16."
            )

        def read(rows: range) -> np.ndarray:
            if not transposed and name not in self._pickled:
                return _to_fp32(self._read_shards(name, rows))
            values = self._whole(name).T if transposed else self._whole(name)
            return _to_fp32(values[rows.start : rows.stop])

        shape = self.shapes[name]
        return LazyArray(shape[::-1] if transposed else shape, read)

    def matrix(self, name: str, index: int, rows: slice) -> LazyArray:
        """Return some rows of one matrix of a 3-D tensor. That matrix is read whole, and kept."""
        stack = self.array(name)

        def read(wanted: range) -> np.ndarray:
            if self._kept_matrix[0] != (name, index):
                self._kept_matrix = (name, index), stack.read(range(index, index + 1))[0]
            return self._kept_matrix[1][rows][wanted.start : wanted.stop]

        return LazyArray((rows.stop - rows.start, stack.shape[2]), read)

    def _whole(self, name: str) -> np.ndarray:
        if name not in self._kept:
            self._kept.clear()
            if name in self._pickled:
                view, place = self._pickled[name]
                values = np.empty(view.shape, _DTYPES[self._dtypes[name]])
                read_pickled_bytes(view, values.data.cast("B"), place)
            else:
                values = self._read_shards(name, range(self.shapes[name][0]))
            self._kept[name] = values
        return self._kept[name]

    def _read_shards(self, name: str, rows: range) -> np.ndarray:
        shape, dtype = (len(rows), *self.shapes[name][1:]), np.dtype(_DTYPES[self._dtypes[name]])
        values = np.empty(shape, dtype)
        num_found = 0
        for file, start, (held, *columns) in self._index.find(name, (rows, *map(range, shape[1:]))):
            first, stop = max(rows.start, held.start), min(rows.stop, held.stop)
            place = [slice(axis.start, axis.stop) for axis in columns]
            target = values[first - rows.start : stop - rows.start, *place]
            buffer = target if target.flags.c_contiguous else np.empty(target.shape, dtype)
            start += (first - held.start) * prod(target.shape[1:]) * dtype.itemsize
            read_exactly(self._paths[file], start, buffer.data.cast("B"))
            if buffer is not target:
                target[...] = buffer
            num_found += target.size
        if num_found != values.size:
            raise DamagedFile(
                f"{self._place} does not hold each value of {name} exactly once. Restore its files."
            )
        return values
