"""Adafactor and BERT's variant of AdamW. PyTorch's optimizers of these names differ from them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pretrainer.parallel.shard_spec import ShardSpec


class SkippableOptimizer(torch.optim.Optimizer):
    """The base of optimizers that change nothing while the tensor `found_inf` is 1.

    PyTorch's fused optimizers do the same. The host never has to read that tensor.
    """

    found_inf: Tensor | None = None

    def _update(self, weight: Tensor, grad: Tensor, enabled: Tensor, group: dict[str, Any]) -> None:
        """Update one weight. `enabled` is 1, or 0 if the step is being skipped."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    enabled = weight.new_ones(()) if self.found_inf is None else 1 - self.found_inf
                    self._state_tensor(weight, "step", ()).add_(enabled)
                    grad = weight.grad.nan_to_num_(0, 0, 0).mul_(enabled)
                    self._update(weight, grad, enabled, group)

    def _state_tensor(self, weight: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = weight.new_zeros(shape)
        return self.state[weight][name]

    def _steps(self, weight: Tensor) -> Tensor:
        return self.state[weight]["step"].clamp(min=1)


class BertAdam(SkippableOptimizer):
    """BERT's AdamW, which adds epsilon before any bias correction and decays after the update."""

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

    def _update(self, weight: Tensor, grad: Tensor, enabled: Tensor, group: dict[str, Any]) -> None:
        beta1, beta2 = self.betas
        lr = enabled * group["lr"]
        mean = self._state_tensor(weight, "exp_avg", weight.shape).lerp_(
            grad, enabled * (1 - beta1)
        )
        square = self._state_tensor(weight, "exp_avg_sq", weight.shape)
        square.lerp_(grad.square(), enabled * (1 - beta2))
        steps = self._steps(weight)
        correction = (1 - beta2**steps).sqrt() / (1 - beta1**steps) if self.correct_bias else 1
        weight.addcmul_(mean / square.sqrt().add_(self.eps), -lr * correction)
        weight.mul_(1 - lr * group["weight_decay"])


class Adafactor(SkippableOptimizer):
    """Adafactor (Shazeer and Stern, 2018), with an explicit learning rate and no momentum.

    The second moment is factored over the last two axes. With `shard_specs`, the parameters may be
    shards, but each rank keeps the whole row and column statistics.
    """

    TINY = 1e-30

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        shard_specs: Mapping[Tensor, ShardSpec] | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self.shard_specs = shard_specs or {}

    def _running_mean(
        self, weight: Tensor, name: str, new: Tensor, one_minus_beta2: Tensor
    ) -> Tensor:
        return (
            self._state_tensor(weight, name, new.shape)
            .lerp_(new, one_minus_beta2)
            .clamp(min=self.TINY)
        )

    def _update(self, weight: Tensor, grad: Tensor, enabled: Tensor, group: dict[str, Any]) -> None:
        one_minus_beta2 = enabled * self._steps(weight) ** -0.8
        square = grad.square().add_(self.TINY)
        spec = self.shard_specs.get(weight) or ShardSpec.whole(weight.shape)
        if weight.ndim < 2:
            update = grad * self._running_mean(weight, "squares", square, one_minus_beta2).rsqrt()
        else:
            rows = self._running_mean(weight, "rows", spec.mean(square, -1), one_minus_beta2)
            columns = self._running_mean(weight, "columns", spec.mean(square, -2), one_minus_beta2)
            by_rows = rows.mean(-2, keepdim=True).sqrt() * rows.rsqrt()
            update = grad * spec.slice_of(by_rows) * spec.slice_of(columns.rsqrt())
        lr = enabled * group["lr"]
        rms = spec.mean(update.square()).sqrt().clamp(min=1)
        weight.mul_(1 - lr * group["weight_decay"]).addcmul_(update, -lr / rms)
