"""One update: unscale, clip, and step every parameter, unless something is not finite."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pretrainer.optim.adaptive import Adafactor, BertAdam
from pretrainer.optim.config import DECAYED, OptimConfig
from pretrainer.optim.muon import Muon, Product
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec, Slices

# Of a table whose role is `rows`, only some rows learn, and the others must stay as they are.
ParamGroup = Literal["hidden", "embedding", "head", "vector", "rows"]
FIRST_LOSS_SCALE = 2.0**16
STEPS_BEFORE_GROWTH = 1000
WHOLE_SLOTS = ("step", "rows", "columns")  # the others are cut as their parameter is


@dataclass(frozen=True)
class Trainable:
    name: str
    parameter: Tensor  # or this rank's part of it
    role: ParamGroup
    lr_scale: float = 1.0
    part: ShardSpec | None = None


def _groups(items: Sequence[Trainable], settings: Any) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for item in items:
        rule = DECAYED.get(settings.decayed)
        decays = rule(item.name, item.parameter.ndim) if rule else item.role in ("hidden", "head")
        decay = settings.weight_decay if decays and item.role != "rows" else 0.0
        members[item.lr_scale, decay].append(item.parameter)
    return [
        {"params": parameters, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in members.items()
    ]


def _elementwise(
    groups: list[dict[str, Any]], settings: Any, parts: Mapping[Tensor, ShardSpec]
) -> torch.optim.Optimizer:
    if settings.name == "adafactor":
        return Adafactor(groups, settings.lr, parts)
    if settings.correct_bias is not None:
        return BertAdam(groups, settings.lr, settings.betas, settings.eps, settings.correct_bias)
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)


class Optimizer:
    """Muon for hidden matrices if the config asks, and AdamW or Adafactor for the rest.

    The decision to skip an update and fp16's loss scale stay on the device, so a step never makes
    the host wait for a GPU.
    """

    def __init__(
        self,
        items: Sequence[Trainable],
        config: OptimConfig,
        precision: str,
        times: Product = torch.bmm,
        grid: Mesh | None = None,
    ) -> None:
        settings: Any = config  # resolved: no key is `auto` any more
        self._clip = config.clip
        self._parameters = {item.name: item.parameter for item in items}
        self._device = items[0].parameter.device
        self._grid = grid or Mesh(self._device)
        self._places = {x.parameter: x.part or ShardSpec.whole(x.parameter.shape) for x in items}
        matrices = [item for item in items if config.name == "muon" and item.role == "hidden"]
        others = [item for item in items if config.name != "muon" or item.role != "hidden"]
        groups = _groups(others, settings)
        # A pipeline's middle stage may have nothing but Muon's matrices.
        self._parts: list[Any] = [_elementwise(groups, settings, self._places)] if others else []
        if matrices:
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            groups = _groups(matrices, settings)
            how = dtype, times, self._places, self._grid.device
            self._parts.append(Muon(groups, settings.lr, settings.momentum, 0.0, *how))
        self._scaling = precision == "fp16"
        self.reset()

    def reset(self) -> None:
        """Forget every step taken so far."""
        for part in self._parts:
            part.state.clear()
            part.zero_grad()
        first = FIRST_LOSS_SCALE if self._scaling else 1.0
        self.loss_scale = torch.tensor(first, device=self._device)
        self._clean_steps = torch.zeros((), device=self._device)

    def backward(self, loss: Tensor) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            (loss * self.loss_scale).backward()

    def _norm(self) -> Tensor:
        counted = [x.grad for x, part in self._places.items() if part.first and x.grad is not None]
        # A further replica counts nothing. PyTorch's zero would be on the host, and need a copy.
        norm = nn.utils.get_total_norm(counted) if counted else torch.zeros((), device=self._device)
        return (
            self._grid.global_sum(norm.square()).sqrt() if self._grid.dims.world_size > 1 else norm
        )

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the accumulated gradient. Return its norm, and 1 if the update was skipped."""
        grads = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = self._norm() / self.loss_scale
        skipped = (~(norm.isfinite() & loss.isfinite().to(self._device))).float()
        clipped = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else 1.0
        torch._foreach_mul_(grads, clipped / self.loss_scale)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr * group["lr_scale"]
            if self._device.type != "mps":
                part.found_inf = skipped
                part.step()
            elif not skipped:
                part.step()
            part.zero_grad()
        if self._scaling:
            self._clean_steps = (self._clean_steps + 1) * (1 - skipped) % STEPS_BEFORE_GROWTH
            change = torch.where(self._clean_steps == 0, 2 - 1.5 * skipped, 1.0)
            self.loss_scale = (self.loss_scale * change).clamp(1, 2.0**24)
        return norm.to(loss.device), skipped.to(loss.device)

    def tensors(self) -> dict[str, Tensor]:
        """All state, keyed `parameter/slot`."""
        state = {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps}
        for name, parameter in self._parameters.items():
            for part in self._parts:
                slots = part.state.get(parameter, {})
                state |= {f"{name}/{slot}": value for slot, value in slots.items()}
        return state

    def _part(self, key: str, shape: tuple[int, ...]) -> ShardSpec:
        name, _, slot = key.rpartition("/")
        if not name:
            grid = self._grid
            return replace(
                ShardSpec.whole(shape), first=not (grid.pp_rank or grid.dp_rank or grid.tp_rank)
            )
        part = self._places[self._parameters[name]]
        whole = replace(ShardSpec.whole(shape), first=part.first and not part.index)
        return whole if slot in WHOLE_SLOTS else part

    def pieces(self) -> dict[str, LocalShard]:
        """Return what this rank is to save."""
        found = ((key, self._part(key, x.shape), x) for key, x in self.tensors().items())
        return {key: part.piece(values) for key, part, values in found if part.first}

    def load(
        self, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str, Slices], Tensor]
    ) -> None:
        """Take this rank's parts of the state, whose keys and whole shapes are `shapes`."""
        owners = {p: part for part in self._parts for g in part.param_groups for p in g["params"]}
        state = {
            key: read(key, self._part(key, shape).box).to(self._device)
            for key, shape in shapes.items()
            if "/" not in key or key.partition("/")[0] in self._parameters  # else another stage's
        }
        self.loss_scale, self._clean_steps = state.pop("loss_scale"), state.pop("clean_steps")
        for key, value in state.items():
            name, slot = key.split("/")
            parameter = self._parameters[name]
            owners[parameter].state[parameter][slot] = value
