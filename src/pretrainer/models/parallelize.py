"""A model as one rank holds it: its stage, its heads and its shards, and where they belong."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.models.base import Batch, Network
from pretrainer.models.build import filled, outline
from pretrainer.models.model import rows_of
from pretrainer.nn.config import Architecture
from pretrainer.nn.lora import is_adapter
from pretrainer.nn.tensor_parallel import AXES
from pretrainer.optim.optimizer import Trainable
from pretrainer.parallel.mesh import Grid
from pretrainer.parallel.shard_spec import Part, Piece

TABLE = "embedding.tokens.weight"


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Later stages get fewer, where they differ, since the last one also has the head."""
    return range(*(-(-layers * edge // stages) for edge in (stage, stage + 1)))


def _keep_stage(model: Any, grid: Grid) -> None:
    """Drop the other stages' modules. The remaining weights keep their names."""
    encoder = model.encoder
    encoder.span = stage_layers(encoder.depth, grid.stage, grid.layout.pipeline)
    for index in set(range(encoder.depth)) - set(encoder.span):
        encoder.blocks[index] = nn.Identity()
    if grid.stage:
        tied = grid.last and model.shape.tie_embeddings
        model.embedding = nn.ModuleDict({"tokens": model.embedding.tokens} if tied else {})
    if not grid.last:
        encoder.norm, model.heads, model.passes_on = nn.Identity(), nn.ModuleDict(), True


def _split_blocks(model: Any, grid: Grid) -> dict[str, int]:
    """Give this rank its share of each branch, and return the axis that each weight is cut on."""
    axes = {}
    for prefix, block in model.blocks().items():
        for kind, branch in (("attention", block.attention), ("ffn", block.ffn)):
            branch.mesh = grid.mesh["tensor"]
            for name, weight in list(branch.named_parameters()):
                if name in AXES:
                    layer, key = name.split(".")
                    share = weight.chunk(grid.layout.tensor, AXES[name])[0].contiguous()
                    setattr(getattr(branch, layer), key, nn.Parameter(share, weight.requires_grad))
                    axes[f"{prefix}.{kind}.{name}"] = AXES[name]
    return axes


def gathered_dtype(shape: Architecture, precision: str) -> torch.dtype | None:
    """Return the dtype in which FSDP all-gathers a block, or None for its own.

    Matmuls round the weights to bf16 anyway, so sending them in bf16 halves the traffic.
    """
    return torch.bfloat16 if precision == "bf16" and not shape.foreign else None


def _shard(model: Network, grid: Grid, precision: str) -> None:
    """Each block is gathered for its own turn. The rest, which may be tied, is one unit."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    if lone := [name for name, weight in model.named_parameters() if not weight.ndim]:
        raise UserError(
            f"parallel.shard: {lone[0]} is a single number, which PyTorch cannot shard. "
            "Set parallel.shard=false."
        )
    options: dict[str, Any] = {"mesh": grid.mesh["shards"]}
    if grid.layout.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=grid.device.type == "cuda")
    gathered = gathered_dtype(model.shape, precision)
    policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    units: list[Any] = [
        fully_shard(x, **options, mp_policy=policy) for x in model.blocks().values()
    ]
    for unit in [*units, fully_shard(model, **options)]:
        unit.set_gradient_divide_factor(1.0)  # the loss is divided by the global count already
        unit.set_force_sum_reduction_for_comms(True)


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


class Placed:
    """The optimizer and checkpoints see plain local tensors, each with its Part."""

    def __init__(self, model: Network, grid: Grid, parts: dict[str, Part] | None = None) -> None:
        """Without `parts`, `model` is whole."""
        self.model, self.grid, self.shape = model, grid, model.shape
        self._parameters = dict(model.named_parameters())  # FSDP swaps them during a pass
        self.parts = parts or {
            name: grid.part(x.shape, None) for name, x in self._parameters.items()
        }
        self.weights = {name: _local(weight) for name, weight in self._parameters.items()}
        # With only their new rows to learn, these must keep the others as they are.
        self._growing = model.tables() * (self.shape.trainable == "new_embeddings")
        self.size = outline(self.shape).size if parts else model.size

    @classmethod
    def allocate(cls, shape: Architecture, grid: Grid, precision: str) -> "Placed":
        """Return this rank's share with its weights unset. No rank ever holds the others'."""
        model, layout = outline(shape), grid.layout
        wholes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        if layout.pipeline > 1:
            _keep_stage(model, grid)
        axes = _split_blocks(model, grid) if layout.tensor > 1 else {}
        if layout.sharded:
            _shard(model, grid, precision)
            buffers = model.buffer_values()
            model.to_empty(device="cpu" if layout.offload else grid.device)
            model.place_buffers(buffers, grid.device)
        else:
            model.materialize(grid.device)
        model.computes_on = grid.device
        parts = {
            name: grid.part(wholes[name], axes.get(name), first=name != TABLE or not grid.stage)
            for name, _ in model.named_parameters()
        }
        return cls(model, grid, parts)

    @torch.no_grad()
    def fill(self, values: Callable[[str, Part], Tensor]) -> None:
        """Set each weight to the `values` of its part."""
        if self.grid.layout.sharded:  # a pass without a backward one leaves the tables gathered
            self.model.reshard()  # type: ignore[operator]
        for name, weight in self.weights.items():
            weight.copy_(values(name, self.parts[name]))

    @torch.no_grad()
    def whole(self) -> Network:
        """Return the model with all its weights at hand. If it is sharded, that is a copy."""
        if not self.grid.layout.sharded:
            return self.model
        shards: dict[str, Any] = self._parameters
        device = self.grid.device
        return filled(self.shape, lambda name: shards[name].to(device).full_tensor(), device)

    def pieces(self) -> dict[str, Piece]:
        """Return what this rank is to save."""
        parts = self.parts.items()
        return {name: part.piece(self.weights[name].detach()) for name, part in parts if part.first}

    def trainables(self) -> list[Trainable]:
        found = []
        for name, part in self.parts.items():
            if self._parameters[name].requires_grad:
                role, scale = self.model.role(name, torch.empty(part.shape, device="meta"))
                if name in self._growing:
                    role = "rows"
                elif is_adapter(name):  # too narrow for Muon
                    role = "vector"
                found.append(Trainable(name, self.weights[name], role, scale, part))
        return found

    def zero_grad(self) -> None:
        for weight in (*self._parameters.values(), *self.weights.values()):
            weight.grad = None

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """After an update's last backward pass, give each local weight its total gradient."""
        grid, grads = self.grid, {}
        for name, parameter in self._parameters.items():
            weight = self.weights[name]
            if weight is not parameter and parameter.grad is not None:
                weight.grad, parameter.grad = _local(parameter.grad), None
            if weight.grad is None and parameter.requires_grad and self.shape.foreign:
                weight.grad = torch.zeros_like(weight)  # another rank may have used this layer
            if weight.grad is not None:
                grads[name] = weight.grad
        for name in filter(grads.__contains__, self._growing):
            first = (self.shape.first_new_token or 0) - self.parts[name].box[0].start
            grads[name][: max(0, first)] = 0
        grid.add_up(list(grads.values()), "replicas")
        if self.shape.tie_embeddings and TABLE in grads:
            grid.add_up([grads[TABLE]], "ends")
        if (ways := grid.layout.tensor) > 1:
            # These are equal already, unless a GPU's kernels are left free to round differently.
            whole = [
                x for name, x in grads.items() if self.parts[name].group is not grid.groups["model"]
            ]
            grid.add_up(whole, "tensor")
            for gradient in whole:
                gradient /= ways

    def relay(
        self, batch: Batch, finish: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Take a batch through this stage, without gradients. The last stage calls `finish`."""
        grid, rows = self.grid, rows_of(batch)
        if grid.stage:
            tokens = rows.tokens.shape if rows.places is None else (1, len(rows.places))
            hidden = torch.empty(*tokens, self.shape.width, device=grid.device)
            dist.recv(hidden, group=grid.groups["pipeline"], group_src=grid.stage - 1)
            batch = {**batch, "hidden": hidden}
        if grid.last:
            return finish(batch)
        hidden = self.model(batch)["hidden"].contiguous()
        dist.send(hidden, group=grid.groups["pipeline"], group_dst=grid.stage + 1)
        return {}
