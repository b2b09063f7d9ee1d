"""FGM and PGD adversarial training for any `nn.Module`, with TencentPretrain's interface."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn


class _Adversary:
    """Perturbs the trainable weights whose names contain `pattern`, and restores them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._originals: dict[str, Tensor] = {}

    def _weights(self, pattern: str) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and pattern in name:
                yield name, weight

    @torch.no_grad()
    def _perturb(self, pattern: str, step_size: float, radius: float = math.inf) -> None:
        """Step along the normalised gradient, staying within `radius` of the original weights."""
        for name, weight in self._weights(pattern):
            original = self._originals.setdefault(name, weight.detach().clone())
            if weight.grad is not None and (grad_norm := weight.grad.norm()) > 0:
                shift = weight - original + step_size * weight.grad / grad_norm
                weight.copy_(original + shift * (radius / shift.norm()).clamp(max=1))

    @torch.no_grad()
    def _restore(self, pattern: str) -> None:
        for name, weight in self._weights(pattern):
            weight.copy_(self._originals[name])
        self._originals.clear()


class FGM(_Adversary):
    """The fast gradient method, a one-step attack. `emd_name` is TencentPretrain's spelling."""

    def attack(self, epsilon: float = 1.0, emd_name: str = "embedding") -> None:
        self._originals.clear()
        self._perturb(emd_name, epsilon)

    def restore(self, emd_name: str = "embedding") -> None:
        self._restore(emd_name)


class PGD(_Adversary):
    """Projected gradient descent: steps of size `alpha`, within `epsilon` of the weights."""

    def attack(
        self,
        epsilon: float = 1.0,
        alpha: float = 0.3,
        emb_name: str = "embedding",
        is_first_attack: bool = False,
    ) -> None:
        if is_first_attack:
            self._originals.clear()
        self._perturb(emb_name, alpha, epsilon)

    def restore(self, emb_name: str = "embedding") -> None:
        self._restore(emb_name)

    def backup_grad(self) -> None:
        self._gradients = {
            name: x.grad.clone() for name, x in self._weights("") if x.grad is not None
        }

    def restore_grad(self) -> None:
        for name, weight in self._weights(""):
            weight.grad = self._gradients.get(name)


str2adv = {"fgm": FGM, "pgd": PGD}
