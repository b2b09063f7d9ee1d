"""Self-attention and cross-attention with grouped queries."""

from torch import Tensor

from pretrainer.nn.attention_backends.args import QKV, AttentionArgs
from pretrainer.nn.attention_backends.dense import (
    chunked_attention,
    eager_attention,
    sdpa_attention,
)
from pretrainer.nn.attention_backends.flex import flex_attention
from pretrainer.nn.attention_backends.varlen import varlen_attention
from pretrainer.nn.config import BlockConfig
from pretrainer.nn.kernels import KernelModule, c_attention, use_c_kernel
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import Linear, project
from pretrainer.nn.norm import AcrossHeadsNorm, QKNorm
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.rotary import rotate
from pretrainer.nn.sequence_batch import pad, unpad

__all__ = ["Attention", "AttentionArgs"]


def _build_qk_norm(config: BlockConfig, projected_size: int) -> QKNorm | None:
    attention = config.attention
    if not attention.qk_norm:
        return None
    if attention.qk_norm_across_heads:
        return AcrossHeadsNorm(projected_size, config.norm.eps, attention.qk_norm_weight)
    return QKNorm(attention.head_dim, config.norm.eps, attention.qk_norm_weight)


class Attention(KernelModule):
    """Multi-head or grouped-query attention, with optional QK-norm and rotary positions."""

    column_parallel = ("query", "key", "value")
    row_parallel = ("output",)
    first_head = 0  # of the consecutive query heads that this rank computes

    def __init__(self, config: BlockConfig, cross: bool = False) -> None:
        super().__init__()
        attention, hidden_size = config.attention, config.hidden_size
        self.head_dim = attention.head_dim
        self.scale = attention.score_scale
        self.returns_scores = attention.residual and not config.cross_attention
        self.dropout_p = config.dropout["attention"]
        query_size = attention.num_heads * attention.head_dim
        kv_size = attention.num_kv_heads * attention.head_dim
        self.query = Linear(hidden_size, query_size, attention.bias)
        self.key = Linear(hidden_size, kv_size, attention.bias and attention.key_bias)
        self.value = Linear(hidden_size, kv_size, attention.bias)
        self.output = Linear(query_size, hidden_size, attention.bias and attention.output_bias)
        self.norm_before_rope = attention.qk_norm and attention.qk_norm_weight
        self.query_norm = _build_qk_norm(config, query_size)
        self.key_norm = _build_qk_norm(config, kv_size)
        self.clip = attention.clip_qkv
        # Where the scores are not divided by sqrt(head_dim), the queries take that factor.
        query_scale = 1.0 if attention.scaled else attention.head_dim**-0.5
        # Cross-attention's queries start equal to its keys, so that a token finds itself in the
        # source (Trockman and Kolter, 2023). With independent matrices, a decoder learns as a
        # plain language model for minutes before it begins to copy.
        seeded_as = "key" if cross and query_size == kv_size else None
        self.param_specs = {
            "query.weight": ParamSpec("hidden", scale=query_scale, seeded_as=seeded_as),
            "output.weight": ParamSpec("hidden", is_output=True),
        }

    def _split_heads(self, projected: Tensor, args: AttentionArgs, part: str) -> Tensor:
        """Turn the `query`, `key` or `value` projection into (batch, heads, length, head_dim)."""
        heads = projected.unflatten(-1, (-1, self.head_dim))
        norm = {"query": self.query_norm, "key": self.key_norm, "value": None}[part]
        if norm is not None and self.norm_before_rope:
            heads = norm(heads)
        if self.clip is not None:
            heads = heads.clamp(-self.clip, self.clip)
        if args.rotation is not None and part != "value":
            heads = rotate(heads, args.rotation, use_c_kernel(self.kernels, heads))
        if norm is not None and not self.norm_before_rope:
            heads = norm(heads)
        unpadded = args.unpadded_queries if part == "query" else args.unpadded_keys
        return pad(heads, unpadded).transpose(1, 2)

    def _qkv(self, hidden: Tensor, args: AttentionArgs, cache: LayerCache | None) -> QKV:
        """Return the queries, keys and values, and update the KV cache."""
        if args.first_only:
            queries = self.query(hidden[:, :1])
            keys, values = project(hidden, (self.key, self.value))
        elif args.memory is None:
            queries, keys, values = project(hidden, (self.query, self.key, self.value))
        else:
            queries = self.query(hidden)
        queries = self._split_heads(queries, args, "query")
        if args.memory is not None:
            if cache is not None and cache.cross_kv is not None:
                return queries, *cache.cross_kv
            keys, values = project(args.memory, (self.key, self.value))
        keys = self._split_heads(keys, args, "key")
        values = self._split_heads(values, args, "value")
        if cache is not None and args.memory is None:
            keys, values = cache.extend(keys, values)
        elif cache is not None:
            cache.cross_kv = keys, values
        return queries, keys, values

    def _attend(self, qkv: QKV, args: AttentionArgs) -> tuple[Tensor, Tensor | None]:
        """Return each head's outputs and, from the eager backend, the scores."""
        queries, keys, values = qkv
        heads = range(self.first_head, self.first_head + queries.shape[1])
        if args.bias is not None and args.bias.shape[1] > len(heads):
            args = args._replace(bias=args.bias[:, heads.start : heads.stop])
        dropout_p = self.dropout_p if self.training else 0.0
        if args.backend == "eager":
            qkv = queries if self.scale == 1 else queries * self.scale, keys, values
            return eager_attention(qkv, args, dropout_p, self.kernels.matmul, self.returns_scores)
        if args.backend == "native":
            ranges = None if args.mask is None else args.mask[:3]
            table = None
            if args.position_bias is not None:
                table = args.position_bias.distance_table(heads, keys.shape[2])
            outputs = c_attention(qkv, args.causal, self.scale, dropout_p, ranges, args.bias, table)
        elif args.backend == "varlen":
            outputs = varlen_attention(qkv, args.mask)
        elif args.backend == "flex":
            outputs = flex_attention(qkv, args, self.scale, heads)
        elif args.backend == "chunked":
            outputs = chunked_attention(qkv, args, dropout_p, self.scale, heads)
        else:
            outputs = sdpa_attention(qkv, args, dropout_p, self.scale)
        return outputs, None

    def forward(
        self, hidden: Tensor, args: AttentionArgs, cache: LayerCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, for residual attention, the scores before the softmax."""
        heads, scores = self._attend(self._qkv(hidden, args, cache), args)
        merged = unpad(heads.transpose(1, 2).flatten(2), args.unpadded_queries)
        return self.output(args.select_outputs(merged)), scores if self.returns_scores else None
