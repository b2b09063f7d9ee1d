"""Auxiliary losses, such as a load-balancing loss, on their way from a block to the gradient."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

Backward = Callable[[Tensor], None]


class AuxLoss(NamedTuple):
    """One layer's auxiliary loss. As a sum over tokens, it depends on no micro-batch or rank."""

    loss_sum: Tensor
    num_tokens: Tensor
    coefficient: float  # its weight in the training loss


class AuxLossCollector:
    """Holds the auxiliary losses of a model's forward passes until the next backward pass.

    The stack adds what its blocks *return*, so activation checkpointing counts nothing twice.
    Outside `added_to`, and without gradients, the losses are dropped.
    """

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}  # [loss sum, tokens] of the last step, over all layers
        self._pending: list[Tensor] = []
        self._collecting = False

    def add(self, losses: Mapping[str, AuxLoss]) -> None:
        if not self._collecting or not torch.is_grad_enabled():
            return
        for name, loss in losses.items():
            self._pending.append(loss.coefficient * loss.loss_sum)
            sums = torch.stack([loss.loss_sum.detach().float(), loss.num_tokens.float()])
            self.totals[name] = sums + self.totals.get(name, 0.0)

    @contextmanager
    def added_to(self, backward: Backward, step_tokens: int) -> Iterator[Backward]:
        """Collect for one optimizer step, and yield a `backward` that adds the pending losses.

        They are divided by `step_tokens`, the number of tokens in the step on all ranks.
        """

        def backward_with_aux(loss: Tensor) -> None:
            pending, self._pending = self._pending, []
            backward(loss + torch.stack(pending).sum() / step_tokens if pending else loss)

        self.totals = {}
        self._collecting = True
        try:
            yield backward_with_aux
        finally:
            self._collecting = False
            self._pending = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the forward passes inside, such as those that only keep an idle rank in step."""
        was_collecting, self._collecting = self._collecting, False
        try:
            yield
        finally:
            self._collecting = was_collecting
