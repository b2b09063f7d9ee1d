"""Mistral, Qwen and RoPE scaling in the native implementation, compared with `transformers`."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights
from pretrainer.tokenization.pipelines import required_pipeline
from pretrainer.tokenization.train import train_tokenizer

from support import (
    command,
    continue_args,
    continued,
    logits,
    losses,
    random_hf_model,
    refused,
    stories,
    succeed,
    thorough,
    train,
)

TOKENS = torch.randint(1, 96, (2, 200), generator=torch.Generator().manual_seed(0))
LLAMA_LIKE = {
    "mistral": {"sliding_window": 9},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}


def hf_logits(folder, length=200):
    return AutoModelForCausalLM.from_pretrained(folder)(TOKENS[:, :length]).logits


def native_logits(name, length=200):
    saved = find_model(name)
    assert not saved.arch.hf_model
    return logits(load_weights(saved), TOKENS[:, :length])


@pytest.mark.integration
@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_a_llama_like_model_loads_generates_trains_and_exports(family, corpus):
    tokenizer = train_tokenizer(stories(120), "bpe", 320, pipeline=required_pipeline(family))
    model = random_hf_model(family, "base", tokenizer, **LLAMA_LIKE[family])
    torch.testing.assert_close(
        native_logits("base", 60), hf_logits("base", 60), rtol=1e-4, atol=1e-4
    )
    ids = torch.tensor([tokenizer.encode("The ferry")])
    generated = model.generate(ids, max_new_tokens=24, do_sample=False)[0].tolist()
    text = succeed("generate", "base", "The ferry", "--max-new-tokens", 24)["text"]
    assert "The ferry" + text == tokenizer.decode([x for x in generated if x])
    continued("base", corpus, "run", "train.steps=3")
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == family
    torch.testing.assert_close(
        native_logits("run", 60), hf_logits("run/model", 60), rtol=1e-4, atol=1e-4
    )


@pytest.mark.thorough
def test_qwen3_norm_weights_train_alike_under_tensor_parallelism(tokenizer, corpus):
    random_hf_model("qwen3", "base", tokenizer, head_dim=16)
    args = ["train.steps=4", "optim.lr=0.02"]
    continued("base", corpus, "whole", *args)
    continued("base", corpus, "split", *args, "parallel={processes: 2, tensor: 2}")
    assert losses(Path("split")) == pytest.approx(losses(Path("whole")), rel=1e-5)


STORED_ROPE_PARAMETERS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "ntk": {"rope_type": "default", "rope_theta": 10_000 * 4 ** (8 / 6)},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {"rope_type": "llama3", "original_max_position_embeddings": 64},
}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("rope_type", "implementation"),
    [
        *[(name, "auto") for name in STORED_ROPE_PARAMETERS],
        ("yarn", "transformers"),
        *thorough(*[(name, "transformers") for name in STORED_ROPE_PARAMETERS if name != "yarn"]),
    ],
)
def test_rope_scaling_is_trained_saved_and_matches_transformers(
    rope_type, implementation, tokenizer, corpus
):
    expected = STORED_ROPE_PARAMETERS[rope_type]
    random_hf_model("llama", "base", tokenizer)
    args = [
        f"model.rope_scaling={{type: {rope_type}, factor: 4}}",
        "data.seq_len=auto",
        "train.steps=1",
    ]
    args += [f"model.implementation={implementation}", "optim.lr=1e-12"]
    continued("base", corpus, "run", *args)
    stored = json.loads(Path("run/model/config.json").read_text())["rope_parameters"]
    assert {key: stored[key] for key in expected} == pytest.approx(expected)
    saved = find_model("run")
    assert saved.seq_len == saved.arch.max_positions == 256
    torch.testing.assert_close(native_logits("run"), hf_logits("run/model"), rtol=1e-4, atol=1e-4)
    assert (native_logits("run") - native_logits("base")).abs().max() > 0.01
    trained = logits(load_weights(find_model("run/checkpoints/step-1")), TOKENS)
    torch.testing.assert_close(trained, native_logits("run"), rtol=1e-4, atol=1e-4)


def test_yarn_options_match_transformers(tokenizer):
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"beta_fast": 3, "beta_slow": 0.2, "truncate": False, "attention_factor": 1.3}
    random_hf_model("llama", "base", tokenizer, rope_parameters=rope, max_position_embeddings=256)
    torch.testing.assert_close(native_logits("base"), hf_logits("base"), rtol=1e-4, atol=1e-4)


def test_export_can_add_rope_scaling_that_a_checkpoint_lacks(tokenizer):
    random_hf_model("llama", "base", tokenizer)
    rope = {"rope_type": "linear", "factor": 8.0}
    random_hf_model("llama", "condensed", tokenizer, rope_parameters=rope)
    succeed("export", "base", "out", "--rope-scaling", "{type: linear, factor: 8}")
    torch.testing.assert_close(hf_logits("out"), hf_logits("condensed"))
    assert find_model("out").arch.max_positions == 512


@pytest.mark.integration
def test_a_length_beyond_the_positions_names_the_fix(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    args = continue_args("base", corpus, "run", "data.seq_len=200", "train.steps=1")
    assert "64 positions, not 200" in (message := refused(*args))
    assert "model.rope_scaling={type: yarn, factor: 4}" in message
    assert "has 128 positions" in refused(*args, "model.rope_scaling={type: yarn, factor: 2}")
    assert "goes with the type yarn" in refused(
        *args, "model.rope_scaling={type: linear, factor: 4, beta_fast: 9}"
    )
    succeed(*args, "model.max_positions=200")
    assert "64 positions" in command("eval", "base", "--data", corpus, "--seq-len", 100).err


def test_yarn_is_not_suggested_for_a_model_with_legacy_linear_scaling(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    config = json.loads((path := Path("base/config.json")).read_text())
    config |= {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}}
    path.write_text(json.dumps(config))
    message = refused(*continue_args("base", corpus, "run", "data.seq_len=200"))
    assert "before its scaling" in message and "yarn" not in message
    path.write_text(json.dumps(config | {"max_sequence_length": 256}))
    assert find_model("base").arch.max_positions == 256


@pytest.mark.integration
def test_rope_scaling_applies_to_both_streams_of_a_dual_encoder():
    args = ["objective=cls", "train.steps=1"]
    Path("pairs.tsv").write_text("".join(f"{n % 2}\tthe tide\ta blue kite\n" for n in range(9)))
    train("pairs.tsv", "base", *args, "model.encoder=dual", "tokenizer.vocab_size=270")
    scaling = "model.rope_scaling={type: linear, factor: 2}"
    continued("base", "pairs.tsv", "run", *args, scaling, "data.seq_len=64")
    arch = find_model("run").arch
    assert [(x.positions.rope_scaling.factor, x.max_positions) for x in (arch, arch.second)] == [
        (2, 64)
    ] * 2
