"""FlexAttention, which compiles the mask and the position biases into a Triton kernel.

Importing PyTorch's module imports Dynamo, so that is put off.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.errors import first_line
from pretrainer.nn.attention_backends.args import QKV, AttentionArgs
from pretrainer.nn.attention_backends.dense import chunked_attention
from pretrainer.nn.masks import KeyRanges, Mask
from pretrainer.nn.positions import PositionBias

TILE = 128  # the kernel skips the tiles of this many queries and keys in which nothing is visible
MAX_RECOMPILES = 64  # of the kernel outside a compiled block

# The calls outside a compiled block that could not be compiled. Activation checkpointing must
# repeat a call on the same backend, so a failure does not change the calls that have succeeded.
failed_calls: set[tuple[Any, ...]] = set()


class FlexMask(NamedTuple):
    block_mask: Any
    ranges: KeyRanges


def _by_tile(values: Tensor, fill: int) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % TILE), value=fill).unflatten(1, (-1, TILE))


def _list_tiles(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of true tiles in each row, and their indices followed by the others'."""
    flags = tiles[:, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


def build_mask(mask: Mask) -> FlexMask:
    """Build the `BlockMask` from the ranges of keys.

    `create_block_mask` would evaluate every pair of a query and a key, and needs to be compiled.
    """
    from torch.nn.attention.flex_attention import BlockMask

    ranges = mask.key_ranges()
    first, stop = (x.expand(mask.batch_size, -1).int().contiguous() for x in ranges[:2])
    prefix = ranges.prefix

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_range = (first[row, query] <= key) & (key < stop[row, query])
        return in_range if prefix is None else in_range & ((key <= query) | prefix[row, key])

    firsts, stops = _by_tile(first, mask.keys), _by_tile(stop, 0)
    starts = torch.arange(0, mask.keys, TILE, device=mask.device)
    ends = starts + TILE
    used = (firsts.amin(2, keepdim=True) < ends) & (starts < stops.amax(2, keepdim=True))
    full = (firsts.amax(2, keepdim=True) <= starts) & (ends <= stops.amin(2, keepdim=True))
    if prefix is not None:
        full = full & ((ends <= starts[:, None]) | _by_tile(prefix, False).all(2)[:, None])
    block_mask = BlockMask.from_kv_blocks(
        *_list_tiles(used & ~full),
        *_list_tiles(full),
        BLOCK_SIZE=TILE,
        mask_mod=visible,
        seq_lengths=(mask.queries, mask.keys),
    )
    return FlexMask(block_mask, ranges)


def _attend(
    qkv: QKV, block_mask: Any, bias: PositionBias | None, scale: float, first_head: int
) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    def add_bias(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert bias is not None
        return score + bias.at(head + first_head, query, key)

    # Prefetching a tile of a bias table for each stage would overflow even an H100's shared memory.
    reads_table = bias is not None and (bias.by_distance is not None or bias.by_offset is not None)
    queries, keys, values = qkv
    return flex_attention(
        queries.type_as(values),
        keys.type_as(values),
        values,
        score_mod=None if bias is None else add_bias,
        block_mask=block_mask,
        scale=scale,
        enable_gqa=queries.shape[1] != keys.shape[1],
        kernel_options={"num_stages": 1} if reads_table else None,
    )


@cache
def _compiled_attend() -> Callable[..., Tensor]:
    """Compile the kernel alone. Its sizes become dynamic once they have been seen to change."""
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as functorch_config

    # With `fullgraph`, Dynamo raises where it would otherwise run the quadratic eager version.
    compiled = torch.compile(_attend, fullgraph=True)
    compiled = dynamo_config.patch(recompile_limit=MAX_RECOMPILES)(compiled)
    # A backward pass that cannot be compiled must fail now, while there is still a way out.
    return functorch_config.patch(force_non_lazy_backward_lowering=True)(compiled)


def flex_attention(qkv: QKV, args: AttentionArgs, scale: float, heads: range) -> Tensor:
    """Attend under the `FlexMask` in `args`, inside or outside a compiled block."""
    inputs = qkv, args.mask.block_mask, args.position_bias, scale, heads.start
    if torch.compiler.is_compiling():
        return _attend(*inputs)
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    call = qkv[0].shape, qkv[1].shape, qkv[2].dtype, torch.is_grad_enabled()
    if call not in failed_calls:
        try:
            return _compiled_attend()(*inputs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            notice(
                f"FlexAttention failed to compile ({first_line(error)}). Using slower attention."
            )
            failed_calls.add(call)
    return chunked_attention(qkv, args._replace(mask=args.mask.ranges), 0.0, scale, heads)
