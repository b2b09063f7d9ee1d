"""Finds the routers of a `transformers` mixture of experts, and balances the experts' loads.

A `transformers` class computes its load-balancing loss only on request and over one micro-batch,
and many classes have none. So the router outputs are recorded here, and all model types are treated
alike.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.nn.aux_loss import AuxLossCollector

DEFAULT_COEFFICIENT = 0.001  # the usual one in `transformers`
BIAS_RATE = 0.001  # per step, as in DeepSeek-V3
# The model types have many names for the same things.
COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha", "moe_loss_weight")
_COUNT_NAMES = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K_NAMES = ("top_k", "moe_top_k", "top_k_experts")
_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


def _first_number(owners: Iterable[Any], names: Iterable[str]) -> Any:
    """Return the first numeric attribute of any of `owners` that has one of these `names`."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if type(value) in (int, float)), None)


@dataclass(frozen=True)
class Router:
    """The router of one mixture-of-experts layer."""

    name: str
    module: nn.Module
    logits_index: int  # among the module's outputs
    experts: int
    top_k: int
    expert_weights: int  # the number of parameters in the layer's routed experts
    bias: str | None  # the name of the bias that steers the choice of experts, if there is one


def _describe_router(model: Any, name: str, logits_index: int) -> Router:
    layer_name = name.rpartition(".")[0]
    module, layer = model.get_submodule(name), model.get_submodule(layer_name)
    config = model.config.get_text_config()
    owners = (module, layer, getattr(layer, "experts", None), config, *_ffn_config(config))
    weights = dict(layer.named_parameters())
    routed = [
        weight
        for key, weight in weights.items()
        if key.startswith("experts.") or (weight.ndim == 3 and "shared" not in key)
    ]
    stored = layer.state_dict(prefix=f"{layer_name}.")
    default_top_k = 2 if "Top2" in type(module).__name__ else 1
    return Router(
        name,
        module,
        logits_index,
        experts=_first_number(owners, _COUNT_NAMES) or 1,
        top_k=_first_number(owners, _TOP_K_NAMES) or default_top_k,
        expert_weights=sum(weight.numel() for weight in routed),
        bias=next((key for key in stored if key.endswith(_BIAS_NAMES)), None),
    )


def _ffn_config(config: Any) -> list[Any]:
    """List the sub-config in which DBRX keeps its expert settings, if there is one."""
    return [config.ffn_config] if hasattr(config, "ffn_config") else []


def find_routers(model: nn.Module) -> list[Router]:
    """Find the modules that the model's classes declare as the source of `router_logits`."""
    indices = {
        recorder.target_class: recorder.index
        for module in model.modules()
        for key, recorder in (getattr(module, "_can_record_outputs", None) or {}).items()
        if key.endswith("router_logits") and hasattr(recorder, "target_class")
    }
    return [
        _describe_router(model, name, indices[type(module)])
        for name, module in model.named_modules()
        if type(module) in indices
    ]


def count_inactive_parameters(routers: Iterable[Router]) -> int:
    """Count the parameters of the experts that a token is not routed to."""
    return sum(
        router.expert_weights * max(0, router.experts - router.top_k) // router.experts
        for router in routers
    )


