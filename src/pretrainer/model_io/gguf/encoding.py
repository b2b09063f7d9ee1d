"""Converts blocks of fp32 rows to the bytes of a tensor type, on several threads."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from pretrainer.core.errors import UserError
from pretrainer.core.processes import usable_cores
from pretrainer.model_io.gguf.arrays import LazyArray

MAX_F16 = float(np.finfo(np.float16).max)
MAX_THREADS = 4  # with more, reading and writing take longer than converting
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def _quantize_q8_0(values: np.ndarray) -> np.ndarray:
    """Return the same bytes as `gguf.quantize` does, several times sooner."""
    # NumPy is slow along a short last axis, so each block of 32 values becomes a column.
    columns = values.reshape(-1, 32).T.copy()
    scales = np.maximum(np.abs(columns.max(0)), np.abs(columns.min(0))) / 127
    columns *= np.divide(1, scales, out=np.zeros_like(scales), where=scales > 1e-30)
    columns += np.copysign(_ALMOST_HALF, columns)  # the cast then rounds halves away from zero
    blocks = np.empty(len(scales), _Q8_0_BLOCK)
    blocks["scale"], blocks["values"] = scales, columns.astype(np.int8).T
    return blocks.view(np.uint8)


def encode(name: str, values: np.ndarray, kind: TensorType) -> np.ndarray:
    """Convert rows of the tensor `name` to a tensor type, and raise if it cannot hold them."""
    largest = np.maximum(values.max(), -values.min())
    if not np.isfinite(largest):
        raise UserError(f"{name} has values that are not finite. Export an earlier checkpoint.")
    # The quantized types store their scales in f16.
    if largest > MAX_F16 and kind not in (TensorType.F32, TensorType.BF16):
        raise UserError(
            f"{name} has a value of {largest:.3g}, which is too large for {kind.name.lower()}. "
            "Use --quantize bf16."
        )
    if kind == TensorType.Q8_0:
        return _quantize_q8_0(values)
    return np.ascontiguousarray(gguf.quantize(values, kind))


def encoded_blocks(
    tensors: Mapping[str, LazyArray], kinds: Mapping[str, TensorType]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the tensors' bytes in order, in blocks, each with the name of its tensor.

    Only the calling thread reads. It stays a few blocks ahead, so that memory use is constant.
    """
    threads = min(MAX_THREADS, usable_cores())
    pending: deque[tuple[str, Future[np.ndarray]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for name, array in tensors.items():
            for rows in array.blocks():
                pending.append((name, pool.submit(encode, name, array.read(rows), kinds[name])))
                if len(pending) > 2 * threads:
                    oldest, block = pending.popleft()
                    yield oldest, block.result()
        for name, block in pending:
            yield name, block.result()
