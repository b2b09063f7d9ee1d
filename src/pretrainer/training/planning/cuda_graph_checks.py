"""Rejects `train.cuda_graphs` for a run whose micro-batches cannot be replayed from a graph."""

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.config import ParallelDims
from pretrainer.training.config import Config


def check_cuda_graphs(config: Config, dims: ParallelDims, arch: Architecture | None = None) -> None:
    """Check the layout and the objective, and the model once it is known."""
    if config.train.cuda_graphs is not True:
        return
    name = config.objective.name
    if dims.splits_model or dims.offload:
        raise UserError(
            "train.cuda_graphs needs the whole model on each GPU. Remove it, or set "
            "parallel.shard=false and use no offloading and no tensor, context, expert or pipeline "
            "parallelism."
        )
    if OBJECTIVES[name].step is not Objective.step:
        raise UserError(
            f"train.cuda_graphs: the objective {name} has a `step` of its own, which a graph "
            "would bypass. Remove train.cuda_graphs."
        )
    if OBJECTIVES[name].requirements.has_teacher:
        raise UserError(
            f"train.cuda_graphs: the objective {name} runs a teacher, which is not captured in a "
            "graph. Remove train.cuda_graphs."
        )
    if arch and arch.hf_model:
        raise UserError(
            f"train.cuda_graphs: {arch.family} uses the transformers implementation, whose Python "
            "code may choose other kernels for each batch. Remove train.cuda_graphs."
        )
    if arch and arch.moe.num_experts:
        raise UserError(
            "train.cuda_graphs: the experts' loads are counted outside any graph. Remove "
            "train.cuda_graphs."
        )