def _logits_and_choices(router: Router, outputs: Any) -> tuple[Tensor, Tensor]:
    """Return (tokens, experts) logits and the (tokens, top_k) experts that were chosen."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    logits = outputs[router.logits_index if len(outputs) > 1 else 0].flatten(0, -2).float()
    logits = logits[:, : router.experts]  # Zaya has a further logit, for skipping the layer
    if type(router.module).__name__.startswith("Gemma4"):  # which returns probabilities
        logits = logits.clamp(min=1e-30).log()
    if len(outputs) > 2 and outputs[2].dtype == torch.int64:
        return logits, outputs[2].flatten(0, -2)
    return logits, logits.topk(min(router.top_k, logits.shape[1])).indices


class LoadBalancer(AuxLossCollector):
    """Computes the load-balancing loss and the tokens per expert from the routers' outputs.

    The loss is that of Switch Transformer (Fedus et al., 2022), scaled as in `transformers`: even
    loads give `top_k`. It is computed for each layer and each sequence, so it depends on neither
    micro-batches nor ranks. A router with a bias is balanced by adjusting the bias (Wang et al.,
    2024), and also gets the loss only if its config has a coefficient.
    """

    def __init__(self, model: Any, routers: list[Router]) -> None:
        super().__init__()
        self.routers = routers
        config = model.config.get_text_config()
        self.coefficient = _first_number((config, *_ffn_config(config)), COEFFICIENT_NAMES)
        if self.coefficient is None:
            self.coefficient = (
                0.0 if any(router.bias for router in routers) else DEFAULT_COEFFICIENT
            )
        self.z_coefficient = getattr(config, "router_z_loss_coef", 0.0)
        self._calls: list[tuple[int, Any]] = []
        self._recording = False
        self._loads: dict[int, Tensor] = {}
        self._balance_sum: Any = 0.0
        for index, router in enumerate(routers):
            router.module.register_forward_hook(self._hook(index))

    def _hook(self, index: int) -> Any:
        # The hook only stores outputs, since activation checkpointing would repeat any computation.
        def record(module: nn.Module, inputs: Any, outputs: Any) -> None:
            if self._recording:
                self._calls.append((index, outputs))

        return torch.compiler.disable(record)

    def _reset_statistics(self) -> None:
        self._loads = {}
        self._balance_sum = 0.0

    @contextmanager
    def forward_pass(self, real: Mapping[str, Tensor]) -> Iterator[None]:
        """Record one forward pass. `real` marks non-padding tokens, by `encoder` or `decoder`."""
        self._recording = self.is_collecting
        try:
            yield
            calls = self._calls
        finally:
            self._recording = False
            self._calls = []
        for stack, mask in real.items():
            stack_calls = [call for call in calls if self._stack_of(call[0], real) == stack]
            for index, outputs in stack_calls:
                self._add(index, outputs, mask.float(), share=1 / len(stack_calls))

    def _stack_of(self, index: int, real: Mapping[str, Tensor]) -> str:
        in_decoder = "decoder" in self.routers[index].name.split(".")
        return "decoder" if in_decoder and "decoder" in real else "encoder"

    def _add(self, index: int, outputs: Any, real: Tensor, share: float) -> None:
        """Add one layer's losses, weighting each sequence by its number of non-padding tokens."""
        logits, choices = _logits_and_choices(self.routers[index], outputs)
        rows, length = real.shape
        experts = logits.shape[1]
        logits, choices = logits.view(rows, length, -1), choices.reshape(rows, length, -1)
        votes = real[:, :, None].expand_as(choices).flatten(1)
        loads = real.new_zeros(rows, experts).scatter_add_(1, choices.flatten(1), votes)
        probabilities = (logits.softmax(-1) * real[:, :, None]).sum(1)
        by_row = experts * (loads * probabilities).sum(1) / real.sum(1).clamp(min=1)
        balance = share * by_row.sum()
        if self.coefficient:
            self._losses.append(self.coefficient * balance)
        if self.z_coefficient:
            z_loss = (logits.logsumexp(-1).square() * real).sum()
            self._losses.append(self.z_coefficient * share * z_loss)
        self._balance_sum = self._balance_sum + balance.detach()
        self._loads[index] = loads.sum(0) + self._loads.get(index, 0)

    def totals(self) -> tuple[Tensor, list[Tensor]]:
        """Return the step's loss without its coefficient, and each router's tokens per expert."""
        return self._balance_sum, [self._loads[index] for index in range(len(self.routers))]


def bias_change(loads: Tensor) -> Tensor:
    """Return the update of a router's bias that favours the experts with below-average load."""
    direction = (loads.mean() - loads).sign()
    return BIAS_RATE * (direction - direction.mean())
