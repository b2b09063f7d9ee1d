"""Optimizers and learning-rate schedulers with TencentPretrain's names and signatures."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers.optimization import Adafactor  # TencentPretrain's is a copy of this class

from pretrainer.optim.adaptive import BertAdam
from pretrainer.optim.schedules import SCHEDULES, ScheduleState

Optimizer = torch.optim.Optimizer


class AdamW(BertAdam):
    """Pretrainer's `BertAdam`, with the constructor and parameter groups of TencentPretrain's."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        if min(lr, eps, *betas) < 0 or max(betas) >= 1:
            raise ValueError("lr and eps must not be negative, and each beta must lie in [0, 1).")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        Optimizer.__init__(self, params, defaults | {"correct_bias": correct_bias})

    def _update(self, weight: Tensor, grad: Tensor, live: Tensor, group: dict[str, Any]) -> None:
        self.betas = group["betas"]
        self.eps = group["eps"]
        self.correct_bias = group["correct_bias"]
        super()._update(weight, grad, live, group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        super().step()
        return loss


def _scheduler(
    optimizer: Optimizer,
    name: str,
    warmup_steps: float,
    steps: int,
    last_epoch: int,
    final: float | None = None,
    initial: float = 0.0,
    **options: float,
) -> LambdaLR:
    """Wrap Pretrainer's schedule `name` in a `LambdaLR`.

    `initial` and `final` are multipliers of the peak learning rate. The warm-up starts at
    `initial`. If `final` is given, it applies after the last step.
    """
    optim: Any = SimpleNamespace(
        **{"warmup": warmup_steps / max(steps, 1), "lr_floor": 0.0} | options
    )
    last_step = steps - 1 if name == "cosine_with_restarts" else steps

    def multiplier(step: int) -> float:
        if step < warmup_steps:
            return initial + (1 - initial) * step / warmup_steps
        if final is not None and step > last_step:
            return final
        return max(0.0, SCHEDULES[name](ScheduleState(step, max(steps, 1), optim)))

    return LambdaLR(optimizer, multiplier, last_epoch)


def get_constant_schedule(optimizer: Optimizer, last_epoch: int = -1) -> LambdaLR:
    return _scheduler(optimizer, "constant", 0, 1, last_epoch)


def get_constant_schedule_with_warmup(
    optimizer: Optimizer, num_warmup_steps: float, last_epoch: int = -1
) -> LambdaLR:
    return _scheduler(optimizer, "constant_with_warmup", num_warmup_steps, 1, last_epoch)


def get_linear_schedule_with_warmup(
    optimizer: Optimizer, num_warmup_steps: float, num_training_steps: int, last_epoch: int = -1
) -> LambdaLR:
    return _scheduler(optimizer, "linear", num_warmup_steps, num_training_steps, last_epoch)


def get_cosine_schedule_with_warmup(
    optimizer: Optimizer,
    num_warmup_steps: float,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaLR:
    return _scheduler(
        optimizer, "cosine", num_warmup_steps, num_training_steps, last_epoch, cycles=num_cycles
    )


def get_cosine_with_hard_restarts_schedule_with_warmup(
    optimizer: Optimizer,
    num_warmup_steps: float,
    num_training_steps: int,
    num_cycles: int = 1,
    last_epoch: int = -1,
) -> LambdaLR:
    steps = num_warmup_steps, num_training_steps
    return _scheduler(optimizer, "cosine_with_restarts", *steps, last_epoch, 0.0, cycles=num_cycles)


def get_polynomial_decay_schedule_with_warmup(
    optimizer: Optimizer,
    num_warmup_steps: float,
    num_training_steps: int,
    lr_end: float = 1e-7,
    power: float = 1.0,
    last_epoch: int = -1,
) -> LambdaLR:
    floor = lr_end / optimizer.defaults["lr"]
    steps = num_warmup_steps, num_training_steps
    return _scheduler(
        optimizer, "polynomial", *steps, last_epoch, floor, lr_floor=floor, power=power
    )


def get_inverse_square_root_schedule_with_warmup(
    optimizer: Optimizer,
    num_warmup_steps: float,
    num_training_steps: int,
    warmup_init_lr: float = 0.0,
    last_epoch: int = -1,
) -> LambdaLR:
    peak = optimizer.defaults["lr"]
    steps = num_warmup_steps, num_training_steps
    return _scheduler(
        optimizer, "inverse_sqrt", *steps, last_epoch, 1e-7 / peak, warmup_init_lr / peak
    )


def get_tri_stage_schedule(
    optimizer: Optimizer,
    num_warmup_steps: float,
    num_decay_steps: float,
    num_training_steps: int,
    init_lr_scale: float = 0.01,
    final_lr_scale: float = 0.05,
    last_epoch: int = -1,
) -> LambdaLR:
    options: dict[str, Any] = {
        "decay": num_decay_steps / num_training_steps,
        "lr_floor": final_lr_scale,
    }
    steps = num_warmup_steps, num_training_steps
    return _scheduler(
        optimizer, "tri_stage", *steps, last_epoch, final_lr_scale, init_lr_scale, **options
    )


str2optimizer = {"adamw": AdamW, "adafactor": Adafactor}
str2scheduler = {
    "linear": get_linear_schedule_with_warmup,
    "cosine": get_cosine_schedule_with_warmup,
    "cosine_with_restarts": get_cosine_with_hard_restarts_schedule_with_warmup,
    "polynomial": get_polynomial_decay_schedule_with_warmup,
    "constant": get_constant_schedule,
    "constant_with_warmup": get_constant_schedule_with_warmup,
    "inverse_sqrt": get_inverse_square_root_schedule_with_warmup,
    "tri_stage": get_tri_stage_schedule,
}
