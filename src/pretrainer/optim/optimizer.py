"""The optimizer step: unscale, clip and apply the gradients, unless the step is skipped.

To add an optimizer, write its builder, and add its name to `OPTIMIZERS` and to `OptimConfig.name`.
Like PyTorch's fused optimizers, it must change nothing while its `found_inf` tensor is 1;
`adaptive.py` has a base class for that.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pretrainer.optim.adaptive import Adafactor, BertAdam
from pretrainer.optim.config import DECAY_RULES
from pretrainer.optim.muon import MatmulFn, Muon
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec, Slices

# `rows` is an embedding matrix of which only some rows train, so it must not be decayed.
ParamGroup = Literal["hidden", "embedding", "head", "vector", "rows"]
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 1000  # steps without an overflow
UNSHARDED_STATE = ("step", "rows", "columns")  # all other state is sharded like its parameter


@dataclass(frozen=True)
class Trainable:
    """A parameter to optimize, or this rank's shard of it."""

    name: str
    parameter: Tensor
    group: ParamGroup
    lr_scale: float = 1.0
    shard_spec: ShardSpec | None = None
    matrices: int = 1  # the whole parameter is this many matrices below each other


@dataclass(frozen=True)
class BuildContext:
    """What an optimizer's builder needs, apart from the parameters."""

    settings: OptimSettings
    precision: str
    matmul_fn: MatmulFn
    shard_specs: Mapping[Tensor, ShardSpec]
    device: torch.device  # where the model computes; offloaded parameters are on the host

    def param_groups(self, items: Sequence[Trainable]) -> list[dict[str, Any]]:
        """Group the parameters by their learning-rate scale and weight decay."""
        rule = DECAY_RULES.get(self.settings.decayed)
        members = defaultdict(list)
        for item in items:
            decays = item.group in ("hidden", "head")
            if rule and item.group != "rows":
                decays = rule(item.name, item.parameter.ndim)
            weight_decay = self.settings.weight_decay if decays else 0.0
            if item.group == "embedding" and self.settings.embedding_decay:
                weight_decay = self.settings.embedding_decay / item.lr_scale
            members[item.lr_scale, weight_decay].append(item.parameter)
        return [
            {"params": parameters, "lr_scale": lr_scale, "weight_decay": weight_decay}
            for (lr_scale, weight_decay), parameters in members.items()
        ]


def _adamw(items: Sequence[Trainable], context: BuildContext) -> list[torch.optim.Optimizer]:
    groups, settings = context.param_groups(items), context.settings
    if settings.correct_bias is not None:
        return [BertAdam(groups, settings.lr, settings.betas, settings.eps, settings.correct_bias)]
    return [torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)]


def _adafactor(items: Sequence[Trainable], context: BuildContext) -> list[torch.optim.Optimizer]:
    return [Adafactor(context.param_groups(items), context.settings.lr, context.shard_specs)]


def _muon(items: Sequence[Trainable], context: BuildContext) -> list[torch.optim.Optimizer]:
    """Build Muon for the blocks' matrices, and AdamW for the other parameters."""
    matrices = [item for item in items if item.group == "hidden"]
    others = [item for item in items if item.group != "hidden"]
    optimizers = _adamw(others, context) if others else []  # a pipeline stage may have none
    if matrices:
        muon = Muon(
            context.param_groups(matrices),
            context.settings.lr,
            context.settings.momentum,
            dtype=torch.bfloat16 if context.precision == "bf16" else torch.float32,
            matmul_fn=context.matmul_fn,
            shard_specs=context.shard_specs,
            device=context.device,
            matrices={item.parameter: item.matrices for item in matrices},
        )
        optimizers.append(muon)
    return optimizers


# By `optim.name`. A builder returns PyTorch optimizers that cover each parameter once.
OPTIMIZERS = {"adamw": _adamw, "adafactor": _adafactor, "muon": _muon}


