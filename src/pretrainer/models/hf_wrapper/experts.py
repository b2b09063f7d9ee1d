"""Mixtures of experts in `transformers`: their routers, their sizes and their load balancing.

A class of `transformers` computes its load-balancing loss only on request, over one micro-batch,
and many have none. So the routers' outputs are recorded here, and all families are treated alike.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DEFAULT_COEFFICIENT = 0.001  # the usual one in `transformers`
BIAS_RATE = 0.001  # per step, as in DeepSeek-V3
# The families have many names for the same things.
COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha", "moe_loss_weight")
_COUNT_NAMES = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K_NAMES = ("top_k", "moe_top_k", "top_k_experts")
_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


def _first_number(owners: Iterable[Any], names: Iterable[str]) -> Any:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if type(value) in (int, float)), None)


@dataclass(frozen=True)
class Router:
    name: str
    module: nn.Module
    logits_index: int  # among the module's outputs
    experts: int
    top_k: int
    expert_weights: int  # the parameters of all its experts, without the shared ones
    bias: str | None  # the name of the weight that shifts its choice, if it has one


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
    usual_top_k = 2 if "Top2" in type(module).__name__ else 1
    return Router(
        name,
        module,
        logits_index,
        experts=_first_number(owners, _COUNT_NAMES) or 1,
        top_k=_first_number(owners, _TOP_K_NAMES) or usual_top_k,
        expert_weights=sum(weight.numel() for weight in routed),
        bias=next((key for key in stored if key.endswith(_BIAS_NAMES)), None),
    )


def _ffn_config(config: Any) -> list[Any]:
    """DBRX keeps the keys of its experts in a config of their own."""
    return [config.ffn_config] if hasattr(config, "ffn_config") else []


def find_routers(model: nn.Module) -> list[Router]:
    """Find the modules that the model's classes name as the source of their `router_logits`."""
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


def idle_weights(routers: Iterable[Router]) -> int:
    """Count the parameters of the experts that a token is not sent to."""
    return sum(x.expert_weights * max(0, x.experts - x.top_k) // x.experts for x in routers)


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


class LoadBalancer:
    """Turns what the routers did in each forward pass into a loss and a count of tokens.

    The loss is that of Switch Transformer (Fedus et al., 2022), at the scale that it has in
    `transformers`: even loads give `top_k`. It is taken for each layer and each row, so that it
    depends on neither micro-batches nor ranks. A router with a bias is balanced by moving that
    (Wang et al., 2024), and gets the loss as well only if its config has a coefficient.
    """

    def __init__(self, model: Any, routers: list[Router]) -> None:
        self.routers, config = routers, model.config.get_text_config()
        self.coefficient = _first_number((config, *_ffn_config(config)), COEFFICIENT_NAMES)
        if self.coefficient is None:
            self.coefficient = 0.0 if any(x.bias for x in routers) else DEFAULT_COEFFICIENT
        self.z_coefficient = getattr(config, "router_z_loss_coef", 0.0)
        self._calls: list[tuple[int, Any]] = []
        self._listening = self._measuring = False
        self._losses: list[Tensor] = []
        self._loads: dict[int, Tensor] = {}
        self._balance_sum: Any = 0.0
        for number, router in enumerate(routers):
            router.module.register_forward_hook(self._hook(number))

    def _hook(self, number: int) -> Any:
        # It computes nothing, since activation checkpointing would have to repeat that.
        def record(module: nn.Module, inputs: Any, outputs: Any) -> None:
            if self._listening:
                self._calls.append((number, outputs))

        return torch.compiler.disable(record)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Count the forward passes inside as one optimizer step."""
        self._measuring, self._loads, self._balance_sum = True, {}, 0.0
        try:
            yield
        finally:
            self._measuring, self._losses = False, []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the passes inside, which only keep a rank in step with the others."""
        before, self._measuring = self._measuring, False
        try:
            yield
        finally:
            self._measuring = before

    @contextmanager
    def forward_pass(self, real: Mapping[str, Tensor]) -> Iterator[None]:
        """Record one pass. `real` marks the tokens of the `encoder` and of any `decoder`."""
        self._listening = self._measuring and torch.is_grad_enabled()
        try:
            yield
            calls = self._calls
        finally:
            self._listening, self._calls = False, []
        for stack, mask in real.items():
            own = [call for call in calls if self._stack_of(call[0], real) == stack]
            for number, outputs in own:
                self._add(number, outputs, mask.float(), share=1 / len(own))

    def _stack_of(self, number: int, real: Mapping[str, Tensor]) -> str:
        in_decoder = "decoder" in self.routers[number].name.split(".")
        return "decoder" if in_decoder and "decoder" in real else "encoder"

    def _add(self, number: int, outputs: Any, real: Tensor, share: float) -> None:
        """Add one layer's losses, each row's weighted by its real tokens."""
        logits, choices = _logits_and_choices(self.routers[number], outputs)
        (rows, length), experts = real.shape, logits.shape[1]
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
        self._loads[number] = loads.sum(0) + self._loads.get(number, 0)

    def take_loss(self) -> Any:
        """Return the loss of the passes since the last call, summed over their tokens."""
        losses, self._losses = self._losses, []
        return sum(losses)

    def totals(self) -> tuple[Tensor, list[Tensor]]:
        """Return the step's loss without its coefficient, and each router's tokens per expert."""
        return self._balance_sum, [self._loads[number] for number in range(len(self.routers))]


def bias_change(loads: Tensor) -> Tensor:
    """Return the step that favours the experts with less than the mean load."""
    direction = (loads.mean() - loads).sign()
    return BIAS_RATE * (direction - direction.mean())
