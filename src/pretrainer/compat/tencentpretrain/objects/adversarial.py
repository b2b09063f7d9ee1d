"""FGM and PGD for any module, in a training loop of one's own."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn


class _Adversary:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._origins = model, dict[str, Tensor]()

    def _weights(self, part: str) -> Iterator[tuple[str, Tensor]]:
        return (
            (name, x)
            for name, x in self.model.named_parameters()
            if x.requires_grad and part in name
        )

    @torch.no_grad()
    def _push(self, part: str, stride: float, reach: float = math.inf) -> None:
        for name, weight in self._weights(part):
            origin = self._origins.setdefault(name, weight.detach().clone())
            if weight.grad is not None and (length := weight.grad.norm()) > 0:
                shift = weight - origin + stride * weight.grad / length
                weight.copy_(origin + shift * (reach / shift.norm()).clamp(max=1))

    @torch.no_grad()
    def _restore(self, part: str) -> None:
        for name, weight in self._weights(part):
            weight.copy_(self._origins[name])
        self._origins.clear()


class FGM(_Adversary):
    """`emd_name` is spelt as that tool spells it."""

    def attack(self, epsilon: float = 1.0, emd_name: str = "embedding") -> None:
        self._origins.clear()
        self._push(emd_name, epsilon)

    def restore(self, emd_name: str = "embedding") -> None:
        self._restore(emd_name)


class PGD(_Adversary):
    def attack(
        self,
        epsilon: float = 1.0,
        alpha: float = 0.3,
        emb_name: str = "embedding",
        is_first_attack: bool = False,
    ) -> None:
        if is_first_attack:
            self._origins.clear()
        self._push(emb_name, alpha, epsilon)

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
