"""llama.cpp computes each family and each composed model exactly, or the export is refused."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from gguf_support import EXACT, hf_logits, largest_difference

import pretrainer
from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.config_keys import NEUTRAL_VALUES
from pretrainer.model_io.gguf.runtimes import choose_runtime
from pretrainer.model_io.mapping.hf_config import find_misread_key, from_hf_config
from pretrainer.model_io.save.export import export_model
from pretrainer.models.build import build_initialized
from pretrainer.models.families import HF_FAMILIES, causal
from pretrainer.models.families.mapping import REQUIRED
from pretrainer.tokenization.processor import Processor

from llama_cpp_server import llama_server
from support import arch_of, logits, random_hf_model, randomized, thorough

IDS = torch.randint(320, (60,), generator=torch.Generator().manual_seed(0)).tolist()
LENGTHS = (1, 7, 60)
TOLERANCE = 1e-4
GELU_TOLERANCE = 5e-3  # llama.cpp looks GELU up in a table of f16 values


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **keys}}


YARN = rope("yarn", original_max_position_embeddings=16)
LLAMA3 = rope("llama3", original_max_position_embeddings=32, low_freq_factor=1, high_freq_factor=4)
UNCAPPED = {"final_logit_softcapping": None}
BIASES = {"attention_bias": True, "mlp_bias": True}


def assert_served_as(expected, architecture, lengths=LENGTHS):
    result = pretrainer.export("model", "model.gguf", quantize="f32")
    assert result["architecture"] == architecture
    with llama_server("model.gguf", *EXACT) as server:
        difference = largest_difference(server, IDS, expected, lengths)
    assert difference < (GELU_TOLERANCE if architecture in ("gpt2", "bloom") else TOLERANCE)
    return result


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "settings", "architecture"),
    [
        ("qwen3", {"head_dim": 16, "vocab_size": 384} | YARN, "qwen3"),
        ("llama", {"head_dim": 16, "tie_word_embeddings": True} | BIASES | LLAMA3, "llama"),
        ("nanochat", UNCAPPED, "apertus"),
        ("qwen2", rope("linear"), "qwen2"),
        ("mistral", {"sliding_window": None}, "llama"),
        ("gpt2", {}, "gpt2"),
        ("bloom", {"hidden_size": 48, "n_head": 6}, "bloom"),
        *thorough(
            ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}, "qwen3"),
            ("qwen3", {"head_dim": 16} | rope("linear"), "qwen3"),
            ("llama", {}, "llama"),
            ("llama", rope("linear"), "llama"),
            ("llama", YARN, "llama"),
            ("llama", rope("yarn", **YARN["rope_parameters"], attention_factor=1.5), "llama"),
            (
                "nanochat",
                UNCAPPED | {"attention_bias": True, "tie_word_embeddings": True},
                "apertus",
            ),
            ("nanochat", UNCAPPED | YARN, "apertus"),
            ("nanochat", UNCAPPED | LLAMA3, "apertus"),
            ("qwen2", YARN | {"tie_word_embeddings": True}, "qwen2"),
            ("qwen2", LLAMA3, "llama"),
            ("qwen2", {"head_dim": 16}, "llama"),
            ("gpt2", {"tie_word_embeddings": False, "n_inner": 40}, "gpt2"),
        ),
    ],
)
def test_llama_cpp_gives_the_probabilities_of_transformers(
    tokenizer, family, settings, architecture
):
    random_hf_model(family, "model", tokenizer, **settings)
    result = assert_served_as(hf_logits("model", IDS), architecture)
    assert result["context_length"] >= 64


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 24}),
        *thorough(("llama", rope("dynamic") | {"max_position_embeddings": 24})),
    ],
)
def test_the_context_ends_where_llama_cpp_would_differ(tokenizer, family, settings):
    random_hf_model(family, "model", tokenizer, **settings)
    result = assert_served_as(hf_logits("model", IDS[:24]), "llama", lengths=(22,))
    assert result["context_length"] == 24
    assert "context is 24 tokens" in result["notes"][0]
    with (
        llama_server("model.gguf", "--ctx-size", 256) as server,
        pytest.raises(OSError, match="400"),
    ):
        server.post("/completion", prompt=IDS, n_predict=1)


UNSCALED = {"scale_embeddings": True, "attention_scale": False}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "settings", "architecture"),
    [
        ("llama", UNSCALED | {"embedding_norm": True, "tie_embeddings": True}, "llama"),
        ("gpt2", UNSCALED | {"attention_bias": False, "ffn_bias": False, "kv_heads": 2}, "gpt2"),
        *thorough(
            ("llama", {"qk_norm": True, "norm": "plain_rms"}, "qwen3"),
            ("llama", {"rope_scaling": {"type": "ntk", "factor": 4}}, "llama"),
            ("qwen3", UNSCALED | {"rope_base": 50}, "qwen3"),
            ("qwen3", {"qk_norm": False, "attention_bias": True}, "llama"),
            ("qwen3", {"gated": False, "activation": "relu2"}, "apertus"),
            ("qwen2", {"qk_norm": True}, "qwen3"),
            ("qwen2", {"ffn_bias": True}, "llama"),
            ("nanochat", {"gated": True, "activation": "silu"}, "qwen3"),
            ("nanochat", {"gated": True, "activation": "silu", "qk_norm": False}, "llama"),
            ("nanochat", {"qk_norm": False, "norm": "rms"}, "arcee"),
            ("bloom", UNSCALED | {"kv_heads": 1}, "bloom"),
        ),
    ],
)
def test_llama_cpp_gives_the_probabilities_of_a_composed_model(
    tokenizer, family, settings, architecture
):
    arch = arch_of(family, 2, 32, tokenizer.size, 64, heads=4, **settings)
    model = randomized(build_initialized(arch.with_settings(logit_cap=None), seed=0)).eval()
    export_model(model, Processor(tokenizer), Path("model"), {})
    assert_served_as(logits(model, torch.tensor([IDS]))[0], architecture)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"activation": "gelu"}, "model.activation=gelu, .* llama, needs silu"),
        ("llama", {"gated": False}, "model.gated=false"),
        ("llama", {"norm_position": "post"}, "model.norm_position=post"),
        ("llama", {"positions": "alibi"}, "model.positions=alibi"),
        ("llama", {"positions": "none"}, "model.positions=none"),
        ("llama", {"positions": ["rotary", "learned"]}, "model.positions"),
        ("llama", {"norm": "layer"}, "model.positions=rotary"),
        ("llama", {"share_layers": True}, "model.share_layers"),
        ("llama", {"residual_attention": True}, "model.residual_attention"),
        ("llama", {"embedding_width": 16}, "model.embedding_width"),
        ("llama", {"head_bias": True}, "model.head_bias"),
        ("llama", {"segments": 2}, "model.segments"),
        ("llama", {"mask": "causal_with_prefix"}, "model.mask=causal_with_prefix"),
        ("llama", {"targets": ("cls",)}, "output head is cls"),
        ("qwen3", {"attention_bias": True}, "model.attention_bias"),
        ("qwen3", {"ffn_bias": True}, "model.ffn_bias"),
        ("nanochat", {"ffn_bias": True}, "model.ffn_bias"),
        ("gpt2", {"activation": "gelu"}, "model.activation"),
        ("gpt2", {"embedding_norm": True}, "model.embedding_norm"),
        ("gpt2", {"qk_norm": True}, "model.qk_norm"),
        ("gpt2", {"head_width": 12}, "model.head_width"),
        ("bloom", {"embedding_norm": False}, "model.embedding_norm"),
        ("t5", {}, "encoder-decoder"),
        ("plain", {"encoder": "lstm"}, "model.encoder=lstm"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_named(family, settings, reason):
    with pytest.raises(UserError, match=reason):
        choose_runtime(arch_of(family, 2, 32, 96, 64, **settings))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3", LLAMA3, "qwen3 has no RoPE scaling of the type llama3"),
        ("llama", rope("yarn", **YARN["rope_parameters"], beta_fast=8), "beta_fast"),
        ("llama", rope("yarn", **YARN["rope_parameters"], truncate=False), "truncate"),
        ("llama", rope("yarn", **YARN["rope_parameters"], mscale=2.0), "built-in llama family"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"use_sliding_window": True}, "built-in qwen2 family lacks"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"num_attention_heads": 2}, "num_attention_heads"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", YARN | {"original_max_position_embeddings": 8}, "original_max_position"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("gpt_neox", {}, "gpt_neox .* not one of Pretrainer's built-in families"),
    ],
)
def test_a_config_that_llama_cpp_cannot_follow_is_refused(tokenizer, family, changes, reason):
    random_hf_model(family, "model", tokenizer)
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UserError, match=reason):
        pretrainer.export("model", "model.gguf")
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.parametrize("family", causal.ENTRIES)
def test_every_config_key_of_transformers_is_read_checked_or_harmless(family):
    """The export does not compare logits with `transformers`, so a new key there must be listed."""
    mapping = HF_FAMILIES[family]
    read = {key for key, _ in mapping.settings.values()} | set(mapping.dropouts)
    read |= {"rope_parameters", "use_sliding_window", "layer_types"}
    harmless = {"initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"}
    harmless |= {"sliding_window", "max_window_layers"}  # they need use_sliding_window
    harmless |= transformers.PreTrainedConfig().to_dict().keys()
    stated = {key: 64 for key, default in mapping.settings.values() if default is REQUIRED}
    stated |= {"hidden_size": 128} if stated else {}
    full = transformers.AutoConfig.for_model(family, **stated).to_dict()
    unknown = full.keys() - read - harmless - NEUTRAL_VALUES.keys()
    assert [key for key in unknown if not re.search("^summary_|_token_id$", key)] == []
    assert all(full[key] == NEUTRAL_VALUES[key] for key in full.keys() & NEUTRAL_VALUES)
    stated["model_type"] = family
    assert find_misread_key(from_hf_config(stated, [], "config.json"), stated, full) is None
