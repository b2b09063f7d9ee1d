"""The load-balancing loss and the router's z-loss of the native mixture of experts.

A layer's balancing loss is that of Switch Transformer (Fedus et al., 2022): the sum over its
experts of the load times the mean probability, where the mean load is 1. Loads that were counted in
a micro-batch would make the gradient depend on how a step is split, and would force every few
sequences to use all experts. So the gradient takes the loads of the whole previous step, on all
ranks. The loss is then a plain sum over tokens, and an expert may specialise in a kind of text.
"""

import torch
from torch import Tensor

from pretrainer.nn.aux_loss import AuxLossCollector
from pretrainer.nn.config import MoeConfig
from pretrainer.nn.moe.layer import Routing


class ExpertBalancer(AuxLossCollector):
    """Turns a stack's routings into losses, and counts them for the end of the step.

    The stack adds what its blocks return, so activation checkpointing counts nothing twice. Both
    losses are means over the `sparse_layers`.
    """

    def __init__(self, config: MoeConfig, sparse_layers: list[int]) -> None:
        super().__init__()
        self.config = config
        self.sparse_layers = sparse_layers
        self._sums: dict[int, Tensor] = {}

    def _reset_statistics(self) -> None:
        self._sums = {}

    def add(self, layer: int, routing: Routing, load: Tensor, real: Tensor | None) -> None:
        """Add one layer's pass. `load` is from the last step, and `real` is false for padding."""
        config, (logits, probabilities, choices) = self.config, routing
        weights = logits.new_ones(len(logits)) if real is None else real.flatten().float()
        probability_sums = (probabilities * weights[:, None]).sum(0)
        z_loss = (logits.logsumexp(-1).square() * weights).sum()
        balance = ((load - 1) * probability_sums).sum()
        loss = config.load_balancing * balance + config.router_z_loss * z_loss
        self._losses.append(loss / len(self.sparse_layers))

        votes = weights.repeat_interleave(config.top_k)
        counts = torch.zeros_like(load).index_add_(0, choices.flatten(), votes)
        sums = torch.cat([counts, probability_sums.detach(), z_loss.detach()[None]])
        self._sums[layer] = sums + self._sums.get(layer, 0)

    def local_sums(self, device: torch.device) -> Tensor:
        """Return this rank's sums of the step, with a row for each sparse layer of the model."""
        nothing = torch.zeros(2 * self.config.num_experts + 1, device=device)
        return torch.stack([self._sums.get(layer, nothing) for layer in self.sparse_layers])

    def summarize(self, sums: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each sparse layer's loads and the step's metrics, given all ranks' `sums`."""
        counts, probability_sums, z_losses = sums.split(self.config.num_experts, dim=1)
        tokens = probability_sums.sum(1, keepdim=True)
        loads = counts / counts.mean(1, keepdim=True)
        return loads, {
            "aux_loss": (loads * probability_sums / tokens).sum(1).mean(),
            "router_z_loss": (z_losses / tokens).mean(),
            "expert_load_max": loads.max(),
            "expert_load_min": loads.min(),
        }
