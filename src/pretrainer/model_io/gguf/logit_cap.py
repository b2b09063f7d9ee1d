"""Replaces a model's logit cap, which llama.cpp lacks, by the scale of the logits nearest to it.

The scale is fitted, and the remaining divergence measured, on text that the model itself writes.
That text is in the model's own language, and needs none of its data. Neither a cap nor a scale
changes the order of the tokens, so greedy decoding gives the same text.
"""

from dataclasses import dataclass

import numpy as np

from pretrainer.core.console import notice
from pretrainer.model_io.gguf.forward import StreamedDecoder, softmax
from pretrainer.model_io.gguf.layout import Layout, refusal
from pretrainer.models.architecture import Architecture

SAMPLE_LENGTH = 64
MIN_SAMPLES, MAX_SAMPLES = 2, 32
SAMPLE_BYTES = 96 * 2**20  # for the KV cache and the logits of all samples
MAX_NEWTON_STEPS = 20


@dataclass(frozen=True)
class CapDivergence:
    """How far the scaled logits are from the capped ones, before any rounding of the weights."""

    scale: float
    kl_divergence: float  # the mean for a token, in nats
    unscaled_kl_divergence: float  # the same if the cap were only dropped
    tokens: int  # on which both were measured


def _capped(logits: np.ndarray, cap: float) -> np.ndarray:
    return cap * np.tanh(logits / cap)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def sample_logits(arch: Architecture, layout: Layout, cap: float, start: int) -> list[np.ndarray]:
    """Sample texts from the capped model, and return the uncapped logits at each position."""
    attention, length = arch.attention, min(SAMPLE_LENGTH, layout.context_length)
    per_token = arch.vocab_size + 2 * arch.layers * attention.num_kv_heads * attention.head_dim
    count = min(max(SAMPLE_BYTES // (4 * per_token * length), MIN_SAMPLES), MAX_SAMPLES)
    decoder, rng = StreamedDecoder(arch, layout, count, length), np.random.default_rng(0)
    tokens, steps = np.full(count, start), []
    for _ in range(length):
        logits = decoder.next_logits(tokens)
        tokens = (_capped(logits, cap) + rng.gumbel(size=logits.shape)).argmax(1)
        steps.append(logits)
    return steps


def mean_divergence(steps: list[np.ndarray], cap: float, scale: float) -> float:
    """Return the KL divergence of the scaled logits' distribution from the capped logits'."""
    means = []
    for logits in steps:
        exact = _log_softmax(_capped(logits, cap))
        means.append((np.exp(exact) * (exact - _log_softmax(scale * logits))).sum(1).mean())
    return max(float(np.mean(means)), 0.0)


def fit_scale(steps: list[np.ndarray], cap: float) -> float:
    """Return the scale with the least divergence, which is where the expected logits are equal."""
    target = np.mean([(softmax(_capped(x, cap)) * x).sum(1) for x in steps])
    scale = 1.0
    for _ in range(MAX_NEWTON_STEPS):
        means, variances = [], []
        for logits in steps:
            probabilities = softmax(scale * logits)
            means.append((probabilities * logits).sum(1, keepdims=True))
            variances.append((probabilities * (logits - means[-1]) ** 2).sum(1))
        change = float((target - np.mean(means)) / (np.mean(variances) + 1e-12))
        # A full step can overshoot where the model is nearly certain.
        scale = min(max(scale + change, scale / 2), 1.5 * scale, 1.0)
        if abs(change) < 1e-3:
            break
    return round(scale, 3)


def replace_cap(arch: Architecture, layout: Layout, cap: float, start: int) -> CapDivergence:
    """Scale the layout's logits, and add a note. `start` is the token before each document."""
    notice("Sampling from the model, to measure the effect of its logit cap.")
    steps = sample_logits(arch, layout, cap, start)
    if not all(np.isfinite(logits).all() for logits in steps):
        raise refusal("its logits are not finite", "Export an earlier checkpoint.")
    scale = fit_scale(steps, cap)
    divergence = CapDivergence(
        scale,
        mean_divergence(steps, cap, scale),
        mean_divergence(steps, cap, 1.0),
        sum(map(len, steps)),
    )
    # The last norm is the place for the scale, since the head may be tied to the embeddings.
    layout.tensors["output_norm.weight"] = layout.tensors["output_norm.weight"].scaled(scale)
    layout.notes.append(
        f"llama.cpp cannot cap logits at {cap:g}, so the file multiplies them by {scale:g}. "
        "Greedy text is the same. The probabilities have a KL divergence of "
        f"{divergence.kl_divergence:.2g} nats per token from the model's, measured on "
        f"{divergence.tokens:,} tokens that it wrote."
    )
    return divergence
