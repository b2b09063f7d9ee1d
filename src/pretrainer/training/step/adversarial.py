"""Adding the gradient at perturbed embeddings: FGM (Miyato et al., 2017), PGD (Madry et al., 2018).

The perturbation follows the gradient of the whole update, and each tensor's norm is taken over all
its shards, so neither micro-batches nor ranks change it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.models.parallelize import ParallelModel
from pretrainer.training.config import Adversarial


class Adversary:
    def __init__(self, parallel_model: ParallelModel, config: Adversarial) -> None:
        self.parallel_model, self.epsilon = parallel_model, config.epsilon
        projected = config.name == "pgd"
        self.rounds = value_or(config.steps, 3) if projected else 1
        self.stride = value_or(config.alpha, 0.3) if projected else config.epsilon
        learning = {item.name for item in parallel_model.trainables()}
        self.names = [
            name for name in parallel_model.model.embedding_parameters() if name in learning
        ]
        if not self.names and not parallel_model.mesh.pp_rank:
            raise UserError(
                "train.adversarial follows the gradient of the embeddings, and these are frozen. "
                "Add model.trainable=embeddings, or remove it."
            )

    def _norm(self, name: str, values: Tensor) -> Tensor:
        part = self.parallel_model.shard_specs[name]
        return (part.mean(values.square()) * math.prod(part.shape)).sqrt()

    @torch.no_grad()
    def _push(self, name: str, origin: Tensor) -> None:
        weight = self.parallel_model.weights[name]
        if weight.grad is not None:
            direction = (weight.grad / self._norm(name, weight.grad)).nan_to_num(0, 0, 0)
            shift = weight - origin + self.stride * direction
            weight.copy_(origin + shift * (self.epsilon / self._norm(name, shift)).clamp(max=1))

    def add_gradient(self, again: Callable[[], object]) -> None:
        """The weights have their clean gradient, and `again` computes that of the same batch."""
        weights = self.parallel_model.weights
        clean = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        origins = {name: weights[name].detach().clone() for name in self.names}
        for _ in range(self.rounds):
            for name, origin in origins.items():
                self._push(name, origin)
            self.parallel_model.zero_grad()
            again()
        with torch.no_grad():
            for name, origin in origins.items():
                weights[name].copy_(origin)
            for name, gradient in clean.items():
                last = weights[name].grad
                weights[name].grad = gradient if last is None else last.add_(gradient)
