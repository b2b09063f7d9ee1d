"""Auxiliary losses, such as a load-balancing loss, on their way from a layer to the gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class AuxLossCollector:
    """Holds the auxiliary losses of a model's forward passes until the next backward pass.

    They are sums over tokens, so their total depends on neither micro-batches nor ranks.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._measuring = False

    @property
    def is_collecting(self) -> bool:
        """Whether the current forward pass belongs to an optimizer step."""
        return self._measuring and torch.is_grad_enabled()

    def _reset_statistics(self) -> None:
        """Forget what a subclass has counted in the last step."""

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Collect the losses and the statistics of one optimizer step."""
        self._reset_statistics()
        self._measuring = True
        try:
            yield
        finally:
            self._measuring = False
            self._losses = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the forward passes inside, such as those that only keep an idle rank in step."""
        before, self._measuring = self._measuring, False
        try:
            yield
        finally:
            self._measuring = before

    def take_loss(self) -> Any:
        """Return and forget the losses since the last call, or 0 if there are none."""
        losses, self._losses = self._losses, []
        return sum(losses)


class _WithAuxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)


def with_aux_loss(hidden: Tensor, loss: Tensor) -> Tensor:
    """Return `hidden`, whose backward pass now also takes the gradient of `loss`.

    A pipeline stage needs this, since only the last one has a loss to add it to.
    """
    return _WithAuxLoss.apply(hidden, loss)
