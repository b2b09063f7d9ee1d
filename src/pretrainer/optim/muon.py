"""Muon, which replaces each matrix's momentum by the nearest orthogonal matrix (Jordan, 2024)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrainer.parallel.shard_spec import ShardSpec

# Each step maps a singular value s to a*s + b*s^3 + c*s^5; five of them bring all near 1.
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
MAX_STACK_ELEMENTS = 2**26  # in the stack of matrices that one rank orthogonalises at once
MAX_CPU_BATCH_ELEMENTS = 2**20  # a larger batch of them falls out of the cache
MatmulFn = Callable[[Tensor, Tensor], Tensor]


def orthogonalize(matrices: Tensor, dtype: torch.dtype, matmul_fn: MatmulFn = torch.bmm) -> Tensor:
    """Move the singular values of each matrix in a (count, rows, columns) stack close to 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    if is_tall and dtype == torch.float32:
        return orthogonalize(matrices.mT, dtype, matmul_fn).mT
    size = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = (matrices / size.clamp(min=1e-20)).to(dtype)
    if dtype != torch.float32:  # where transposing a tall matrix would be a large part of the time
        for a, b, c in NEWTON_SCHULZ:  # fused, so that each line rounds only once
            gram = x.mT @ x if is_tall else x @ x.mT
            step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, x, step, beta=a) if is_tall else torch.baddbmm(x, step, x, beta=a)
        return x
    if x.shape[2] < 2 * x.shape[1]:
        for coefficients in NEWTON_SCHULZ:
            x = matmul_fn(_polynomial(matmul_fn(x, x.mT), coefficients, matmul_fn), x)
        return x
    # A wide matrix needs half the work if the iteration runs on the small square x @ x.T alone.
    # That takes fp32, since rounding that makes an eigenvalue negative grows at every step.
    gram = matmul_fn(x, x.mT)
    factor = step = _polynomial(gram, NEWTON_SCHULZ[0], matmul_fn)
    for coefficients in NEWTON_SCHULZ[1:]:
        gram = matmul_fn(matmul_fn(step, gram), step)
        step = _polynomial(gram, coefficients, matmul_fn)
        factor = matmul_fn(step, factor)
    return matmul_fn(factor, x)


def _polynomial(
    gram: Tensor, coefficients: tuple[float, float, float], matmul_fn: MatmulFn
) -> Tensor:
    a, b, c = coefficients
    step = matmul_fn(gram, gram).mul_(c).add_(gram, alpha=b)
    step.diagonal(dim1=1, dim2=2).add_(a)
    return step


class Muon(torch.optim.Optimizer):
    """Muon for matrices, with updates scaled to AdamW's size (Liu et al., 2025).

    The scaling lets both optimizers share one learning rate. Unlike `torch.optim.Muon`, this
    batches matrices of equal shape, and computes in the given `dtype`: bf16 is a hundred times
    slower than fp32 on a CPU that lacks it. Like PyTorch's fused optimizers, it changes nothing
    while the tensor `found_inf` is 1, without the host reading that tensor.

    With `shard_specs`, the parameters may be shards. Each rank then receives some of the whole
    matrices by all-to-all, and orthogonalises them on `device`. A parameter may hold several
    `matrices` below each other, such as one for each expert, which are orthogonalised apart.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
        matmul_fn: MatmulFn = torch.bmm,
        shard_specs: Mapping[Tensor, ShardSpec] | None = None,
        device: torch.device | None = None,
        matrices: Mapping[Tensor, int] | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.shard_specs = shard_specs or {}
        self.matrices = matrices or {}
        self.device = device
        self.dtype = dtype
        self._matmul_fn = matmul_fn

    def _orthogonalize(self, stack: Tensor, rows: int) -> Tensor:
        """Orthogonalise each run of `rows` rows, in batches of a bounded size."""
        matrices = stack.reshape(-1, rows, stack.shape[2])
        limit = MAX_CPU_BATCH_ELEMENTS if stack.is_cpu else MAX_STACK_ELEMENTS
        batches = matrices.split(max(1, limit // (rows * stack.shape[2])))
        results = [orthogonalize(x, dtype=self.dtype, matmul_fn=self._matmul_fn) for x in batches]
        return (results[0] if len(results) == 1 else torch.cat(results)).reshape(stack.shape)

    def _layout(self, parameter: Tensor) -> tuple[ShardSpec, int]:
        """Return the shards that must be assembled for a parameter, and one matrix's rows."""
        spec = self.shard_specs.get(parameter) or ShardSpec.whole(parameter.shape)
        count = self.matrices.get(parameter, 1)
        rows = spec.shape[0] // count
        if count > 1 and count % len(spec.boxes) == 0:  # each rank has whole matrices already
            return replace(ShardSpec.whole(parameter.shape), replica_group=spec.replica_group), rows
        return spec, rows

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_layout = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_layout[self._layout(parameter)].append(parameter)
            for (spec, rows), parameters in by_layout.items():
                count = max(1, MAX_STACK_ELEMENTS // math.prod(spec.shape)) * spec.num_ranks
                for start in range(0, len(parameters), count):
                    self._update(parameters[start : start + count], spec, rows, group)

    def _update(
        self, parameters: list[Any], spec: ShardSpec, rows: int, group: dict[str, Any]
    ) -> None:
        grads = torch.stack([parameter.grad for parameter in parameters]).nan_to_num_(0, 0, 0)
        enabled = grads.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        momentum_weight = enabled * (1 - group["momentum"])
        for parameter, grad in zip(parameters, grads, strict=True):
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            momentum = state["momentum"].lerp_(grad, momentum_weight)
            grad.lerp_(momentum, group["momentum"])  # Nesterov
        lr = enabled * group["lr"]
        decay = 1 - lr * group["weight_decay"]
        step_size = -lr * 0.2 * math.sqrt(max(rows, spec.shape[1]))
        # The ranks exchange the matrices in `dtype`, so one process rounds them to it as well.
        stack = grads.to(self.device, self.dtype)
        updates = spec.map_whole_tensors(stack, partial(self._orthogonalize, rows=rows)).to(
            grads.device
        )
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(decay).addcmul_(update, step_size)
