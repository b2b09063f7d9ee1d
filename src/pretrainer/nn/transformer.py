"""A stack of Transformer blocks."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.nn.attention import AttentionArgs
from pretrainer.nn.aux_loss import AuxLossCollector
from pretrainer.nn.block import Block
from pretrainer.nn.config import StackConfig
from pretrainer.nn.kernels import KernelModule
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.masks import self_attention_mask, window_mask
from pretrainer.nn.norm import build_norm
from pretrainer.nn.param_spec import BIAS_TABLE_LR_SCALE, ParamSpec
from pretrainer.nn.positions import alibi, grid_offsets, relative_buckets
from pretrainer.nn.rotary import rotation
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


def _first_query_only(args: AttentionArgs) -> AttentionArgs:
    """Restrict attention to each row's first query, in the cases that support it."""
    if args.causal or args.rotation is not None or args.unpadded_queries is not None:
        return args
    mask, bias = (None if x is None else x[:, :, :1] for x in (args.mask, args.bias))
    return args._replace(mask=mask, bias=bias, first_only=True)


def _scatter_states(states: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
    """Put each state at its index in a tensor of `shape`. An index may occur twice."""
    order = torch.arange(len(indices), device=indices.device)
    sources = indices.new_zeros(shape[:2].numel()).scatter_reduce(0, indices, order, "amax")
    return states[0].index_select(0, sources).view(shape)


class Transformer(KernelModule):
    """A stack of blocks, which also builds their attention masks, biases and rotary angles."""

    def __init__(self, config: StackConfig, aux_losses: AuxLossCollector | None = None) -> None:
        super().__init__()
        self.config = config
        self.aux_losses = aux_losses or AuxLossCollector()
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

    def _distance_bias(self, distances: Tensor) -> Tensor:
        """Return the sum of the relative position bias and ALiBi, (1, heads, queries, keys)."""
        positions, attention = self.config.positions, self.config.blocks[0].attention
        biases = []
        if self.distances is not None:
            buckets = relative_buckets(positions, distances, self.config.mask != "causal")
            biases.append(self.distances(buckets).permute(2, 0, 1) * attention.score_scale)
        if "alibi" in positions.kinds:
            biases.append(alibi(attention.num_heads, distances))
        return torch.stack(biases).sum(0, keepdim=True).contiguous()

    def _add_grid_bias(
        self, args: AttentionArgs, layer: int, device: torch.device
    ) -> AttentionArgs:
        assert self.config.patch_grid is not None
        embedding = self.offsets[layer % len(self.offsets)]
        bias = embedding(grid_offsets(*self.config.patch_grid, device)).permute(2, 0, 1)[None]
        return args._replace(bias=bias.contiguous() if args.bias is None else bias + args.bias)

    def attention_args(self, sequences: SequenceBatch, past: int = 0) -> list[AttentionArgs]:
        """Return each layer's self-attention arguments, after `past` tokens in the KV cache.

        Layers with the same window or the same rotary positions share those tensors.
        """
        config, unpadded = self.config, sequences.unpadded
        num_keys = past + sequences.tokens.shape[1]
        full_mask = self_attention_mask(sequences, config.mask, self.kernels.attention)

        @cache
        def distances() -> Tensor:  # (queries, keys), positive for a key after its query
            keys = torch.arange(num_keys, device=sequences.tokens.device)
            return keys - keys[past:, None]

        @cache
        def mask_for(sliding_window: int | None, local_distance: int | None) -> Any:
            if local_distance is not None:
                return window_mask(full_mask, distances(), local_distance)
            if sliding_window is None or num_keys <= sliding_window:
                return full_mask
            causal = (distances() <= 0)[None, None] if full_mask is None else full_mask
            return window_mask(causal, distances(), sliding_window - 1)

        @cache
        def rotation_for(head_dim: int, base: float) -> Any:
            if "rotary" not in config.positions.kinds:
                return None
            position_ids = unpad(sequences.position_ids, unpadded)
            return rotation(config.positions, head_dim, base, position_ids)

        bias = self._distance_bias(distances()) if config.positions.has_attention_bias else None
        return [
            AttentionArgs(
                causal=config.mask == "causal",
                mask=mask_for(block.attention.sliding_window, block.local_distance),
                bias=bias,
                rotation=rotation_for(block.attention.head_dim, block.rope_base),
                unpadded_queries=unpadded,
                unpadded_keys=unpadded,
            )
            for block in config.blocks
        ]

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
        layer_args = self.attention_args(sequences, cache[0].length if cache else 0)
        scores = None
        for index in self.stage_layers:
            args = layer_args[index]
            if self.offsets:
                args = self._add_grid_bias(args, index, hidden.device)
            if scores is not None:
                args = args._replace(bias=scores if args.bias is None else scores + args.bias)
            if index == self.depth - 1:
                if first_only and not self.config.mean_first:
                    args = _first_query_only(args)
                args = args._replace(output_indices=output_indices)
            block = self.blocks[index % len(self.blocks)]
            hidden, scores, losses = block(
                hidden, args, cross_args, cache[index] if cache else None
            )
            if losses and len(self.stage_layers) < self.depth:
                raise NotImplementedError("pipeline parallelism does not support auxiliary losses")
            self.aux_losses.add(losses)
        if self.stage_layers.stop < self.depth:
            return hidden
        if self.config.mean_first:
            hidden = torch.cat([hidden[:, 1:].mean(1, keepdim=True), hidden[:, 1:]], dim=1)
        hidden = self.norm(hidden)
        return hidden if output_indices is None else _scatter_states(hidden, output_indices, shape)
