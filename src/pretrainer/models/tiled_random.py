"""Draws any part of a random weight, with the values that the part has in the whole weight.

A large weight is cut into tiles that each have their own seed, so a rank draws only the tiles that
its shard overlaps. The values come from a CPU generator, and depend on neither device nor mesh.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pretrainer.core.seeds import derive_seed
from pretrainer.parallel.shard_spec import Slices, slices, volume

MAX_UNTILED_VALUES = 2**20  # a weight up to this size is drawn whole
# A tile of a wide matrix has 8 rows, since 512 ranks leave each only 16 rows of a hidden size of
# 8,192. It spans only some columns, since tensor parallelism splits those.
TILE_COLUMNS = 1024
TILE_VALUES = 8192  # with fewer, seeding would take longer than drawing

# Fills a tensor in place, when it is called as `fill(tensor, generator=generator)`.
Fill = Callable[..., Tensor]


def is_tiled(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape) > MAX_UNTILED_VALUES


def _tile_shape(shape: Sequence[int]) -> tuple[int, ...]:
    row = (min(shape[1], TILE_COLUMNS), *shape[2:])
    return max(1, TILE_VALUES // math.prod(row)), *row


def _overlaps(span: range, tile_length: int) -> list[tuple[int, slice, slice]]:
    """List each tile that `span` overlaps on one axis, with the overlap's place in each of them."""
    overlaps = []
    for index in range(span.start // tile_length, -(-span.stop // tile_length)):
        origin = index * tile_length
        start, stop = max(span.start, origin), min(span.stop, origin + tile_length)
        in_tile = slice(start - origin, stop - origin)
        overlaps.append((index, in_tile, slice(start - span.start, stop - span.start)))
    return overlaps


def draw(fill: Fill, seed: int, shape: Sequence[int], box: Slices) -> Tensor:
    """Return the part `box` of a random fp32 tensor of `shape`."""
    values = torch.empty(tuple(map(len, box)))
    if not volume(box) or type(values) is not Tensor:  # a fake tensor has no values
        return values
    generator = torch.Generator()
    if not is_tiled(shape):
        return fill(torch.empty(shape), generator=generator.manual_seed(seed))[slices(box)]
    tile = torch.empty(_tile_shape(shape))
    other_axes = slices(box[2:])
    tiles = itertools.product(_overlaps(box[0], tile.shape[0]), _overlaps(box[1], tile.shape[1]))
    for (row, tile_rows, box_rows), (column, tile_columns, box_columns) in tiles:
        fill(tile, generator=generator.manual_seed(derive_seed(seed, row, column)))
        values[box_rows, box_columns] = tile[tile_rows, tile_columns, *other_axes]
    return values
