"""Applies tensor, context, expert and pipeline parallelism and FSDP to a meta model."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase
from pretrainer.nn.heads import VocabularyHead
from pretrainer.nn.moe.layer import MixtureOfExperts
from pretrainer.nn.norm import AcrossHeadsNorm, HeadSplit
from pretrainer.parallel.gradient_sync import FsdpSync
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.shared_memory import FsdpAllGather, FsdpReduceScatter


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """Return a pipeline stage's layers. Later stages may get fewer, as the last has the head."""
    start, stop = (-(-layers * edge // stages) for edge in (stage, stage + 1))
    return range(start, stop)


def keep_stages(model: Any, mesh: Mesh) -> None:
    """Drop the modules of other ranks' stages. The remaining parameters keep their names."""
    encoder = model.encoder
    layers = [stage_layers(encoder.depth, x, mesh.dims.num_stages) for x in mesh.stages]
    for index in set(range(encoder.depth)).difference(*layers):
        encoder.blocks[index] = nn.Identity()
    if mesh.pp_rank:
        tied = mesh.is_last_stage and model.arch.head.tied
        model.embedding = nn.ModuleDict({"tokens": model.embedding.tokens} if tied else {})
    if not mesh.is_last_stage:
        encoder.norm = nn.Identity()
        model.heads = nn.ModuleDict()


def _split_vocabulary(model: Any, tp_mesh: Any) -> None:
    from pretrainer.nn.vocab_parallel import VocabParallelEmbedding, VocabParallelHead, split_rows

    whole = model.embedding.tokens.weight
    tokens = split_rows(whole, tp_mesh)
    model.embedding.tokens = VocabParallelEmbedding(tokens, tp_mesh)
    for kind, head in model.heads.items():
        if isinstance(head, VocabularyHead):
            weight = tokens if head.weight is whole else split_rows(head.weight, tp_mesh)
            model.heads[kind] = VocabParallelHead(head, weight, tp_mesh)


def split_sequences(model: Any, mesh: Mesh) -> None:
    """Apply tensor and context parallelism, each of which gives a rank a slice of the sequence."""
    from torch.distributed.device_mesh import DeviceMesh

    from pretrainer.nn.context_parallel import exchange_after_projections, exchange_before_output
    from pretrainer.nn.sequence_parallel import SequenceSplit
    from pretrainer.nn.tensor_parallel import split_block

    dims = mesh.dims
    tp_mesh = mesh.device_mesh["tp"] if dims.tp > 1 else None
    cp_mesh = DeviceMesh.from_group(mesh.groups["cp"], mesh.device.type) if dims.cp > 1 else None
    index = mesh.cp_rank * dims.tp + mesh.tp_rank
    model.sequence_split = SequenceSplit(cp_mesh, tp_mesh, index, dims.sequence_shards)
    if tp_mesh is not None:
        _split_vocabulary(model, tp_mesh)
    model.encoder.sequence_slice = index, dims.sequence_shards
    head_split = HeadSplit(
        mesh.tp_rank * dims.cp + mesh.cp_rank,
        dims.sequence_shards,
        model.sequence_split.gather_features,
    )
    split_norms(model, head_split)
    local_heads = model.arch.attention.num_heads // dims.sequence_shards
    for block in model.blocks().values():
        if cp_mesh is not None:
            exchange_before_output(block.attention, mesh.groups["cp"])
        if tp_mesh is not None:
            split_block(block, tp_mesh)
        if cp_mesh is not None:
            exchange_after_projections(block.attention, mesh.groups["cp"])
        block.attention.first_head = head_split.rank * local_heads


def split_norms(model: nn.Module, split: HeadSplit) -> None:
    """Tell the norms that span all of a token's heads which of those they are given."""
    for module in model.modules():
        if isinstance(module, AcrossHeadsNorm):
            module.split = split


def _mixtures(model: nn.Module) -> list[MixtureOfExperts]:
    return [module for module in model.modules() if isinstance(module, MixtureOfExperts)]


def split_experts(model: ModelBase, mesh: Mesh) -> None:
    """Place the experts on their own mesh, and leave each expert-parallel rank only its share."""
    mesh.connect_experts()
    if mesh.dims.ep > 1:
        for layer in _mixtures(model):
            layer.keep_experts(mesh.groups["ep"])


def on_expert_mesh(model: ModelBase, mesh: Mesh) -> set[str]:
    """Return the names of the parameters that `split_experts` has placed."""
    if not mesh.dims.has_expert_mesh:
        return set()
    weights = {id(x) for layer in _mixtures(model) for x in layer.experts.parameters()}
    return {name for name, weight in model.named_parameters() if id(weight) in weights}


def gathered_dtype(arch: Architecture, precision: str) -> torch.dtype | None:
    """Return the dtype in which FSDP all-gathers a block, or None for the parameters' dtype.

    Matmuls round the weights to bf16 anyway, so sending them in bf16 halves the traffic.
    """
    return torch.bfloat16 if precision == "bf16" and not arch.hf_model else None


def _untied_vocabulary_modules(model: ModelBase) -> list[nn.Module]:
    """Return the token embeddings and the output heads that share no weight with another module."""
    if model.arch.hf_model:
        return []
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [
        module
        for name, module in model.named_modules()
        if name.endswith("embedding.tokens") or isinstance(module, VocabularyHead)
        if all(uses[id(weight)] == 1 for weight in module.parameters())
    ]


def _unit_maker(mesh: Mesh, device_mesh: Any, replicate: str, shard: str) -> Callable[..., Any]:
    """Return a function that makes a module an FSDP unit over these dimensions of `device_mesh`."""
    from torch.distributed import fsdp

    dim_names = (replicate, shard) if replicate in mesh.groups else (shard,)
    options: dict[str, Any] = {"mesh": device_mesh[dim_names]}
    if mesh.dims.offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
    shared = mesh.shared_memory(shard)

    def make_unit(module: nn.Module, dtype: torch.dtype | None) -> Any:
        reduce_dtype = torch.float32 if dtype else None
        policy = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
        unit: Any = fsdp.fully_shard(module, **options, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)  # the loss is divided by the global count already
        unit.set_force_sum_reduction_for_comms(True)
        if shared:
            unit.set_custom_all_gather(FsdpAllGather(shared))
            unit.set_custom_reduce_scatter(FsdpReduceScatter(shared))
        return unit

    return make_unit


def _make_expert_units(model: ModelBase, mesh: Mesh, dtype: torch.dtype | None) -> list[Any]:
    """Make each layer's experts a unit, if they are on a mesh of their own."""
    if not on_expert_mesh(model, mesh):
        return []
    make_unit = _unit_maker(mesh, mesh.expert_mesh, "expert_replicate", "expert_shard")
    units = []
    for layer in _mixtures(model):
        layer.leave_experts_uncompiled()
        units.append(make_unit(layer.experts, dtype))
    return units


def _prefetch_before_routing(blocks: list[Any]) -> None:
    """Start all-gathers early. The host waits in each expert exchange, so it cannot run ahead."""
    for index, block in enumerate(blocks):
        experts = [block.ffn.experts] if block.is_sparse else []
        block.set_modules_to_forward_prefetch([*experts, *blocks[index + 1 : index + 2]])


def apply_fsdp(model: ModelBase, mesh: Mesh, precision: str) -> FsdpSync:
    """Make each block, an untied embedding and an untied head a unit. The root has the rest."""
    from torch.distributed import fsdp

    if scalars := [name for name, weight in model.named_parameters() if not weight.ndim]:
        raise UserError(
            f"parallel.shard: {scalars[0]} is a scalar, which PyTorch cannot shard. "
            "Set parallel.shard=false."
        )
    make_unit = _unit_maker(mesh, mesh.device_mesh, "dp_replicate", "dp_shard")
    dtype = gathered_dtype(model.arch, precision)
    experts = _make_expert_units(model, mesh, dtype)
    blocks = [make_unit(block, dtype) for block in model.blocks().values()]
    if mesh.dims.ep > 1 and mesh.dims.pp_chunks == 1:  # or the next block may run much later
        _prefetch_before_routing(blocks)
    vocabulary_units = []
    for module in _untied_vocabulary_modules(model):
        if isinstance(module, VocabularyHead):
            unit = make_unit(module, dtype)
            fsdp.register_fsdp_forward_method(unit, "log_probs")
        else:  # a CPU would add up a frequent token's gradients in bf16, where a GPU uses fp32
            unit = make_unit(module, None if mesh.device.type == "cpu" else dtype)
            unit.set_unshard_in_backward(False)
        vocabulary_units.append(unit)
    return FsdpSync(make_unit(model, None), [*experts, *blocks], vocabulary_units)
