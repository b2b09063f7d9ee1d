"""Ends a mixture of experts' optimizer step: updates what balances it, and gives its metrics."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.models.hf_wrapper.experts import LoadBalancer, bias_change
from pretrainer.models.hf_wrapper.model import INNER_PREFIX
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.moe.balancing import ExpertBalancer
from pretrainer.parallel.shard_spec import slices


def _store_loads(
    parallel_model: ParallelModel, balancer: ExpertBalancer, speed: Tensor
) -> dict[str, Tensor]:
    """Give each of this rank's layers the loads that its next step balances."""
    mesh = parallel_model.mesh
    loads, metrics = balancer.summarize(mesh.global_sum(balancer.local_sums(mesh.device)))
    blocks: dict[str, Any] = parallel_model.model.blocks()
    for layer, load in zip(balancer.sparse_layers, loads, strict=True):
        if block := blocks.get(f"encoder.blocks.{layer}"):  # or it is in another pipeline stage
            block.ffn.load.copy_(torch.where(speed > 0, load, block.ffn.load))
    return metrics


def _move_biases(
    parallel_model: ParallelModel, balancer: LoadBalancer, tokens: int, speed: Tensor
) -> dict[str, Tensor]:
    """Update the biases of a `transformers` model's routers, if they have any."""
    loss, loads = balancer.totals()
    totals = parallel_model.mesh.global_sum(torch.cat([loss[None], *loads]))
    loads = list(totals[1:].split([len(load) for load in loads]))
    for router, load in zip(balancer.routers, loads, strict=True):
        if router.bias and parallel_model.arch.finetuning.trainable == "all":
            name = INNER_PREFIX + router.bias
            weight, spec = parallel_model.weights[name], parallel_model.shard_specs[name]
            change = (speed * bias_change(load)).view(spec.shape)[slices(spec.box)]
            weight += change.to(weight.device)
    relative = torch.cat([load / load.mean() for load in loads])
    return {
        "aux_loss": totals[0] / tokens,
        "expert_load_max": relative.max(),
        "expert_load_min": relative.min(),
    }


@torch.no_grad()
def finish_balancing(
    parallel_model: ParallelModel, tokens: int, speed: Tensor
) -> dict[str, Tensor]:
    """Return the step's metrics, of which a dense model has none. All ranks must call this.

    `speed` is the learning rate over its peak. A step at 0, such as a skipped one, leaves no trace.
    """
    balancer = parallel_model.model.balancer
    if isinstance(balancer, ExpertBalancer):
        return _store_loads(parallel_model, balancer, speed)
    if isinstance(balancer, LoadBalancer):
        return _move_biases(parallel_model, balancer, tokens, speed)
    return {}
