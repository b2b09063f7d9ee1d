"""Lays out a causal language model's weights as llama.cpp expects them.

What the runtime lacks is folded into the weights where that is exact: constant factors, the norm on
the embeddings, and the direction of RoPE. A norm weight or bias that it requires is filled in.
"""

import math
import re

import numpy as np

from pretrainer.model_io.gguf.arrays import LazyArray, concatenate, constant
from pretrainer.model_io.gguf.layout import Layout
from pretrainer.model_io.gguf.rope import add_rope
from pretrainer.model_io.gguf.runtimes import APERTUS, BLOOM, GPT2, choose_runtime
from pretrainer.model_io.gguf.weights import TOKENS, NativeWeights
from pretrainer.models.architecture import Architecture

HEAD = "output.weight"
# xIELU is softplus(alpha_p) x^2 + beta x for x > 0. Below 0 it is beta x, plus a curve that is
# multiplied by beta + softplus(alpha_n). These values make it the squared ReLU.
_XIELU_AS_RELU2 = {"alpha_p": math.log(math.e - 1), "alpha_n": -100.0, "beta": 0.0, "eps": -1e-6}

Module = dict[str, LazyArray]  # its "weight", and any "bias"


def decoder_layout(arch: Architecture, weights: NativeWeights) -> Layout:
    """Return the layout of a causal language model, without any logit cap that it has."""
    return _Decoder(arch, weights).build()


