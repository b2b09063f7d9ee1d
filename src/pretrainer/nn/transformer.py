"""A stack of Transformer blocks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.nn.attention_backends.args import AttentionArgs
from pretrainer.nn.attention_backends.choice import AttentionCall, choose_backend
from pretrainer.nn.attention_backends.prepare import prepare_args
from pretrainer.nn.block import Block
from pretrainer.nn.config import BlockConfig, StackConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.kernels import KernelModule
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.masks import Mask, cross_attention_mask, self_attention_mask
from pretrainer.nn.moe.balancing import ExpertBalancer
from pretrainer.nn.norm import build_norm
from pretrainer.nn.param_spec import BIAS_TABLE_LR_SCALE, ParamSpec
from pretrainer.nn.positions import PositionBias, alibi_slopes, relative_buckets
from pretrainer.nn.rotary import rotation
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


def _matmul_dtype(device: torch.device) -> torch.dtype:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.float32


def _scatter_states(states: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
    """Put each state at its index in a tensor of `shape`. An index may occur twice."""
    order = torch.arange(len(indices), device=indices.device)
    sources = indices.new_zeros(shape[:2].numel()).scatter_reduce(0, indices, order, "amax")
    return states[0].index_select(0, sources).view(shape)


class Transformer(KernelModule):
    """A stack of blocks, which also builds their attention masks, biases and rotary angles."""

    def __init__(self, config: StackConfig, balancer: ExpertBalancer | None = None) -> None:
        super().__init__()
        self.config = config
        self.balancer = balancer
        self.sequence_slice = 0, 1  # which slice of each sequence this rank has, and of how many
        self.depth = len(config.blocks)
        self.stage_layers = range(self.depth)  # the layers of the pipeline stage that runs next
        distinct = config.blocks[:1] if config.share_layers else config.blocks
        self.blocks = nn.ModuleList(map(Block, distinct))

        positions, attention = config.positions, config.blocks[0].attention
        bias_spec = partial(ParamSpec, "embedding", is_score_bias=True)
        self.param_specs = {}
        self.distances = None  # T5's relative position bias
        if "relative" in positions.kinds:
            self.distances = nn.Embedding(positions.relative_buckets, attention.num_heads)
            undo_scale = attention.head_dim**0.5 if attention.scaled else 1
            self.param_specs["distances.weight"] = bias_spec(BIAS_TABLE_LR_SCALE * undo_scale)
        self.offsets = nn.ModuleList()  # BEiT's bias for the offset between two patches
        if config.patch_grid:
            rows, columns = config.patch_grid
            num_offsets = (2 * rows - 1) * (2 * columns - 1) + 3
            for index in range(self.depth if positions.grid_per_layer else 1):
                self.offsets.append(nn.Embedding(num_offsets, attention.num_heads))
                self.param_specs[f"offsets.{index}.weight"] = bias_spec(BIAS_TABLE_LR_SCALE)
        pre_norm = config.norm.position == "pre"
        self.norm = build_norm(config.norm, config.hidden_size) if pre_norm else nn.Identity()
        self.output_dropout = Dropout(config.output_dropout)

    def _position_bias(self, mask: Mask) -> PositionBias | None:
        """Return ALiBi and the relative position bias, which all layers share."""
        positions, attention = self.config.positions, self.config.blocks[0].attention
        if not positions.has_attention_bias:
            return None
        alibi = "alibi" in positions.kinds
        bias = PositionBias(alibi_slopes(attention.num_heads, mask.device) if alibi else None)
        if self.distances is None:
            return bias
        offsets = torch.arange(mask.keys - 1, -mask.keys, -1, device=mask.device)
        buckets = relative_buckets(positions, offsets, self.config.mask != "causal")
        return bias.with_distance_table(self.distances(buckets).T * attention.score_scale)

    def _add_grid_bias(self, args: AttentionArgs, layer: int, hidden: Tensor) -> AttentionArgs:
        assert self.config.patch_grid is not None
        rows, columns = grid = self.config.patch_grid
        embedding: Any = self.offsets[layer % len(self.offsets)]
        table = embedding(torch.arange(embedding.num_embeddings, device=hidden.device)).float()
        if args.backend in ("flex", "chunked"):
            shared = args.position_bias or PositionBias()
            return args._replace(position_bias=shared._replace(by_offset=table, grid=grid))
        heads, keys = range(table.shape[1]), range(1 + rows * columns)
        queries = range(1) if args.first_only else keys
        bias = PositionBias(by_offset=table, grid=grid).dense(heads, queries, keys)
        return args._replace(bias=bias if args.bias is None else bias + args.bias)

    def _prepare(
        self, block: BlockConfig, mask: Mask, bias: PositionBias | None, cached: bool
    ) -> AttentionArgs:
        """Choose a layer's backend, and convert the mask and the bias for it."""
        call = AttentionCall(
            block,
            mask,
            frozenset() if mask.cross else self.config.biases,
            self.kernels,
            _matmul_dtype(mask.device),
            self.training,
            torch.are_deterministic_algorithms_enabled(),
            cached,
        )
        backend = choose_backend(call, call.works)
        return prepare_args(backend, mask, bias, block.attention, self.kernels.compile)

    def attention_args(
        self,
        sequences: SequenceBatch,
        kv_cache: Sequence[LayerCache] | None = None,
        first_only: bool = False,
    ) -> list[AttentionArgs]:
        """Return each layer's self-attention arguments. Layers that are alike share their tensors.

        With `first_only`, the last layer has only each row's first query, where that is supported.
        """
        config, unpadded, cached = self.config, sequences.unpadded, bool(kv_cache)
        mask = self_attention_mask(sequences, config.mask, kv_cache[0].length if kv_cache else 0)
        bias = self._position_bias(mask)
        rotary = "rotary" in config.positions.kinds

        @cache
        def rotation_for(head_dim: int, base: float) -> Any:
            position_ids = unpad(sequences.position_ids, unpadded)
            return rotation(config.positions, head_dim, base, position_ids)

        layer_args = []
        prepared: dict[tuple[Any, ...], AttentionArgs] = {}
        for block in config.blocks:
            key = block.attention, block.window, block.rope_base, block.dropout["attention"]
            if (args := prepared.get(key)) is None:
                args = self._prepare(block, mask.with_window(block.window), bias, cached)
                if rotary:
                    angles = rotation_for(block.attention.head_dim, block.rope_base)
                    args = args._replace(rotation=angles)
                prepared[key] = args
            layer_args.append(args)
        if first_only and config.mask == "fully_visible" and not rotary and unpadded is None:
            last = config.blocks[-1]
            first_query = replace(mask.with_window(last.window), queries=1)
            layer_args[-1] = self._prepare(last, first_query, bias, cached)._replace(
                first_only=True
            )
        return layer_args

    def cross_attention_args(
        self, sequences: SequenceBatch, source: SequenceBatch, memory: Tensor, cached: bool = False
    ) -> AttentionArgs:
        """Return the arguments with which `sequences` attend to `memory`, the encoded `source`."""
        mask = cross_attention_mask(sequences, source)
        return self._prepare(self.config.blocks[0], mask, None, cached)._replace(memory=memory)

    def _real_tokens(self, sequences: SequenceBatch) -> Tensor | None:
        """Return which of this rank's hidden states are not padding, or None if none is."""
        if (mask := sequences.token_mask) is None:
            return None
        index, count = self.sequence_slice
        return unpad(mask, sequences.unpadded).chunk(count, 1)[index]

    def forward(
        self,
        hidden: Tensor,
        sequences: SequenceBatch,
        cache: Sequence[LayerCache] | None = None,
        cross_args: AttentionArgs | None = None,
        first_only: bool = False,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the last hidden states. The last block may skip those that nobody reads.

        With `first_only`, only each row's first state may be returned. With `output_indices` into
        the flattened `hidden`, the states at all other indices are meaningless.
        """
        shape = hidden.shape
        layer_args = self.attention_args(
            sequences, cache, first_only and not self.config.mean_first
        )
        balancer = self.balancer
        if balancer and (sequences.idle or not balancer.is_collecting):
            balancer = None
        real = self._real_tokens(sequences) if balancer else None
        scores = None
        for index in self.stage_layers:
            args = layer_args[index]
            if self.offsets:
                args = self._add_grid_bias(args, index, hidden)
            if scores is not None:
                scores = scores[:, :, :1] if args.first_only else scores
                args = args._replace(bias=scores if args.bias is None else scores + args.bias)
            if index == self.depth - 1:
                args = args._replace(output_indices=output_indices)
            block: Any = self.blocks[index % len(self.blocks)]
            hidden, scores, routing = block(
                hidden, args, cross_args, cache[index] if cache else None
            )
            if balancer and routing:
                balancer.add(index, routing, block.ffn.load, real)
        if self.stage_layers.stop < self.depth:
            return hidden
        if self.config.mean_first:
            hidden = torch.cat([hidden[:, 1:].mean(1, keepdim=True), hidden[:, 1:]], dim=1)
        hidden = self.output_dropout(self.norm(hidden))
        if self.training and self.config.training_gain != 1:
            hidden = hidden * self.config.training_gain
        return hidden if output_indices is None else _scatter_states(hidden, output_indices, shape)
