"""Muon: momentum, then the nearest orthogonal matrix (Jordan et al., 2024)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrainer.parallel.shard_spec import ShardSpec

# Each step maps a singular value s to a*s + b*s^3 + c*s^5; five of them bring all near 1.
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
LARGEST_STACK = 2**26  # entries that one rank orthogonalises together
Product = Callable[[Tensor, Tensor], Tensor]


def orthogonalize(matrices: Tensor, dtype: torch.dtype, times: Product = torch.bmm) -> Tensor:
    """Bring the singular values of each of (count, rows, columns) near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype, times).mT
    size = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / size.clamp(min=1e-20)).to(dtype)
    if dtype != torch.float32:
        for a, b, c in NEWTON_SCHULZ:  # fused, so that each line rounds only once
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    if x.shape[2] < 2 * x.shape[1]:
        for coefficients in NEWTON_SCHULZ:
            x = times(_step(times(x, x.mT), coefficients, times), x)
        return x
    # A wide matrix needs half the work if the iteration runs on the small square x @ x.T alone.
    # That takes fp32, since rounding that makes an eigenvalue negative grows at every step.
    gram = times(x, x.mT)
    factor = step = _step(gram, NEWTON_SCHULZ[0], times)
    for coefficients in NEWTON_SCHULZ[1:]:
        gram = times(times(step, gram), step)
        step = _step(gram, coefficients, times)
        factor = times(step, factor)
    return times(factor, x)


def _step(gram: Tensor, coefficients: tuple[float, float, float], times: Product) -> Tensor:
    a, b, c = coefficients
    step = times(gram, gram).mul_(c).add_(gram, alpha=b)
    step.diagonal(dim1=1, dim2=2).add_(a)
    return step


class Muon(torch.optim.Optimizer):
    """For matrices. Updates are scaled to AdamW's size (Liu et al., 2025), so one rate suits both.

    Unlike `torch.optim.Muon` it works on stacks of equal shapes, in the dtype it is given: bf16
    is a hundred times slower than fp32 on a CPU without it. Like PyTorch's fused optimizers, it
    changes nothing while the tensor `found_inf` is 1, without the host reading that tensor.

    Given their `parts`, the parameters may be shards. The ranks then deal out the whole matrices
    among themselves, and orthogonalise them on `device`.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
        times: Product = torch.bmm,
        parts: Mapping[Tensor, ShardSpec] | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.parts, self.device = parts or {}, device
        self._orthogonalize = partial(orthogonalize, dtype=dtype, times=times)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[self.parts.get(parameter) or ShardSpec.whole(parameter.shape)].append(
                        parameter
                    )
            for part, parameters in alike.items():
                count = max(1, LARGEST_STACK // math.prod(part.shape)) * part.workers
                for start in range(0, len(parameters), count):
                    self._update(parameters[start : start + count], part, group)

    def _update(self, parameters: list[Any], part: ShardSpec, group: dict[str, Any]) -> None:
        grads = torch.stack([parameter.grad for parameter in parameters]).nan_to_num_(0, 0, 0)
        live = grads.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        pull = live * (1 - group["momentum"])
        for parameter, grad in zip(parameters, grads, strict=True):
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            grad.lerp_(state["momentum"].lerp_(grad, pull), group["momentum"])  # Nesterov
        rate = live * group["lr"]
        keep = 1 - rate * group["weight_decay"]
        stride = -rate * 0.2 * math.sqrt(max(part.shape))
        updates = part.on_wholes(grads.to(self.device), self._orthogonalize).to(grads.device)
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(keep).addcmul_(update, stride)
