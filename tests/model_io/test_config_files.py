"""Unusual and unsafe contents of a third-party config.json."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

import pretrainer
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights

from support import logits, random_hf_model, refused, succeed

TOKENS = torch.arange(3, 27)[None]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(folder, reference):
    expected = reference(TOKENS).logits
    actual = logits(load_weights(find_model(folder)), TOKENS)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(pretrainer.load_model(folder)(TOKENS).logits, expected)


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("attention", ["acme/flash-kernel", "flash_attention_2"])
def test_a_config_does_not_choose_the_code_that_runs(family, attention, tokenizer, monkeypatch):
    requested = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: requested.append(name))
    reference = random_hf_model(family, "base", tokenizer)
    edit_config("base", attn_implementation=attention, return_dict=False, output_attentions=True)
    assert_same_logits("base", reference)
    succeed("export", "base", "out")
    assert not requested and attention not in Path("out/config.json").read_text()


def test_remote_code_is_not_exported_once_transformers_has_the_model(tokenizer):
    reference = random_hf_model("phi3", "base", tokenizer)
    edit_config("base", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    succeed("export", "base", "out")
    assert not list(Path("out").glob("*.py"))
    exported = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    torch.testing.assert_close(exported(TOKENS).logits, reference(TOKENS).logits)


def test_infinity_is_read_as_transformers_writes_it(tokenizer):
    sizes = {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    reference = random_hf_model("mamba2", "base", tokenizer, **sizes)
    assert "__float__" in Path("base/config.json").read_text()
    assert_same_logits("base", reference)


def test_a_mistral_with_mixed_layer_types_matches_transformers(tokenizer):
    random_hf_model("mistral", "base", tokenizer, sliding_window=4, head_dim=8)
    edit_config("base", layer_types=["full_attention", "sliding_attention"])
    assert_same_logits("base", AutoModelForCausalLM.from_pretrained("base"))


def test_a_config_that_transformers_refuses_is_named(tokenizer):
    random_hf_model("llama", "base", tokenizer)
    edit_config("base", dtype="auto")
    assert "base/config.json" in refused("export", "base", "out", "--tokenizer", "base")
    with pytest.raises(pretrainer.UserError, match=r"base/config\.json"):
        pretrainer.load_model("base")
    edit_config("base", dtype="float32", text_config={"quantization_config": {"bits": 4}})
    assert "quantized" in refused("generate", "base", "A")
