"""Runs a decoder with RoPE from the tensors of its layout, in NumPy and one token at a time.

It reads each weight in blocks whenever it needs it, so it takes far less memory than the model.
"""

import math

import numpy as np

from pretrainer.model_io.gguf.decoders import HEAD
from pretrainer.model_io.gguf.layout import Layout
from pretrainer.model_io.gguf.rope import yarn_attention_factor
from pretrainer.model_io.gguf.runtimes import choose_runtime
from pretrainer.models.architecture import Architecture


def _rotations(arch: Architecture, layout: Layout, length: int) -> np.ndarray:
    """Return the complex number by which RoPE multiplies each pair, as (position, pair)."""
    base, scaling = arch.positions.rope_base, arch.positions.rope_scaling
    pairs = np.arange(arch.attention.head_dim // 2)
    frequencies, magnitude = base ** -(pairs / len(pairs)), 1.0
    if factors := layout.tensors.get("rope_freqs.weight"):
        frequencies /= factors.whole()
    elif scaling and scaling.type == "linear":
        frequencies /= scaling.factor
    elif scaling and scaling.type == "yarn":
        turns = (scaling.original_max_position_embeddings or 0) / (2 * math.pi)
        first = max(math.floor(len(pairs) * math.log(turns / scaling.beta_fast, base)), 0)
        last = math.ceil(len(pairs) * math.log(turns / scaling.beta_slow, base))
        frequencies *= np.interp(pairs, (first, last), (1, 1 / scaling.factor))
        magnitude = yarn_attention_factor(scaling, arch.attention)
    return (magnitude * np.exp(1j * np.outer(range(length), frequencies))).astype(np.complex64)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class StreamedDecoder:
    """Decodes `batch_size` sequences of up to `length` tokens, with a KV cache."""

    def __init__(self, arch: Architecture, layout: Layout, batch_size: int, length: int) -> None:
        self.arch, self.tensors = arch, layout.tensors
        self.interleaved = choose_runtime(arch).interleaved
        self.rotations = _rotations(arch, layout, length)
        heads = arch.attention.num_kv_heads
        shape = arch.layers, batch_size, heads, length, arch.attention.head_dim
        self.keys, self.values = np.empty(shape, np.float32), np.empty(shape, np.float32)
        self.position = 0

    def next_logits(self, tokens: np.ndarray) -> np.ndarray:
        """Append a token to each sequence, and return the logits of the one after it."""
        embeddings = self.tensors["token_embd.weight"]
        states = np.concatenate([embeddings.read(range(id_, id_ + 1)) for id_ in tokens])
        for layer in range(self.arch.layers):
            states = states + self._attention(layer, self._norm(f"blk.{layer}.attn_norm", states))
            states = states + self._feed_forward(layer, self._norm(f"blk.{layer}.ffn_norm", states))
        self.position += 1
        head = "output" if HEAD in self.tensors else "token_embd"
        return self._linear(head, self._norm("output_norm", states))

    def _linear(self, name: str, inputs: np.ndarray) -> np.ndarray:
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        outputs = np.hstack([inputs @ weight.read(rows).T for rows in weight.blocks()])
        return outputs + bias.whole() if bias else outputs

    def _norm(self, name: str, inputs: np.ndarray) -> np.ndarray:
        squares = (inputs * inputs).mean(-1, keepdims=True)
        weight = self.tensors[f"{name}.weight"].whole()
        return inputs * weight / np.sqrt(squares + self.arch.norm.eps)

    def _rotate(self, heads: np.ndarray) -> np.ndarray:
        """Apply RoPE. The result has its pairs in two halves, which leaves dot products alone."""
        if self.interleaved:
            real, imaginary = heads[..., ::2], heads[..., 1::2]
        else:
            real, imaginary = np.split(heads, 2, axis=-1)
        rotated = (real + 1j * imaginary) * self.rotations[self.position]
        return np.concatenate([rotated.real, rotated.imag], axis=-1)

    def _attention(self, layer: int, inputs: np.ndarray) -> np.ndarray:
        attention, name = self.arch.attention, f"blk.{layer}.attn"
        shape = len(inputs), attention.num_kv_heads, -1, attention.head_dim
        query, key, value = (self._linear(f"{name}_{x}", inputs).reshape(shape) for x in "qkv")
        if attention.qk_norm:
            query, key = self._norm(f"{name}_q_norm", query), self._norm(f"{name}_k_norm", key)
        seen = np.s_[layer, :, :, : self.position + 1]
        keys, values = self.keys[seen], self.values[seen]
        keys[:, :, -1:], values[:, :, -1:] = self._rotate(key), value
        scores = self._rotate(query) @ keys.swapaxes(2, 3) / attention.head_dim**0.5
        return self._linear(f"{name}_output", (softmax(scores) @ values).reshape(len(inputs), -1))

    def _feed_forward(self, layer: int, inputs: np.ndarray) -> np.ndarray:
        name = f"blk.{layer}.ffn"
        hidden = self._linear(f"{name}_up", inputs)
        if self.arch.ffn.gated:
            half_gate = self._linear(f"{name}_gate", inputs) / 2
            hidden = hidden * half_gate * (1 + np.tanh(half_gate))  # SiLU, which cannot overflow
        else:
            hidden = np.maximum(hidden, 0) ** 2
        return self._linear(f"{name}_down", hidden)
