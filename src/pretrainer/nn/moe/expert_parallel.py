"""Expert parallelism: tokens travel to the ranks that hold their experts, and back again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrainer.nn.moe.grouping import dispatch, group_by_expert


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and receives `received[r]` rows from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.reverse), None, None, None


def exchange_counts(
    rows: Tensor, ends: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, list[int], list[int]]:
    """Tell each rank how many of `rows` it gets for each of its experts.

    Return the (ranks, local experts) counts that come here, and the rows that are sent to and
    received from each rank. The host has to wait for those.
    """
    sent = ends.diff(prepend=rows.new_zeros(1, dtype=torch.int64)).view(group.size(), -1)
    received = sent.clone()
    dist.all_to_all_single(received, sent, group=group)
    sent_sizes, received_sizes = torch.stack([sent, received]).sum(2).tolist()
    return received, sent_sizes, received_sizes


def run_on_owners(
    rows: Tensor,
    ends: Tensor,
    local_experts: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup,
) -> Tensor:
    """Return the outputs for `rows`, which are grouped by expert without padding.

    Each rank of `group` holds an equal, consecutive share of the experts. A rank whose experts get
    no token still runs them, on no rows, so that it takes part in the backward pass.
    """
    counts, sent, received = exchange_counts(rows, ends, group)
    arrived = _AllToAll.apply(rows, sent, received, group)
    num_ranks, num_local = counts.shape
    experts = torch.arange(num_local, device=rows.device).repeat(num_ranks)
    choices = experts.repeat_interleave(counts.flatten(), output_size=len(arrived))
    grouping = group_by_expert(choices[:, None], num_local)
    outputs = local_experts(dispatch(arrived, grouping), grouping.ends)
    return _AllToAll.apply(outputs.index_select(0, grouping.rows[:, 0]), received, sent, group)