class _Decoder:
    def __init__(self, arch: Architecture, weights: NativeWeights) -> None:
        self.arch, self.weights = arch, weights
        self.runtime = choose_runtime(arch)
        self.layout = Layout(self.runtime.name, arch.max_positions)
        self.like_gpt2 = self.runtime in (GPT2, BLOOM)  # with fused QKV, and biases everywhere

    def build(self) -> Layout:
        arch = self.arch
        self.add_metadata()
        tokens = self.weights.get(TOKENS, arch.vocab_size, arch.hidden_size)
        self.add_embeddings(tokens)
        for layer in range(arch.layers):
            self.add_attention(f"encoder.blocks.{layer}", f"blk.{layer}")
            self.add_feed_forward(f"encoder.blocks.{layer}", f"blk.{layer}")
        self.add_head(tokens)
        return self.layout

    def add(self, name: str, module: Module) -> None:
        self.layout.tensors |= {f"{name}.{part}": array for part, array in module.items()}

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Module:
        module = {"weight": self.weights.get(f"{name}.weight", outputs, inputs)}
        if has_bias:
            module["bias"] = self.weights.get(f"{name}.bias", outputs)
        elif self.like_gpt2:
            module["bias"] = constant(np.zeros(outputs))
        return module

    def norm_weight(self, name: str, size: int, is_stored: bool) -> LazyArray:
        return self.weights.get(f"{name}.weight", size) if is_stored else constant(np.ones(size))

    def norm(self, name: str) -> Module:
        norm, size = self.arch.norm, self.arch.hidden_size
        module = {"weight": self.norm_weight(name, size, norm.kind != "plain_rms")}
        if norm.kind == "layer":
            zeros = constant(np.zeros(size))
            module["bias"] = self.weights.get(f"{name}.bias", size) if norm.bias else zeros
        return module

    def add_metadata(self) -> None:
        arch, layout, attention = self.arch, self.layout, self.arch.attention
        epsilon = "layer_norm_epsilon" if self.like_gpt2 else "layer_norm_rms_epsilon"
        layout.metadata |= {
            "vocab_size": arch.vocab_size,
            "embedding_length": arch.hidden_size,
            "block_count": arch.layers,
            "feed_forward_length": arch.ffn.intermediate_size,
            "attention.head_count": attention.num_heads,
            "attention.head_count_kv": attention.num_kv_heads,
            "attention.key_length": attention.head_dim,
            "attention.value_length": attention.head_dim,
            f"attention.{epsilon}": float(arch.norm.eps),
        }
        if arch.moe.num_experts:
            layout.metadata |= {
                "expert_count": arch.moe.num_experts,
                "expert_used_count": arch.moe.top_k,
                "expert_feed_forward_length": arch.moe.intermediate_size,
            }
        if "rotary" in arch.positions.kinds:
            add_rope(layout, arch)
        if window := attention.sliding_window:
            layout.limit_context(window, f"llama.cpp's {self.runtime.name} has no sliding window")
        if self.runtime is APERTUS:
            for key, value in _XIELU_AS_RELU2.items():
                layout.metadata[f"/xielu.{key}"] = [value] * arch.layers

    def add_embeddings(self, tokens: LazyArray) -> None:
        arch = self.arch
        if arch.embedding.scaled:
            tokens = tokens.scaled(arch.hidden_size**0.5)
        if self.runtime is BLOOM:
            self.add("token_embd_norm", self.norm("embedding.norm"))
        elif arch.embedding.norm:  # with rotary positions, its input depends on the token alone
            weight, eps = self.norm("embedding.norm")["weight"].whole(), arch.norm.eps
            tokens = tokens.map(
                lambda x: x * weight / np.sqrt((x * x).mean(1, keepdims=True) + eps)
            )
        self.layout.tensors["token_embd.weight"] = tokens
        if self.runtime is GPT2:
            shape = arch.max_positions, arch.hidden_size
            positions = self.weights.get("embedding.positions.weight", *shape)
            used = np.arange(self.layout.context_length)
            self.layout.tensors["position_embd.weight"] = positions.take(used)

    def for_rope(self, array: LazyArray) -> LazyArray:
        """Change the rows of a query or key projection to suit the runtime's rotation."""
        if "rotary" not in self.arch.positions.kinds:
            return array
        rows = np.arange(array.shape[0]).reshape(-1, 2, self.arch.attention.head_dim // 2)
        if self.arch.positions.rope_reversed:  # mirroring each pair reverses its rotation
            array = array.scaled(np.broadcast_to([[1], [-1]], rows.shape).ravel())
        return array.take(rows.swapaxes(1, 2).ravel()) if self.runtime.interleaved else array

    def add_attention(self, native: str, block: str) -> None:
        attention, size = self.arch.attention, self.arch.hidden_size
        head_dim, bias = attention.head_dim, attention.bias
        query_size, kv_size = attention.num_heads * head_dim, attention.num_kv_heads * head_dim
        self.add(f"{block}.attn_norm", self.norm(f"{native}.attention_norm"))
        native += ".attention"
        query = self.linear(f"{native}.query", query_size, size, bias)
        key = self.linear(f"{native}.key", kv_size, size, bias and attention.key_bias)
        value = self.linear(f"{native}.value", kv_size, size, bias)
        query, key = ({part: self.for_rope(x[part]) for part in x} for x in (query, key))
        # The runtime always divides the scores by sqrt(head_dim).
        query_scale = 1.0 if attention.scaled else head_dim**0.5
        if attention.qk_norm:
            norm_size = query_size if attention.qk_norm_across_heads else head_dim
            for name, factor in (("query", query_scale), ("key", 1.0)):
                weight = self.norm_weight(
                    f"{native}.{name}_norm", norm_size, attention.qk_norm_weight
                )
                self.add(f"{block}.attn_{name[0]}_norm", {"weight": weight.scaled(factor)})
        else:
            query = _scaled(query, query_scale)
        if self.like_gpt2:
            fused = {part: concatenate(query[part], key[part], value[part]) for part in query}
            self.add(f"{block}.attn_qkv", fused)
        else:
            for letter, module in zip("qkv", (query, key, value), strict=True):
                self.add(f"{block}.attn_{letter}", module)
        output = self.linear(f"{native}.output", size, query_size, bias and attention.output_bias)
        self.add(f"{block}.attn_output", output)

    def add_feed_forward(self, native: str, block: str) -> None:
        ffn, size = self.arch.ffn, self.arch.hidden_size
        self.add(f"{block}.ffn_norm", self.norm(f"{native}.ffn_norm"))
        if self.arch.moe.num_experts:
            self.add_experts(f"{native}.ffn", block)
            return
        for name in ("gate", "up") if ffn.gated else ("up",):
            module = self.linear(f"{native}.ffn.{name}", ffn.intermediate_size, size, ffn.bias)
            self.add(f"{block}.ffn_{name}", module)
        down = self.linear(f"{native}.ffn.output", size, ffn.intermediate_size, ffn.bias)
        self.add(f"{block}.ffn_down", down)

    def add_experts(self, native: str, block: str) -> None:
        layout, size = self.layout, self.arch.hidden_size
        count, inner = self.arch.moe.num_experts, self.arch.moe.intermediate_size
        self.add(f"{block}.ffn_gate_inp", self.linear(f"{native}.router", count, size, False))
        for key, name, rows, columns in (
            ("gate", "gate", inner, size),
            ("up", "up", inner, size),
            ("output", "down", size, inner),
        ):
            tensor = f"{block}.ffn_{name}_exps.weight"
            layout.tensors[tensor] = self.weights.get(
                f"{native}.experts.{key}", count * rows, columns
            )
            layout.shapes[tensor] = count, rows, columns
        self.weights.skip(re.escape(f"{native}.load"))  # which only training uses

    def add_head(self, tokens: LazyArray) -> None:
        arch, tensors = self.arch, self.layout.tensors
        scale = arch.hidden_size**-0.5 if arch.head.scaled else 1.0
        self.add("output_norm", _scaled(self.norm("encoder.norm"), scale))
        if not arch.head.tied:
            tensors[HEAD] = self.weights.get("heads.lm.weight", *tokens.shape)
        elif tensors["token_embd.weight"] is not tokens or not self.runtime.can_tie:
            tensors[HEAD] = tokens


def _scaled(module: Module, factor: float) -> Module:
    return {part: array.scaled(factor) for part, array in module.items()}
