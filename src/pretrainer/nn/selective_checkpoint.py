"""Selective activation checkpointing: which of a block's results are kept for the backward pass.

It keeps what is small for the time that it takes: attention, the matmuls whose output is no wider
than their input, and what other ranks have sent. It recomputes the norms, the rotations and the
MLP's wide states, which are most of the memory.
"""

import logging
from collections.abc import Sequence
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

# Operators go by name, since some exist only in some versions or once their module is imported.
_ATTENTION = {
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "flex_attention",
    "pretrainer::attend",
    "torch_attn::_varlen_attn",
}
# The position of each matmul's left operand. `pretrainer::matmul` is missing, because its caller
# adds a bias to the result in place, and would add it again.
_MATMULS = {"aten::mm": 0, "aten::addmm": 1, "aten::_scaled_mm": 0, "aten::_scaled_mm_v2": 0}
# An all-gather is sent again, since its result is as large as all of the ranks' inputs together.
_COLLECTIVES = {"_c10d_functional::reduce_scatter_tensor", "_c10d_functional::all_to_all_single"}

# When it compiles any policy, PyTorch warns on every rank against in-place operators.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(
    lambda record: "context_fn is passed" not in str(record.msg)
)


def _draws_dropout(op: Any, args: Sequence[Any]) -> bool:
    """Return whether an attention operator advances the random number generator.

    The recomputation must then run it too, or the dropout after it would draw other masks.
    """
    if not op.name().startswith("aten::"):  # the C kernel is given its seed
        return False
    names = (argument.name for argument in op._schema.arguments)
    return bool(dict(zip(names, args, strict=False)).get("dropout_p"))


def _keeps_matmul(left: Any, right: Any) -> bool:
    # A row-parallel layer's result is a partial sum, of which the reduce-scatter keeps a slice.
    if any(placement.is_shard(1) for placement in getattr(left, "placements", ())):
        return False
    return right.shape[1] <= right.shape[0]


def _policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = op.name()
    if name in _ATTENTION:
        keep = not _draws_dropout(op, args)
    elif name in _MATMULS:
        keep = _keeps_matmul(args[_MATMULS[name]], args[_MATMULS[name] + 1])
    else:
        keep = name in _COLLECTIVES
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def selective_contexts() -> tuple[Any, Any]:
    """Return the contexts of the forward pass and the recomputation, for `checkpoint`."""
    return create_selective_checkpoint_contexts(_policy)