class Optimizer:
    """Wraps the PyTorch optimizers with gradient clipping, fp16 loss scaling and sharded state.

    The decision to skip a step and the loss scale stay on the device, so a step never makes the
    host wait for a GPU.
    """

    def __init__(
        self,
        items: Sequence[Trainable],
        settings: OptimSettings,
        precision: str,
        matmul_fn: MatmulFn = torch.bmm,
        mesh: Mesh | None = None,
    ) -> None:
        self.parameters = {item.name: item.parameter for item in items}
        self._max_grad_norm = settings.clip
        self._scales_loss = precision == "fp16"
        self._device = items[0].parameter.device
        self._mesh = mesh or Mesh(self._device)
        self._shard_specs = {
            item.parameter: item.shard_spec or ShardSpec.whole(item.parameter.shape)
            for item in items
        }
        context = BuildContext(settings, precision, matmul_fn, self._shard_specs, self._mesh.device)
        self._optimizers: list[Any] = OPTIMIZERS[settings.name](items, context)
        self.reset()

    def reset(self) -> None:
        """Clear the gradients and all state, as if no step had been taken."""
        for optimizer in self._optimizers:
            optimizer.state.clear()
            optimizer.zero_grad()
        scale = INITIAL_LOSS_SCALE if self._scales_loss else 1.0
        self.loss_scale = torch.tensor(scale, device=self._device)
        self._clean_steps = torch.zeros((), device=self._device)

    def backward(self, loss: Tensor) -> None:
        """Scale the loss, and accumulate its gradient."""
        with torch.autocast(loss.device.type, enabled=False):
            (loss * self.loss_scale).backward()

    def _grad_norm(self) -> Tensor:
        """Return the gradient's norm over all ranks, counting each replicated shard once."""
        specs = self._shard_specs
        grads = [x.grad for x, spec in specs.items() if spec.is_primary and x.grad is not None]
        # For no gradients PyTorch returns a zero on the host, which would need a copy.
        norm = nn.utils.get_total_norm(grads) if grads else torch.zeros((), device=self._device)
        if self._mesh.dims.world_size == 1:
            return norm
        return self._mesh.global_sum(norm.square()).sqrt()

    @torch.no_grad()
    def step(
        self, lr: float, loss: Tensor, is_spike: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Apply the accumulated gradient. Return its norm, and 1 if the step was skipped or 0.

        The step is skipped if the loss or the norm is not finite, or if `is_spike(loss, norm)`.
        """
        grads = [x.grad for x in self.parameters.values() if x.grad is not None]
        norm = self._grad_norm() / self.loss_scale
        norm_beside_loss = norm.to(loss.device)  # offloaded gradients are on the host
        overflowed = ~(norm.isfinite() & loss.isfinite().to(self._device))
        skipped = overflowed.float()
        if is_spike:
            skipped = (overflowed | is_spike(loss, norm_beside_loss).to(self._device)).float()
        max_norm = self._max_grad_norm
        clip_factor = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1.0
        torch._foreach_mul_(grads, clip_factor / self.loss_scale)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            if self._device.type != "mps":
                optimizer.found_inf = skipped
                optimizer.step()
            elif not skipped:
                optimizer.step()
            optimizer.zero_grad()
        if self._scales_loss:
            self._update_loss_scale(overflowed, applied=1 - skipped)
        return norm_beside_loss, skipped.to(loss.device)

    def _update_loss_scale(self, overflowed: Tensor, applied: Tensor) -> None:
        """Halve the scale after an overflow, and double it after an interval without one."""
        clean_steps = (self._clean_steps + applied).masked_fill(overflowed, 0)
        factor = torch.where(clean_steps == LOSS_SCALE_GROWTH_INTERVAL, 2.0, 1.0)
        self.loss_scale = (self.loss_scale * factor.masked_fill(overflowed, 0.5)).clamp(1, 2.0**24)
        self._clean_steps = clean_steps % LOSS_SCALE_GROWTH_INTERVAL

    def tensors(self) -> dict[str, Tensor]:
        """Return all state. A parameter's state has keys such as `<name>/exp_avg`."""
        state = {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps}
        for name, parameter in self.parameters.items():
            for optimizer in self._optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    state[f"{name}/{key}"] = value
        return state

    def _state_spec(self, key: str, shape: tuple[int, ...]) -> ShardSpec:
        """Describe how the state tensor `key` is sharded, and whether this rank saves it."""
        name, _, state_name = key.rpartition("/")
        if not name:
            mesh = self._mesh
            is_first_rank = mesh.is_first_of_stage and not mesh.pp_rank
            return replace(ShardSpec.whole(shape), is_primary=is_first_rank)
        spec = self._shard_specs[self.parameters[name]]
        if state_name in UNSHARDED_STATE:
            return replace(ShardSpec.whole(shape), is_primary=spec.is_primary and not spec.index)
        return spec

    def local_shards(self) -> dict[str, LocalShard]:
        """Return the shards of the state that this rank must save."""
        shards = {}
        for key, values in self.tensors().items():
            spec = self._state_spec(key, values.shape)
            if spec.is_primary:
                shards[key] = spec.local_shard(values)
        return shards

    def load(
        self, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str, Slices], Tensor]
    ) -> None:
        """Load this rank's shards of the state. `shapes` has each key's unsharded shape."""
        owners = {
            parameter: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        state = {
            key: read(key, self._state_spec(key, shape).box).to(self._device)
            for key, shape in shapes.items()
            if "/" not in key or key.partition("/")[0] in self.parameters  # else another stage's
        }
        loss_scale = state.pop("loss_scale")
        if self._scales_loss:  # a branch may have left fp16
            self.loss_scale = loss_scale
        self._clean_steps = state.pop("clean_steps")
        for key, value in state.items():
            name, state_name = key.split("/")
            parameter = self.parameters[name]
            owners[parameter].state[parameter][state_name] = value
