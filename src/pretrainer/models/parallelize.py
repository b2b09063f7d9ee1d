"""A model as one rank holds it: its stage, its heads and its shards, and where they belong."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.model import sequence_batch
from pretrainer.nn.lora import is_adapter
from pretrainer.nn.tensor_parallel import AXES
from pretrainer.optim.optimizer import Trainable
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec

TABLE = "embedding.tokens.weight"


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Later stages get fewer, where they differ, since the last one also has the head."""
    return range(*(-(-layers * edge // stages) for edge in (stage, stage + 1)))


def _keep_stage(model: Any, mesh: Mesh) -> None:
    """Drop the other stages' modules. The remaining weights keep their names."""
    encoder = model.encoder
    encoder.span = stage_layers(encoder.depth, mesh.pp_rank, mesh.dims.pp)
    for index in set(range(encoder.depth)) - set(encoder.span):
        encoder.blocks[index] = nn.Identity()
    if mesh.pp_rank:
        tied = mesh.is_last_stage and model.arch.head.tied
        model.embedding = nn.ModuleDict({"tokens": model.embedding.tokens} if tied else {})
    if not mesh.is_last_stage:
        encoder.norm, model.heads, model.passes_on = nn.Identity(), nn.ModuleDict(), True


def _split_blocks(model: Any, mesh: Mesh) -> dict[str, int]:
    """Give this rank its share of each branch, and return the axis that each weight is cut on."""
    axes = {}
    for prefix, block in model.blocks().items():
        for kind, branch in (("attention", block.attention), ("ffn", block.ffn)):
            branch.mesh = mesh.device_mesh["tp"]
            for name, weight in list(branch.named_parameters()):
                if name in AXES:
                    layer, key = name.split(".")
                    share = weight.chunk(mesh.dims.tp, AXES[name])[0].contiguous()
                    setattr(getattr(branch, layer), key, nn.Parameter(share, weight.requires_grad))
                    axes[f"{prefix}.{kind}.{name}"] = AXES[name]
    return axes


def gathered_dtype(arch: Architecture, precision: str) -> torch.dtype | None:
    """Return the dtype in which FSDP all-gathers a block, or None for its own.

    Matmuls round the weights to bf16 anyway, so sending them in bf16 halves the traffic.
    """
    return torch.bfloat16 if precision == "bf16" and not arch.hf_model else None


def _shard(model: ModelBase, mesh: Mesh, precision: str) -> None:
    """Each block is gathered for its own turn. The rest, which may be tied, is one unit."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    if lone := [name for name, weight in model.named_parameters() if not weight.ndim]:
        raise UserError(
            f"parallel.shard: {lone[0]} is a single number, which PyTorch cannot shard. "
            "Set parallel.shard=false."
        )
    options: dict[str, Any] = {"mesh": mesh.device_mesh["dp_shard"]}
    if mesh.dims.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
    gathered = gathered_dtype(model.arch, precision)
    policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    units: list[Any] = [
        fully_shard(x, **options, mp_policy=policy) for x in model.blocks().values()
    ]
    for unit in [*units, fully_shard(model, **options)]:
        unit.set_gradient_divide_factor(1.0)  # the loss is divided by the global count already
        unit.set_force_sum_reduction_for_comms(True)


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


class ParallelModel:
    """The optimizer and checkpoints see plain local tensors, each with its Part."""

    def __init__(
        self, model: ModelBase, mesh: Mesh, parts: dict[str, ShardSpec] | None = None
    ) -> None:
        """Without `parts`, `model` is whole."""
        self.model, self.mesh, self.arch = model, mesh, model.arch
        self._parameters = dict(model.named_parameters())  # FSDP swaps them during a pass
        self.shard_specs = parts or {
            name: mesh.shard_spec(x.shape, None) for name, x in self._parameters.items()
        }
        self.weights = {name: _local(weight) for name, weight in self._parameters.items()}
        # With only their new rows to learn, these must keep the others as they are.
        self._growing = model.vocab_parameters() * (
            self.arch.finetuning.trainable == "new_embeddings"
        )
        self.num_parameters = (
            build_on_meta(self.arch).num_parameters if parts else model.num_parameters
        )

    @classmethod
    def allocate(cls, arch: Architecture, mesh: Mesh, precision: str) -> "ParallelModel":
        """Return this rank's share with its weights unset. No rank ever holds the others'."""
        model, layout = build_on_meta(arch), mesh.dims
        wholes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        if layout.pp > 1:
            _keep_stage(model, mesh)
        axes = _split_blocks(model, mesh) if layout.tp > 1 else {}
        if layout.sharded:
            _shard(model, mesh, precision)
            buffers = model.buffer_values()
            model.to_empty(device="cpu" if layout.offload else mesh.device)
            model.place_buffers(buffers, mesh.device)
        else:
            model.materialize(mesh.device)
        model.computes_on = mesh.device
        parts = {
            name: mesh.shard_spec(
                wholes[name], axes.get(name), first=name != TABLE or not mesh.pp_rank
            )
            for name, _ in model.named_parameters()
        }
        return cls(model, mesh, parts)

    @torch.no_grad()
    def fill(self, values: Callable[[str, ShardSpec], Tensor]) -> None:
        """Set each weight to the `values` of its part."""
        if self.mesh.dims.sharded:  # a pass without a backward one leaves the tables gathered
            self.model.reshard()  # type: ignore[operator]
        for name, weight in self.weights.items():
            weight.copy_(values(name, self.shard_specs[name]))

    @torch.no_grad()
    def whole(self) -> ModelBase:
        """Return the model with all its weights at hand. If it is sharded, that is a copy."""
        if not self.mesh.dims.sharded:
            return self.model
        shards: dict[str, Any] = self._parameters
        device = self.mesh.device
        return build_with_weights(
            self.arch, lambda name: shards[name].to(device).full_tensor(), device
        )

    def local_shards(self) -> dict[str, LocalShard]:
        """Return what this rank is to save."""
        parts = self.shard_specs.items()
        return {name: part.piece(self.weights[name].detach()) for name, part in parts if part.first}

    def trainables(self) -> list[Trainable]:
        found = []
        for name, part in self.shard_specs.items():
            if self._parameters[name].requires_grad:
                role, scale = self.model.param_group(name, torch.empty(part.shape, device="meta"))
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
        mesh, grads = self.mesh, {}
        for name, parameter in self._parameters.items():
            weight = self.weights[name]
            if weight is not parameter and parameter.grad is not None:
                weight.grad, parameter.grad = _local(parameter.grad), None
            if weight.grad is None and parameter.requires_grad and self.arch.hf_model:
                weight.grad = torch.zeros_like(weight)  # another rank may have used this layer
            if weight.grad is not None:
                grads[name] = weight.grad
        for name in filter(grads.__contains__, self._growing):
            first = (self.arch.finetuning.first_new_token or 0) - self.shard_specs[name].box[
                0
            ].start
            grads[name][: max(0, first)] = 0
        mesh.all_reduce_(list(grads.values()), "dp_replicate")
        if self.arch.head.tied and TABLE in grads:
            mesh.all_reduce_([grads[TABLE]], "pp_ends")
        if (ways := mesh.dims.tp) > 1:
            # These are equal already, unless a GPU's kernels are left free to round differently.
            whole = [
                x
                for name, x in grads.items()
                if self.shard_specs[name].group is not mesh.groups["model"]
            ]
            mesh.all_reduce_(whole, "tp")
            for gradient in whole:
                gradient /= ways

    def relay(
        self, batch: Batch, finish: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Take a batch through this stage, without gradients. The last stage calls `finish`."""
        mesh, rows = self.mesh, sequence_batch(batch)
        if mesh.pp_rank:
            tokens = rows.tokens.shape if rows.indices is None else (1, len(rows.indices))
            hidden = torch.empty(*tokens, self.arch.hidden_size, device=mesh.device)
            dist.recv(hidden, group=mesh.groups["pp"], group_src=mesh.pp_rank - 1)
            batch = {**batch, "hidden": hidden}
        if mesh.is_last_stage:
            return finish(batch)
        hidden = self.model(batch)["hidden"].contiguous()
        dist.send(hidden, group=mesh.groups["pp"], group_dst=mesh.pp_rank + 1)
        return {}
