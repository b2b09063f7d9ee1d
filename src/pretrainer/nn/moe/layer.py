"""A feed-forward layer of gated experts, of which a router chooses a few for each token."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.activations import activate
from pretrainer.nn.config import BlockConfig, MoeConfig
from pretrainer.nn.kernels import KernelModule
from pretrainer.nn.linear import matmul_dtype
from pretrainer.nn.moe.expert_parallel import run_on_owners
from pretrainer.nn.moe.grouped_matmul import grouped_linear
from pretrainer.nn.moe.grouping import combine, dispatch, group_by_expert
from pretrainer.nn.param_spec import ParamSpec


class Routing(NamedTuple):
    """What a router has decided in one forward pass."""

    logits: Tensor  # (tokens, experts)
    probabilities: Tensor  # (tokens, experts)
    choices: Tensor  # (tokens, top_k)


class Router(nn.Module):
    """Scores the experts in fp32, since rounding would change the choices.

    It is not an `nn.Linear`, so that LoRA and float8 leave it alone.
    """

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), self.weight.float())


class Experts(KernelModule):
    """This rank's experts.

    Each weight is one matrix, with the experts' matrices below each other. So FSDP shards it evenly
    by rows, even over more ranks than there are experts.
    """

    def __init__(self, hidden_size: int, moe: MoeConfig, activation: str) -> None:
        super().__init__()
        count, inner_size = moe.num_experts, moe.intermediate_size
        self.activation = activation
        self.gate = nn.Parameter(torch.empty(count * inner_size, hidden_size))
        self.up = nn.Parameter(torch.empty(count * inner_size, hidden_size))
        self.output = nn.Parameter(torch.empty(count * hidden_size, inner_size))
        self.param_specs = {
            name: ParamSpec("hidden", is_output=name == "output", matrices=count)
            for name in ("gate", "up", "output")
        }

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Run each expert on its group of `rows`. The groups stop at `ends`."""

        def apply(inputs: Tensor, weight: Tensor) -> Tensor:
            matrices = weight.unflatten(0, (len(ends), -1))
            return grouped_linear(inputs, matrices, ends, self.kernels.matmul)

        gate, up = apply(rows, self.gate), apply(rows, self.up)
        return apply(activate(self.activation, gate, self.kernels, up), self.output)


def _run_experts(layer: "MixtureOfExperts", rows: Tensor, ends: Tensor) -> Tensor:
    if layer.expert_group is None:
        return layer.experts(rows, ends)
    return run_on_owners(rows, ends, layer.experts, layer.expert_group)


@cache
def _uncompiled_run_experts() -> Any:
    """Wrap `_run_experts` on first use, since that imports the compiler, which takes a second."""
    return torch.compiler.disable(_run_experts)


class MixtureOfExperts(nn.Module):
    """Sends each token to its `top_k` likeliest experts, and drops none."""

    load: Tensor

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        assert config.moe is not None
        self.config = config.moe
        self.router = Router(config.hidden_size, config.moe.num_experts)
        self.experts = Experts(config.hidden_size, config.moe, config.ffn.activation)
        self.expert_group: dist.ProcessGroup | None = None  # under expert parallelism
        self._run_experts = _run_experts
        # Each expert's tokens in the last optimizer step, over the mean. See balancing.py.
        self.register_buffer("load", torch.ones(config.moe.num_experts, device="cpu"))

    def keep_experts(self, group: dist.ProcessGroup) -> None:
        """Hold only this rank's share of the experts. Their weights must be on the meta device."""
        self.expert_group = group
        for name, weight in list(self.experts.named_parameters()):
            share = weight.new_empty(len(weight) // group.size(), weight.shape[1])
            setattr(self.experts, name, nn.Parameter(share, weight.requires_grad))
        self.leave_experts_uncompiled()

    def leave_experts_uncompiled(self) -> None:
        """Interrupt a compiled block at its experts.

        Neither FSDP's hooks nor an exchange whose sizes depend on the data can be compiled.
        """
        self._run_experts = _uncompiled_run_experts()

    def forward(self, hidden: Tensor) -> tuple[Tensor, Routing]:
        config, tokens = self.config, hidden.flatten(0, -2)
        logits = self.router(tokens)
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(config.top_k)
        if config.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        grouping = group_by_expert(choices, config.num_experts, padded=self.expert_group is None)
        rows = dispatch(tokens.to(matmul_dtype(tokens)), grouping)
        outputs = combine(self._run_experts(self, rows, grouping.ends), weights, grouping)
        return outputs.view_as(hidden), Routing(logits, probabilities, choices)
