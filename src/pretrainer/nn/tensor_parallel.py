"""Tensor parallelism with sequence parallelism (Korthikanti et al., 2022), on PyTorch's DTensor.

Between its modules, a block holds a slice of the sequence. An attention or feed-forward module
all-gathers the sequence, computes some heads or some MLP units, and reduce-scatters its output.

A module opts in by naming its linear layers in `column_parallel` and `row_parallel`. Its input
must go only into the column-parallel layers. A feed-forward module that names none runs unsplit on
the rank's slice of the sequence.
"""

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from pretrainer.core.errors import UserError
from pretrainer.nn.linear import matmul_dtype


def _gather_input(mesh: DeviceMesh, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """All-gather the sequence once for all of a module's column-parallel layers."""
    hidden, *others = inputs
    hidden = hidden.to(matmul_dtype(hidden))  # as autocast would, which halves what is sent
    sharded = DTensor.from_local(hidden, mesh, [Shard(1)], run_check=False)
    return sharded.redistribute(placements=[Replicate()]), *others


def _split_module(module: Any, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {}
    for name in module.column_parallel:
        if getattr(module, name) is not None:
            plan[name] = ColwiseParallel()
    for name in module.row_parallel:
        plan[name] = RowwiseParallel(output_layouts=Shard(1))
    # The weights are on the meta device, so there is nothing to scatter from a source rank.
    parallelize_module(module, mesh, plan, src_data_rank=None)
    module.register_forward_pre_hook(partial(_gather_input, mesh))


def require_splittable(attention: nn.Module, key: str) -> None:
    """Raise unless an attention module says how its heads can be divided among ranks."""
    if not hasattr(attention, "column_parallel"):
        raise UserError(
            f"parallel.{key}: {type(attention).__name__} does not support {key} parallelism. "
            f"Remove parallel.{key}."
        )


def split_block(block: Any, mesh: DeviceMesh) -> None:
    """Apply tensor parallelism to a block whose parameters are on the meta device."""
    require_splittable(block.attention, "tensor")
    _split_module(block.attention, mesh)
    if hasattr(block.ffn, "column_parallel"):
        _split_module(block.ffn, mesh)
