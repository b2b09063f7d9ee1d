"""Adversarial training on the embeddings: FGM (Miyato et al., 2017) and PGD (Madry et al., 2018).

The perturbation follows the gradient of the whole optimizer step, and each tensor's norm is taken
over all of its shards, so it does not depend on the micro-batch size or the parallel layout.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.models.parallelize import ParallelModel
from pretrainer.training.config import AdversarialConfig


class Adversary:
    """Adds the gradient at perturbed embeddings to the clean gradient."""

    def __init__(self, parallel_model: ParallelModel, config: AdversarialConfig) -> None:
        self.parallel_model = parallel_model
        self.epsilon = config.epsilon
        is_pgd = config.name == "pgd"
        self.rounds = value_or(config.steps, 3) if is_pgd else 1
        self.step_size = value_or(config.alpha, 0.3) if is_pgd else config.epsilon
        trainable = {item.name for item in parallel_model.trainables()}
        self.names = [x for x in parallel_model.model.embedding_parameters() if x in trainable]
        if not self.names and not parallel_model.mesh.pp_rank:
            raise UserError(
                "train.adversarial follows the gradient of the embeddings, and these are frozen. "
                "Add model.trainable=embeddings, or remove it."
            )

    def _norm(self, name: str, values: Tensor) -> Tensor:
        spec = self.parallel_model.shard_specs[name]
        return (spec.mean(values.square()) * math.prod(spec.shape)).sqrt()

    @torch.no_grad()
    def _perturb(self, name: str, original: Tensor) -> None:
        """Move a weight along its gradient, staying within `epsilon` of its original value."""
        weight = self.parallel_model.weights[name]
        if weight.grad is not None:
            direction = (weight.grad / self._norm(name, weight.grad)).nan_to_num(0, 0, 0)
            shift = weight - original + self.step_size * direction
            weight.copy_(original + shift * (self.epsilon / self._norm(name, shift)).clamp(max=1))

    def add_gradient(self, compute_gradient: Callable[[], object]) -> None:
        """Add the adversarial gradient to the clean one that the weights already have.

        `compute_gradient` must run the same batch forward and backward again.
        """
        weights = self.parallel_model.weights
        # These are copies, since DDP's gradients are views of buckets that the next pass reuses.
        clean = {name: x.grad.clone() for name, x in weights.items() if x.grad is not None}
        originals = {name: weights[name].detach().clone() for name in self.names}
        for _ in range(self.rounds):
            for name, original in originals.items():
                self._perturb(name, original)
            self.parallel_model.zero_grad()
            compute_gradient()
        with torch.no_grad():
            for name, original in originals.items():
                weights[name].copy_(original)
            for name, gradient in clean.items():
                last = weights[name].grad
                weights[name].grad = gradient if last is None else last.add_(gradient)
