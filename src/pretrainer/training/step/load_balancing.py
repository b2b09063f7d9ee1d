"""Adds a mixture of experts' load balancing to the training step of any objective."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from pretrainer.models.hf_wrapper.experts import LoadBalancer, bias_change
from pretrainer.models.hf_wrapper.model import INNER_PREFIX
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.shard_spec import slices

Backward = Callable[[Tensor], None]


class LoadBalancing:
    """Applies the load-balancing loss, and updates the routers' biases after each step."""

    def __init__(self, parallel_model: ParallelModel, balancer: LoadBalancer) -> None:
        self._parallel_model = parallel_model
        self._balancer = balancer

    @contextmanager
    def with_aux_loss(self, backward: Backward, tokens: int) -> Iterator[Backward]:
        """Yield a `backward` that adds the load-balancing loss. `tokens` counts all ranks."""
        with self._balancer.measuring():
            yield lambda loss: backward(loss + self._balancer.take_loss() / tokens)

    def paused(self) -> AbstractContextManager[None]:
        return self._balancer.paused()

    @torch.no_grad()
    def finish_step(self, tokens: int, speed: Tensor) -> dict[str, Tensor]:
        """Update the routers' biases by `speed` times their full change, and return the metrics."""
        parallel_model = self._parallel_model
        loss, loads = self._balancer.totals()
        totals = parallel_model.mesh.global_sum(torch.cat([loss[None], *loads]))
        loads = list(totals[1:].split([len(load) for load in loads]))
        for router, load in zip(self._balancer.routers, loads, strict=True):
            if router.bias and parallel_model.arch.finetuning.trainable == "all":
                name = INNER_PREFIX + router.bias
                weight, spec = parallel_model.weights[name], parallel_model.shard_specs[name]
                change = (speed * bias_change(load)).view(spec.shape)[slices(spec.box)]
                weight += change.to(weight.device)
        busiest = torch.stack([load.max() / load.mean() for load in loads]).max()
        return {"aux_loss": totals[0] / tokens, "expert_load_max": busiest}
