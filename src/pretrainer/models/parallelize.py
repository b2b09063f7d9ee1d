"""One rank's share of a model, as the trainer, the optimizer and the checkpoints see it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrainer.checkpoint.sharded import StoredShards
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.model import sequence_batch
from pretrainer.models.parallel_plan import (
    apply_fsdp,
    keep_stages,
    on_expert_mesh,
    split_experts,
    split_sequences,
    stage_layers,
)
from pretrainer.nn.param_spec import find_param_spec
from pretrainer.optim.optimizer import Trainable
from pretrainer.parallel.gradient_sync import DdpSync, FsdpSync, GradientSync
from pretrainer.parallel.mesh import Mesh, placements
from pretrainer.parallel.shard_spec import LocalShard, ShardSpec

TOKEN_EMBEDDINGS = "embedding.tokens.weight"


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def _local_gradient(parameter: Any) -> Tensor:
    grad = parameter.grad
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return grad.to_local()


class ParallelModel:
    """One rank's share of a model.

    The optimizer and the checkpoints see each parameter as a plain local tensor in `weights`, with
    a `ShardSpec` that locates it in the whole tensor.
    """

    def __init__(
        self, model: ModelBase, mesh: Mesh, gradient_sync: GradientSync | None = None
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.arch = model.arch
        self.gradient_sync = gradient_sync or GradientSync()
        self._parameters = dict(model.named_parameters())  # FSDP swaps them during a pass
        self._on_expert_mesh = on_expert_mesh(model, mesh)
        self.shard_specs = {name: self._shard_spec(name) for name in self._parameters}
        self.weights = {name: _local(weight) for name, weight in self._parameters.items()}
        self._partly_trained = model.partly_trained_parameters()
        whole_model = build_on_meta(self.arch) if mesh.dims.pp * mesh.dims.ep > 1 else model
        self.num_parameters = whole_model.num_parameters

    def _shard_spec(self, name: str) -> ShardSpec:
        mesh, weight = self.mesh, self._parameters[name]
        if name in self._on_expert_mesh:
            return mesh.expert_shard_spec(weight)
        return mesh.shard_spec(weight, primary=name != TOKEN_EMBEDDINGS or not mesh.pp_rank)

    @classmethod
    def allocate(cls, arch: Architecture, mesh: Mesh, precision: str) -> "ParallelModel":
        """Allocate this rank's share with uninitialised weights. No rank holds another's share."""
        model, dims = build_on_meta(arch), mesh.dims
        if dims.sequence_shards > 1:
            split_sequences(model, mesh)
        if dims.pp > 1:
            keep_stages(model, mesh)
        if arch.moe.num_experts and dims.has_expert_mesh:
            split_experts(model, mesh)
        gradient_sync: GradientSync | None = None
        if dims.uses_fsdp:
            gradient_sync = apply_fsdp(model, mesh, precision)
            buffers = model.buffer_values()
            model.to_empty(device="cpu" if dims.offload else mesh.device)
            model.place_buffers(buffers, mesh.device)
        else:
            model.materialize(mesh.device)
        if dims.uses_ddp:
            shared = mesh.shared_memory("dp_replicate")
            gradient_sync = DdpSync(model, mesh.groups["dp_replicate"], shared)
        model.compute_device = mesh.device
        return cls(model, mesh, gradient_sync)

    def configure_fsdp(self, keep_gathered: bool, defer_reduce: bool) -> None:
        """Apply `parallel.keep_gathered` and `parallel.defer_reduce`, if the model uses FSDP."""
        if isinstance(self.gradient_sync, FsdpSync):
            self.gradient_sync.configure(keep_gathered, defer_reduce)

    @torch.no_grad()
    def fill(self, values: Callable[[str, ShardSpec], Tensor]) -> None:
        """Set each local weight to `values(name, shard_spec)`."""
        self.gradient_sync.reshard()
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
        if self.mesh.is_first_of_stage:
            for name, buffer in self.model.persistent_buffers().items():
                shards[name] = ShardSpec.whole(buffer.shape).local_shard(buffer.detach())
        return shards

    def trainables(self) -> list[Trainable]:
        """Return the local weights that are trained, with how each is optimized."""
        trainables = []
        for name, spec in self.shard_specs.items():
            if self._parameters[name].requires_grad:
                group, scale = self.model.param_group(name, torch.empty(spec.shape, device="meta"))
                matrices = find_param_spec(self.model, name, self._parameters[name]).matrices
                trainables.append(Trainable(name, self.weights[name], group, scale, spec, matrices))
        return trainables

    def zero_grad(self) -> None:
        for weight in (*self._parameters.values(), *self.weights.values()):
            weight.grad = None

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """Give the local weights their gradients, and sum those that DDP or FSDP does not."""
        mesh = self.mesh
        grads = {}
        for name, parameter in self._parameters.items():
            weight = self.weights[name]
            if weight is not parameter and parameter.grad is not None:
                weight.grad = _local_gradient(parameter)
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
        if self.arch.head.tied and TOKEN_EMBEDDINGS in grads:
            mesh.all_reduce_([grads[TOKEN_EMBEDDINGS]], "pp_ends")
        experts = [grads.pop(name) for name in list(grads) if name in self._on_expert_mesh]
        if not mesh.dims.uses_fsdp:
            mesh.all_reduce_(experts, "expert_replicate")
        if mesh.dims.tp > 1:  # each rank has used the unsplit weights on its slice of the sequence
            unsplit = [name for name in grads if "tp" not in placements(self._parameters[name])]
            mesh.all_reduce_([grads[name] for name in unsplit], "tp")

    def select_stage(self, stage: int) -> None:
        """Make the model's next forward pass run one of this rank's pipeline stages."""
        model: Any = self.model
        num_stages = self.mesh.dims.num_stages
        model.encoder.stage_layers = stage_layers(self.arch.layers, stage, num_stages)
        model.returns_hidden = stage < num_stages - 1

    def stage_modules(self, stage: int) -> list[nn.Module]:
        """Return the modules whose gradients are complete after a stage's last backward pass."""
        model: Any = self.model
        layers = stage_layers(self.arch.layers, stage, self.mesh.dims.num_stages)
        modules = [x for index in layers for x in model.encoder.blocks[index].modules()]
        if stage == self.mesh.stages[-1]:
            modules += model.heads.values()
        if stage == self.mesh.stages[0]:
            modules += [*model.embedding.modules(), model]
        return modules

    def hidden_shape(self, batch: Batch) -> tuple[int, int, int]:
        """Return the shape of the hidden states that one pipeline stage sends to the next."""
        sequences = sequence_batch(batch)
        rows, length = sequences.tokens.shape
        if split := getattr(self.model, "sequence_split", None):
            length = split.local_length(length)
        elif sequences.indices is not None:
            rows, length = 1, len(sequences.indices)
        return rows, length, self.arch.hidden_size

    def forward_stage(
        self, batch: Batch, finish: Callable[[Batch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Evaluate a batch on this rank's pipeline stages. The last stage of all calls `finish`."""
        mesh, dims = self.mesh, self.mesh.dims
        if dims.pp == 1:
            return finish(batch)
        for stage in mesh.stages:
            self.select_stage(stage)
            if stage:
                hidden = torch.empty(self.hidden_shape(batch), device=mesh.device)
                dist.recv(hidden, group=mesh.groups["pp"], group_src=(stage - 1) % dims.pp)
                batch = {**batch, "hidden": hidden}
            if stage == dims.num_stages - 1:
                return finish(batch)
            hidden = self.model(batch)["hidden"].contiguous()
            dist.send(hidden, group=mesh.groups["pp"], group_dst=(stage + 1) % dims.pp)
        return {}
