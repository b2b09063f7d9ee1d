"""Sums a step's gradients over the data-parallel ranks, during the step's last backward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.parallel.shared_memory import SharedMemoryGroup


class GradientSync:
    """What the training step tells DDP or FSDP. This base class serves a single replica."""

    def start_step(self) -> None:
        """Prepare for the first forward pass of an optimizer step."""

    def before_backward(
        self, loss: Tensor, last: bool | None, modules: Iterable[nn.Module] | None = None
    ) -> Tensor:
        """Return the tensor to call `backward` on.

        `last` says whether this is the step's last backward pass, and is None if that is unknown.
        A pipeline stage names the `modules` that the pass goes through.
        """
        return loss

    def finish_step(self) -> None:
        """Reduce whatever the backward passes have left."""

    def reshard(self) -> None:
        """Free all-gathered weights, which would be stale once their shards change."""


class _Parameters(nn.Module):
    """Shows DDP the model's parameters, and passes a loss through.

    DDP then needs a call before a backward pass, not around each forward pass. So an objective may
    call the model in any way and any number of times.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def _sum_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum instead of averaging, since the loss is divided by the global count already."""
    gradients = bucket.buffer()

    def when_summed(future: torch.futures.Future[Any]) -> Tensor:
        future.value()  # raises if the all-reduce has failed
        return gradients

    work: Any = dist.all_reduce(gradients, group=group, async_op=True)
    return work.get_future().then(when_summed)


class _SharedMemoryHook:
    """Sums all buckets once the last is full, so that the ranks wait for each other only once."""

    def __init__(self, shared: SharedMemoryGroup) -> None:
        self._shared = shared
        self._pending: list[tuple[Tensor, torch.futures.Future[Tensor]]] = []

    def sum_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        result: torch.futures.Future[Tensor] = torch.futures.Future()
        self._pending.append((bucket.buffer(), result))
        while bucket.is_last() and self._pending:
            gradients, future = self._pending.pop()
            self._shared.all_reduce_(gradients)
            future.set_result(gradients)
        return result


class DdpSync(GradientSync):
    """All-reduces each bucket of gradients as soon as the last backward pass has filled it."""

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup, shared: SharedMemoryGroup | None
    ) -> None:
        self._parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self._group = group
        self._shared = shared
        self._ddp: Any = None
        self._reduced = False
        # It gets a gradient outside the last backward pass. DDP then always finds an unused
        # parameter there, or else each rank would print a warning about the search for them.
        self._placeholder = nn.Parameter(self._parameters[0].new_zeros(()))

    def _build_ddp(self) -> nn.Module:
        # `find_unused_parameters` also stops DDP from regrouping its buckets after the first step,
        # which would make the first step of a resumed run add in another order.
        ddp = nn.parallel.DistributedDataParallel(
            _Parameters([*self._parameters, self._placeholder]),
            process_group=self._group,
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        if self._shared:
            ddp.register_comm_hook(_SharedMemoryHook(self._shared), _SharedMemoryHook.sum_bucket)
        else:
            ddp.register_comm_hook(self._group, _sum_bucket)
        return ddp

    def start_step(self) -> None:
        if self._ddp is None:  # only now, so that DDP does not count the trial step's gradients
            self._ddp = self._build_ddp()
        self._reduced = False
        (self._placeholder * 0).backward()

    def before_backward(
        self, loss: Tensor, last: bool | None, modules: Iterable[nn.Module] | None = None
    ) -> Tensor:
        if not last:
            return loss
        self._reduced = True
        return self._ddp(loss)

    def finish_step(self) -> None:
        if not self._reduced:  # DDP reduces only in a backward pass, so run one that adds nothing
            self.before_backward(self._placeholder * 0, last=True).backward()


class FsdpSync(GradientSync):
    """Decides when FSDP's units all-gather their weights and reduce their gradients.

    The root unit always does both once per step. Its weights and gradients are whole at the peak
    of memory anyway. The replicas of HSDP always all-reduce once per step.
    """

    def __init__(self, root: Any, blocks: Sequence[Any], vocabulary_units: Sequence[Any]) -> None:
        self.before_step: list[Callable[[], None]] = []  # called before a step's first all-gather
        self._root = root
        self._units = [*blocks, *vocabulary_units, root]
        self._never_gathered = list(vocabulary_units)
        self._keep_gathered = False
        self._defer_reduce = False
        self._reduced = False

    def configure(self, keep_gathered: bool, defer_reduce: bool) -> None:
        """Apply `parallel.keep_gathered` and `parallel.defer_reduce`."""
        self._keep_gathered = keep_gathered
        self._defer_reduce = defer_reduce
        for unit in self._units[:-1]:
            unit.set_reshard_after_forward(not keep_gathered, recurse=False)

    def _set_last(self, units: Iterable[Any], last: bool) -> None:
        for unit in units:
            is_root = unit is self._root
            defers = is_root or self._defer_reduce
            keeps = is_root or self._keep_gathered
            unit.set_requires_gradient_sync(last or not defers, recurse=False)
            unit.set_requires_all_reduce(last, recurse=False)
            unit.set_reshard_after_backward(last or not keeps, recurse=False)

    def start_step(self) -> None:
        self._reduced = False
        self._set_last(self._units, False)
        for hook in self.before_step:
            hook()

    def before_backward(
        self, loss: Tensor, last: bool | None, modules: Iterable[nn.Module] | None = None
    ) -> Tensor:
        # FSDP cannot defer for a unit that was never all-gathered, such as a head that is not used.
        while self._defer_reduce and self._never_gathered:
            self._never_gathered.pop().unshard()
        if last is not False:  # reducing more often than necessary changes only the rounding
            units = self._units if modules is None else [x for x in modules if x in self._units]
            self._set_last(units, True)
            self._reduced = True
        return loss

    def finish_step(self) -> None:
        assert self._reduced, "the step's last backward pass was never announced"

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
