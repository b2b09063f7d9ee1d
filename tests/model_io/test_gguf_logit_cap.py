"""A capped model's GGUF file has the best scale, and states the divergence that remains."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf_support import EXACT, hf_logits, largest_difference
from transformers import AutoModelForCausalLM

import pretrainer
from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.decoders import decoder_layout
from pretrainer.model_io.gguf.forward import StreamedDecoder
from pretrainer.model_io.gguf.logit_cap import fit_scale, mean_divergence
from pretrainer.model_io.gguf.runtimes import choose_runtime
from pretrainer.model_io.gguf.weights import NativeWeights
from pretrainer.model_io.load.pretrained import find_model

from llama_cpp_server import llama_server
from support import arch_of, random_hf_model

IDS = torch.randint(320, (24,), generator=torch.Generator().manual_seed(0)).tolist()


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **keys}}


def divergence(exact, approximate):
    pair = approximate.log_softmax(-1), exact.log_softmax(-1)
    return float(F.kl_div(*pair, log_target=True, reduction="none").sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nanochat", {"final_logit_softcapping": None, "attention_bias": True} | rope("linear")),
        (
            "nanochat",
            {"final_logit_softcapping": None} | rope("yarn", original_max_position_embeddings=16),
        ),
        ("qwen3", {"head_dim": 16} | rope("yarn", original_max_position_embeddings=16)),
        (
            "llama",
            {"tie_word_embeddings": True, "mlp_bias": True}
            | rope(
                "llama3", original_max_position_embeddings=32, low_freq_factor=1, high_freq_factor=4
            ),
        ),
    ],
)
def test_the_streamed_decoder_gives_the_logits_of_transformers(tokenizer, family, settings):
    random_hf_model(family, "model", tokenizer, **settings)
    weights = NativeWeights(find_model("model"))
    decoder = StreamedDecoder(weights.arch, decoder_layout(weights.arch, weights), 2, len(IDS))
    logits = np.stack([decoder.next_logits(np.array([0, id_]))[1] for id_ in IDS])
    np.testing.assert_allclose(logits, hf_logits("model", IDS), atol=1e-4)


@pytest.mark.parametrize("spread", [0, 0.5, 4, 40])
def test_no_other_scale_has_less_divergence(spread):
    logits = spread * torch.randn(3, 8, 200, generator=torch.Generator().manual_seed(0))
    capped, steps = 15 * torch.tanh(logits / 15), list(logits.numpy())
    scale = fit_scale(steps, 15)
    least = divergence(capped, scale * logits)
    assert mean_divergence(steps, 15, scale) == pytest.approx(least, abs=1e-5)
    assert all(least <= divergence(capped, x * logits) + 1e-4 for x in np.arange(0.01, 1.2, 0.01))


@pytest.mark.integration
def test_llama_cpp_serves_a_capped_model_with_the_stated_divergence(tokenizer):
    random_hf_model("nanochat", "model", tokenizer, final_logit_softcapping=2.0)
    result = pretrainer.export("model", "model.gguf", quantize="f32")
    stated = result["logit_cap"]
    assert f"{stated['kl_divergence']:.2g} nats per token" in result["notes"][0]

    model = AutoModelForCausalLM.from_pretrained("model")
    torch.manual_seed(0)
    start = torch.full((32, 1), tokenizer.start_id)
    texts = model.generate(start, do_sample=True, top_k=0, max_length=64, eos_token_id=None)
    with torch.no_grad():
        capped = model(texts).logits
        model.config.final_logit_softcapping = None
        raw = model(texts).logits
    scaled = stated["scale"] * raw
    assert stated["kl_divergence"] == pytest.approx(divergence(capped, scaled), rel=0.1)
    assert stated["unscaled_kl_divergence"] == pytest.approx(divergence(capped, raw), rel=0.1)
    with llama_server("model.gguf", *EXACT) as server:
        assert largest_difference(server, texts[0].tolist(), scaled[0], (1, 40)) < 1e-4


def test_a_cap_that_cannot_be_measured_is_refused():
    with pytest.raises(UserError, match=r"model\.logit_cap=15"):
        choose_runtime(arch_of("gpt2", 2, 32, 320, 16).with_settings(logit_cap=15))
