"""The Transformer block and its feed-forward module."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrainer.nn.activations import activate
from pretrainer.nn.attention import Attention, AttentionArgs
from pretrainer.nn.config import AttentionConfig, BlockConfig, FeedForwardConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.kernels import KernelModule
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import MAX_FUSED_INPUT_SIZE, Linear, project
from pretrainer.nn.moe.layer import MixtureOfExperts, Routing
from pretrainer.nn.norm import build_norm
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.selective_checkpoint import selective_contexts

ACTIVATION_MEMORY_BUDGET = 0.6  # measured at hidden size 576: 38% less memory, in the same time


class FeedForward(KernelModule):
    """The MLP of a block, which may be gated as in SwiGLU."""

    column_parallel = ("gate", "up")
    row_parallel = ("output",)

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        ffn, hidden_size = config.ffn, config.hidden_size
        self.activation = ffn.activation
        self.gate = Linear(hidden_size, ffn.intermediate_size, ffn.bias) if ffn.gated else None
        self.up = Linear(hidden_size, ffn.intermediate_size, ffn.bias)
        self.output = Linear(ffn.intermediate_size, hidden_size, ffn.bias)
        self.dropout = Dropout(config.dropout["activation"])
        self.param_specs = {"output.weight": ParamSpec("hidden", is_output=True)}

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate is None:
            inner = activate(self.activation, self.up(hidden), self.kernels)
        else:
            gate, up = project(hidden, (self.gate, self.up))
            inner = activate(self.activation, gate, self.kernels, up)
        return self.output(self.dropout(inner))


# The module for each class of config section. A new kind of layer goes here.
# An attention module is built and called like `Attention`, and a dense feed-forward module like
# `FeedForward`.
ATTENTION_MODULES: dict[type, Callable[..., nn.Module]] = {AttentionConfig: Attention}
FFN_MODULES: dict[type, Callable[[BlockConfig], nn.Module]] = {FeedForwardConfig: FeedForward}


class BlockOutput(NamedTuple):
    hidden: Tensor
    scores: Tensor | None  # for residual attention
    routing: Routing | None  # of a mixture of experts


class Block(KernelModule):
    """One layer: self-attention, cross-attention in a decoder, and a feed-forward module."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        new_norm = partial(build_norm, config.norm, config.hidden_size)
        new_attention = ATTENTION_MODULES[type(config.attention)]
        self.pre_norm = config.norm.position == "pre"
        self.attention_norm = new_norm() if config.attention_norm else nn.Identity()
        self.attention = new_attention(config)
        if config.cross_attention:
            self.cross_norm = new_norm()
            self.cross = new_attention(config, cross=True)
        self.ffn_norm = new_norm()
        self.is_sparse = config.moe is not None
        self.ffn = (MixtureOfExperts if self.is_sparse else FFN_MODULES[type(config.ffn)])(config)
        self.attention_dropout = Dropout(config.dropout["attention_output"])
        self.ffn_dropout = Dropout(config.dropout["ffn_output"])
        self.attention_gain, self.ffn_gain = (  # LayerScale
            nn.Parameter(torch.empty(config.hidden_size)) if config.layer_scale else None
            for _ in range(2)
        )

    def compute(
        self,
        hidden: Tensor,
        self_args: AttentionArgs,
        cross_args: AttentionArgs | None,
        cache: LayerCache | None,
    ) -> BlockOutput:
        """Run the part of `forward` that is compiled.

        Selective checkpointing belongs here, since it has to see the block's operators.
        """
        inputs = self, hidden, self_args, cross_args, cache
        if self.kernels.recompute != "selective":
            return Block._add_branches(*inputs)
        selective = partial(checkpoint, use_reentrant=False, context_fn=selective_contexts)
        if not self.is_sparse:
            return selective(Block._add_branches, *inputs)
        # Nothing of the experts is worth keeping, and FSDP's hooks cannot run under the policy.
        hidden, scores = selective(Block._add_attention, *inputs)
        hidden, routing = checkpoint(Block._add_ffn, self, hidden, use_reentrant=False)
        return BlockOutput(hidden, scores, routing)

    def _branch_input(self, hidden: Tensor, norm: nn.Module) -> Tensor:
        return norm(hidden) if self.pre_norm else hidden

    def _add_branch(
        self, hidden: Tensor, branch: Tensor, norm: nn.Module, scale: Tensor | None, drop: Dropout
    ) -> Tensor:
        hidden = hidden + drop(branch if scale is None else branch * scale)
        return hidden if self.pre_norm else norm(hidden)

    def _add_attention(
        self,
        hidden: Tensor,
        self_args: AttentionArgs,
        cross_args: AttentionArgs | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor | None]:
        norm, drop = self.attention_norm, self.attention_dropout
        branch, scores = self.attention(self._branch_input(hidden, norm), self_args, cache)
        hidden = self_args.select_outputs(hidden)
        hidden = self._add_branch(hidden, branch, norm, self.attention_gain, drop)
        if cross_args is not None:
            branch, _ = self.cross(self._branch_input(hidden, self.cross_norm), cross_args, cache)
            hidden = self._add_branch(hidden, branch, self.cross_norm, None, drop)
        return hidden, scores

    def _add_ffn(self, hidden: Tensor) -> tuple[Tensor, Routing | None]:
        norm = self.ffn_norm
        outputs = self.ffn(self._branch_input(hidden, norm))
        branch, routing = outputs if self.is_sparse else (outputs, None)
        return self._add_branch(hidden, branch, norm, self.ffn_gain, self.ffn_dropout), routing

    def _add_branches(
        self,
        hidden: Tensor,
        self_args: AttentionArgs,
        cross_args: AttentionArgs | None,
        cache: LayerCache | None,
    ) -> BlockOutput:
        hidden, scores = self._add_attention(hidden, self_args, cross_args, cache)
        hidden, routing = self._add_ffn(hidden)
        return BlockOutput(hidden, scores, routing)

    def forward(
        self,
        hidden: Tensor,
        self_args: AttentionArgs,
        cross_args: AttentionArgs | None = None,
        cache: LayerCache | None = None,
    ) -> BlockOutput:
        kernels = self.kernels
        compute: Callable[..., BlockOutput] = Block.compute
        if kernels.compile:
            wide = hidden.shape[-1] > MAX_FUSED_INPUT_SIZE and hidden.device.type == "cpu"
            save_memory = wide and not kernels.recompute
            compute = _compiled_block(save_memory)
        if kernels.recompute is True:
            compute = partial(checkpoint, compute, use_reentrant=False)
        return compute(self, hidden, self_args, cross_args, cache)


@cache
def _compiled_block(save_memory: bool) -> Callable[..., BlockOutput]:
    """Compile `Block.compute`. Blocks that are alike share one graph, whatever the depth.

    With `save_memory`, the backward pass recomputes what is cheap beside a wide block's matmuls.
    """
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as functorch_config

    compiled = torch.compile(Block.compute, dynamic=False)
    # Without guards on hooks, a block that has a hook would reuse a graph traced without it.
    compiled = dynamo_config.patch(skip_nnmodule_hook_guards=False)(compiled)
    # On CUDA, recomputed dropout would draw from generators of the graph's own, which ignore the
    # step's seed and are in no checkpoint.
    settings: dict[str, float] = {"graphsafe_rng_functionalization": False}
    if save_memory:
        settings["activation_memory_budget"] = ACTIVATION_MEMORY_BUDGET
    return functorch_config.patch(settings)(compiled)
