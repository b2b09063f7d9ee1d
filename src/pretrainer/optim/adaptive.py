"""Adafactor and BERT's form of AdamW, whose namesakes in PyTorch take other steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pretrainer.parallel.shard_spec import ShardSpec


class _Gated(torch.optim.Optimizer):
    """Like PyTorch's fused optimizers, it changes nothing while the tensor `found_inf` is 1."""

    found_inf: Tensor | None = None

    def _update(self, weight: Tensor, grad: Tensor, live: Tensor, group: dict[str, Any]) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    live = weight.new_ones(()) if self.found_inf is None else 1 - self.found_inf
                    self._slot(weight, "step", ()).add_(live)
                    self._update(weight, weight.grad.nan_to_num_(0, 0, 0).mul_(live), live, group)

    def _slot(self, weight: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = weight.new_zeros(shape)
        return self.state[weight][name]

    def _steps(self, weight: Tensor) -> Tensor:
        return self.state[weight]["step"].clamp(min=1)


class BertAdam(_Gated):
    """Adds epsilon before any bias correction, and decays the weights after the step."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        correct_bias: bool,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self.betas, self.eps, self.correct_bias = betas, eps, correct_bias

    def _update(self, weight: Tensor, grad: Tensor, live: Tensor, group: dict[str, Any]) -> None:
        (first, second), rate = self.betas, live * group["lr"]
        mean = self._slot(weight, "exp_avg", weight.shape).lerp_(grad, live * (1 - first))
        square = self._slot(weight, "exp_avg_sq", weight.shape)
        square.lerp_(grad.square(), live * (1 - second))
        steps = self._steps(weight)
        correction = (1 - second**steps).sqrt() / (1 - first**steps) if self.correct_bias else 1
        weight.addcmul_(mean / square.sqrt().add_(self.eps), -rate * correction)
        weight.mul_(1 - rate * group["weight_decay"])


class Adafactor(_Gated):
    """Shazeer and Stern (2018) at the given rate, without momentum, over the last two axes.

    Given their `parts`, the parameters may be shards. Each rank keeps whole rows and columns.
    """

    TINY = 1e-30

    def __init__(
        self, params: Iterable[Any], lr: float, parts: Mapping[Tensor, ShardSpec] | None = None
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self.parts = parts or {}

    def _mean(self, weight: Tensor, name: str, new: Tensor, pull: Tensor) -> Tensor:
        return self._slot(weight, name, new.shape).lerp_(new, pull).clamp(min=self.TINY)

    def _update(self, weight: Tensor, grad: Tensor, live: Tensor, group: dict[str, Any]) -> None:
        pull, square = live * self._steps(weight) ** -0.8, grad.square().add_(self.TINY)
        part = self.parts.get(weight) or ShardSpec.whole(weight.shape)
        if weight.ndim < 2:
            update = grad * self._mean(weight, "squares", square, pull).rsqrt()
        else:
            rows = self._mean(weight, "rows", part.mean(square, -1), pull)
            columns = self._mean(weight, "columns", part.mean(square, -2), pull)
            by_rows = rows.mean(-2, keepdim=True).sqrt() * rows.rsqrt()
            update = grad * part.of(by_rows) * part.of(columns.rsqrt())
        rate = live * group["lr"]
        size = part.mean(update.square()).sqrt().clamp(min=1)
        weight.mul_(1 - rate * group["weight_decay"]).addcmul_(update, -rate / size)
