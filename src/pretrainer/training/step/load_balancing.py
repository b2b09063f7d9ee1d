"""The trainer's side of load balancing, for a mixture of experts under any objective."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from pretrainer.models.hf_wrapper.experts import LoadBalancer, bias_change
from pretrainer.models.hf_wrapper.model import INNER
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.shard_spec import slices

Backward = Callable[[Tensor], None]


class Balancing:
    def __init__(self, parallel_model: ParallelModel, balancer: LoadBalancer) -> None:
        self._placed, self._balancer = parallel_model, balancer

    @contextmanager
    def added_to(self, backward: Backward, tokens: int) -> Iterator[Backward]:
        """Yield a `backward` that adds the load-balancing loss. `tokens` are those of all ranks."""
        with self._balancer.measuring():
            yield lambda loss: backward(loss + self._balancer.take_loss() / tokens)

    def paused(self) -> AbstractContextManager[None]:
        return self._balancer.paused()

    @torch.no_grad()
    def finish_step(self, tokens: int, rate: Tensor) -> dict[str, Tensor]:
        """Move the routers' biases at `rate` times the full speed, and return the metrics."""
        parallel_model, (loss, loads) = self._placed, self._balancer.totals()
        totals = parallel_model.mesh.global_sum(torch.cat([loss[None], *loads]))
        loads = list(totals[1:].split([len(load) for load in loads]))
        for router, load in zip(self._balancer.routers, loads, strict=True):
            if router.bias and parallel_model.arch.finetuning.trainable == "all":
                name = INNER + router.bias
                weight, part = parallel_model.weights[name], parallel_model.shard_specs[name]
                change = (rate * bias_change(load)).view(part.shape)[slices(part.box)]
                weight += change.to(weight.device)
        busiest = torch.stack([load.max() / load.mean() for load in loads]).max()
        return {"aux_loss": totals[0] / tokens, "expert_load_max": busiest}
