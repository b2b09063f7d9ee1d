"""Applies pipeline parallelism, tensor parallelism and FSDP to a model, and tracks its shards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.checkpoint.sharded import StoredShards
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.model import sequence_batch
from pretrainer.nn.tensor_parallel import split_module
from pretrainer.optim.optimizer import Trainable
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec

TOKEN_EMBEDDINGS = "embedding.tokens.weight"


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Return a pipeline stage's layers. Later stages may get fewer, as the last has the head."""
    start, stop = (-(-layers * edge // stages) for edge in (stage, stage + 1))
    return range(start, stop)


def _keep_stage(model: Any, mesh: Mesh) -> None:
    """Drop the modules of other pipeline stages. The remaining parameters keep their names."""
    encoder = model.encoder
    encoder.stage_layers = stage_layers(encoder.depth, mesh.pp_rank, mesh.dims.pp)
    for index in set(range(encoder.depth)) - set(encoder.stage_layers):
        encoder.blocks[index] = nn.Identity()
    if mesh.pp_rank:
        tied = mesh.is_last_stage and model.arch.head.tied
        model.embedding = nn.ModuleDict({"tokens": model.embedding.tokens} if tied else {})
    if not mesh.is_last_stage:
        encoder.norm = nn.Identity()
        model.heads = nn.ModuleDict()
        model.returns_hidden = True


def _apply_tensor_parallel(model: Any, mesh: Mesh) -> dict[str, int]:
    """Apply tensor parallelism to each block, and return the axis of each split parameter."""
    axes: dict[str, int] = {}
    for prefix, block in model.blocks().items():
        for part in ("attention", "ffn"):
            split = split_module(getattr(block, part), mesh.device_mesh["tp"])
            axes |= {f"{prefix}.{part}.{name}": axis for name, axis in split.items()}
    return axes


def gathered_dtype(arch: Architecture, precision: str) -> torch.dtype | None:
    """Return the dtype in which FSDP all-gathers a block, or None for the parameters' dtype.

    Matmuls round the weights to bf16 anyway, so sending them in bf16 halves the traffic.
    """
    return torch.bfloat16 if precision == "bf16" and not arch.hf_model else None


def _shard(model: ModelBase, mesh: Mesh, precision: str) -> None:
    """Wrap each block in FSDP. Embeddings and head share the root unit, since they may be tied."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    if scalars := [name for name, weight in model.named_parameters() if not weight.ndim]:
        raise UserError(
            f"parallel.shard: {scalars[0]} is a scalar, which PyTorch cannot shard. "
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
    """One rank's share of a model.

    The optimizer and the checkpoints see each parameter as a plain local tensor in `weights`, with
    a `ShardSpec` that locates it in the whole tensor.
    """

    def __init__(
        self, model: ModelBase, mesh: Mesh, shard_specs: dict[str, ShardSpec] | None = None
    ) -> None:
        """Wrap `model`, which is unsharded if there are no `shard_specs`."""
        self.model = model
        self.mesh = mesh
        self.arch = model.arch
        self._parameters = dict(model.named_parameters())  # FSDP swaps them during a pass
        self.shard_specs = shard_specs or {
            name: mesh.shard_spec(x.shape, None) for name, x in self._parameters.items()
        }
        self.weights = {name: _local(weight) for name, weight in self._parameters.items()}
        self._partly_trained = model.partly_trained_parameters()
        self.num_parameters = (build_on_meta(self.arch) if shard_specs else model).num_parameters

    @classmethod
    def allocate(cls, arch: Architecture, mesh: Mesh, precision: str) -> "ParallelModel":
        """Allocate this rank's share with uninitialised weights. No rank holds another's share."""
        model, dims = build_on_meta(arch), mesh.dims
        shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        if dims.pp > 1:
            _keep_stage(model, mesh)
        tp_axes = _apply_tensor_parallel(model, mesh) if dims.tp > 1 else {}
        if dims.sharded:
            _shard(model, mesh, precision)
            buffers = model.buffer_values()
            model.to_empty(device="cpu" if dims.offload else mesh.device)
            model.place_buffers(buffers, mesh.device)
        else:
            model.materialize(mesh.device)
        model.compute_device = mesh.device
        shard_specs = {}
        for name, _ in model.named_parameters():
            tied_copy = name == TOKEN_EMBEDDINGS and mesh.pp_rank > 0
            shard_specs[name] = mesh.shard_spec(shapes[name], tp_axes.get(name), not tied_copy)
        return cls(model, mesh, shard_specs)

    @torch.no_grad()
    def fill(self, values: Callable[[str, ShardSpec], Tensor]) -> None:
        """Set each local weight to `values(name, shard_spec)`."""
        if self.mesh.dims.sharded:  # a forward pass alone leaves the root unit all-gathered
            self.model.reshard()  # type: ignore[operator]
        for name, weight in self.weights.items():
            weight.copy_(values(name, self.shard_specs[name]))

    @torch.no_grad()
    def restore(self, stored: StoredShards) -> None:
        """Load this rank's share of a checkpoint. A buffer that it lacks keeps its values."""
        self.fill(lambda name, spec: stored.read(name, spec.box))
        for name, buffer in self.model.persistent_buffers().items():
            if name in stored.shapes:
                buffer.copy_(stored[name])

    @torch.no_grad()
    def unsharded(self) -> ModelBase:
        """Return the model without FSDP. If it is sharded, that is an all-gathered copy."""
        if not self.mesh.dims.sharded:
            return self.model
        shards: dict[str, Any] = self._parameters
        device = self.mesh.device
        copy = build_with_weights(self.arch, lambda x: shards[x].to(device).full_tensor(), device)
        for name, buffer in self.model.persistent_buffers().items():
            copy.get_buffer(name).copy_(buffer)
        return copy

    def local_shards(self) -> dict[str, LocalShard]:
        """Return the parameters and persistent buffers that this rank saves in a checkpoint.

        Buffers must be equal on all ranks of a pipeline stage, since only its first saves them.
        """
        shards = {
            name: spec.local_shard(self.weights[name].detach())
            for name, spec in self.shard_specs.items()
            if spec.is_primary
        }
        if not self.mesh.dp_rank and not self.mesh.tp_rank:
            for name, buffer in self.model.persistent_buffers().items():
                shards[name] = ShardSpec.whole(buffer.shape).local_shard(buffer.detach())
        return shards

    def trainables(self) -> list[Trainable]:
        """Return the local weights that are trained, with how each is optimized."""
        trainables = []
        for name, spec in self.shard_specs.items():
            if self._parameters[name].requires_grad:
                group, scale = self.model.param_group(name, torch.empty(spec.shape, device="meta"))
                trainables.append(Trainable(name, self.weights[name], group, scale, spec))
        return trainables

    def zero_grad(self) -> None:
        for weight in (*self._parameters.values(), *self.weights.values()):
            weight.grad = None

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """All-reduce the gradients into the local weights, after a step's last backward pass."""
        mesh = self.mesh
        grads = {}
        for name, parameter in self._parameters.items():
            weight = self.weights[name]
            if weight is not parameter and parameter.grad is not None:
                weight.grad = _local(parameter.grad)
                parameter.grad = None
            if weight.grad is None and parameter.requires_grad and self.model.may_skip_parameters:
                weight.grad = torch.zeros_like(weight)  # another rank may have used this layer
            if weight.grad is not None:
                grads[name] = weight.grad
        first_new_token = self.arch.finetuning.first_new_token or 0
        for name in self._partly_trained:
            if name in grads:  # the rows of the original vocabulary must not change
                num_old_rows = first_new_token - self.shard_specs[name].box[0].start
                grads[name][: max(0, num_old_rows)] = 0
        mesh.all_reduce_(list(grads.values()), "dp_replicate")
        if self.arch.head.tied and TOKEN_EMBEDDINGS in grads:
            mesh.all_reduce_([grads[TOKEN_EMBEDDINGS]], "pp_ends")
        if mesh.dims.tp > 1:
            # Replicated gradients are equal already, unless GPU kernels are nondeterministic.
            tp_group = mesh.groups["dp_shard_tp"]
            replicated = [
                x for name, x in grads.items() if self.shard_specs[name].group is not tp_group
            ]
            mesh.all_reduce_(replicated, "tp")
            for grad in replicated:
                grad /= mesh.dims.tp

    def forward_stage(
        self, batch: Batch, finish: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Evaluate a batch on this pipeline stage, and pass it on. The last one calls `finish`."""
        mesh = self.mesh
        if mesh.pp_rank:
            sequences = sequence_batch(batch)
            indices = sequences.indices
            shape = sequences.tokens.shape if indices is None else (1, len(indices))
            hidden = torch.empty(*shape, self.arch.hidden_size, device=mesh.device)
            dist.recv(hidden, group=mesh.groups["pp"], group_src=mesh.pp_rank - 1)
            batch = {**batch, "hidden": hidden}
        if mesh.is_last_stage:
            return finish(batch)
        hidden = self.model(batch)["hidden"].contiguous()
        dist.send(hidden, group=mesh.groups["pp"], group_dst=mesh.pp_rank + 1)
        return {}
