"""A fake process group whose collectives return plausible values, at about the cost of a copy.

PyTorch's fake group leaves most results uninitialised. Zeros would make the GPU draw less power and
run faster than it really does, and NaN would make the optimizer skip its work.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from qualification.workloads import INIT_STD

FEW_STEPS = {"warmup_steps": 1, "timed_steps": 2}  # for a large model, whose steps take seconds
SIGN_BIT = 0x80
_operators = torch.library.Library("_c10d_functional", "IMPL")  # it must outlive its kernels' use


class _LocalCollective:
    """The interface of FSDP's custom collectives, with its usual allocation."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _RandomAllGather(_LocalCollective):
    """Returns random weights.

    The fake group would repeat this rank's shard, and gradients grow with every layer of a model
    whose matrices have repeated rows.
    """

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if output_tensor.is_floating_point() and output_tensor.itemsize > 1:
            output_tensor.normal_(std=INIT_STD)
            return
        # Float8 weights and bf16 norms travel together as bytes. Flipping a byte's top bit changes
        # a sign or the last bit of an exponent, so every value stays in its range.
        own = input_tensor.view(torch.uint8).clone()
        shards = output_tensor.view(torch.uint8).view(-1, len(own))
        shards.random_(2).mul_(SIGN_BIT).bitwise_xor_(own)


class _OwnReduceScatter(_LocalCollective):
    """Returns this rank's own gradient."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        output_tensor.copy_(input_tensor[: len(output_tensor)])


def _own_slice(whole: Tensor, operation: str, ranks: int, group: Any) -> Tensor:
    return whole[: len(whole) // ranks].clone(memory_format=torch.contiguous_format)


def _own_parts(parts: Tensor, *_: Any) -> Tensor:
    return parts.clone(memory_format=torch.contiguous_format)


def _all_to_all_single(output: Tensor, input: Tensor, group: dist.ProcessGroup) -> None:
    """Use the functional operator, as Dynamo does in a compiled block."""
    output.copy_(functional.all_to_all_single(input, None, None, group))


def start(device: str, ranks: int) -> None:
    """Make this process rank 0 of `ranks`, for the rest of its life."""
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    _operators.impl("reduce_scatter_tensor", _own_slice, device.upper())
    _operators.impl("all_to_all_single", _own_parts, device.upper())
    dist.all_to_all_single = _all_to_all_single


def fill_fsdp_collectives(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_RandomAllGather())
            module.set_custom_reduce_scatter(_OwnReduceScatter())
