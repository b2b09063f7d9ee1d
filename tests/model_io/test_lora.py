"""LoRA adapters and frozen weights, compared with `peft`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import (
    assert_same_run,
    continue_args,
    continued,
    corpus_for,
    final_weights,
    losses,
    random_hf_model,
    refused,
    succeed,
    thorough,
    train,
    train_args,
)

pytestmark = pytest.mark.integration

TOKENS = torch.randint(1, 96, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("llama", ["model.lora={rank: 2, alpha: 7, targets: [q_proj, v_proj]}"]),
        ("gpt2", ["model.lora={rank: 2, targets: [query, value, ffn]}"]),
        ("bloom", ["model.lora=2"]),
        ("gpt2", ["model.lora=2", "model.implementation=transformers"]),
        *thorough(("llama", ["model.lora=4"])),
        *thorough(("olmo2", ["model.lora={rank: 2, targets: o_proj}"])),
    ],
)
def test_peft_gives_the_merged_model_from_the_adapter(family, args, tokenizer, corpus):
    from peft import PeftModel

    base = random_hf_model(family, "base", tokenizer)
    before = base(TOKENS).logits
    result = continued("base", corpus, "run", *args, "train.steps=6", "optim.lr=0.02")
    succeed("export", "run", "adapter", "--adapter")
    merged = AutoModelForCausalLM.from_pretrained("run/model")(TOKENS).logits
    adapted = PeftModel.from_pretrained(base, "adapter")(TOKENS).logits
    torch.testing.assert_close(adapted, merged, rtol=1e-4, atol=1e-4)
    assert (merged - before).abs().max() > 0.05
    held_out = continued(
        "run/checkpoints/step-6", corpus, "more", "train.steps=1", "optim.lr=1e-12"
    )
    assert held_out["valid"] == pytest.approx(result["valid"], rel=1e-4)
    optimizer_state = load_file("run/checkpoints/step-6/optimizer.safetensors")
    assert all("lora_" in name for name in optimizer_state if "/" in name)


def test_adapters_resume_exactly_and_shard(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    args = ["model.lora={rank: 4, dropout: 0.1}", "train.steps=6", "optim.lr=0.02"]
    continued("base", corpus, "straight", *args)
    continued("base", corpus, "resumed", *args, "train.stop_at=3")
    continued("base", corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))
    args += ["model.lora.dropout=0", "train.activation_checkpointing=true"]
    continued("base", corpus, "whole", *args)
    continued("base", corpus, "sharded", *args, "parallel={processes: 2, shard: true}")
    assert losses(Path("sharded")) == pytest.approx(losses(Path("whole")), rel=1e-4)
    weights = final_weights(Path("sharded")), final_weights(Path("whole"))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)


def test_trainable_embeddings_freezes_all_other_weights(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    continued("base", corpus, "run", "model.trainable=embeddings", "train.steps=3")
    old, new = load_file("base/model.safetensors"), final_weights(Path("run"))
    moved = {name for name in old if not torch.equal(old[name], new[name])}
    assert moved == {"model.embed_tokens.weight", "lm_head.weight"}
    assert "no run or checkpoint with model.lora" in refused("export", "run", "x", "--adapter")


def test_invalid_lora_and_freezing_settings_are_refused(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    args = continue_args("base", corpus, "run", "train.steps=1")
    assert "no layer is called qproj" in refused(*args, "model.lora.targets=qproj")
    assert "has no new tokens" in refused(*args, "model.trainable=new_embeddings")
    assert "Name model.path" in refused(*train_args(corpus, "run", "model.lora=true"))
    succeed(*args, "model.lora=true", "model.trainable=embeddings")
    assert "more than its adapters" in refused("export", "run", "x", "--adapter")


def test_new_tokens_in_spare_rows_and_new_heads_are_not_left_untrained(tokenizer):
    random_hf_model("llama", "base", tokenizer, vocab_size=tokenizer.size + 27)
    args = ["objective={name: sft, template: chatml}", "model.lora=4", "train.steps=2"]
    args = continue_args("base", corpus_for("sft"), "run", *args, "data.seq_len=64")
    assert "would stay untrained" in refused(*args)
    succeed(*args, "model.trainable=new_embeddings")
    name = "model.embed_tokens.weight"
    moved = (final_weights(Path("run"))[name] != load_file("base/model.safetensors")[name]).any(1)
    assert moved.nonzero().min() == tokenizer.size
    train(corpus_for("cls"), "classes", "objective=cls", "train.steps=1")
    args = continue_args("classes", corpus_for("lm"), "b", "objective=lm", "model.lora=4")
    assert "has no lm head" in refused(*args, "model.mask=causal")


def test_an_adapter_names_the_base_weights_that_it_was_trained_on(corpus):
    train(corpus, "base", "train.steps=2")
    succeed(*continue_args("base", corpus, "run", "model.lora=4", "train.steps=2"))
    train(corpus, "base", "train.steps=4", "train.extend=true")
    succeed("export", "run", "adapter", "--adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(Path("base/model-step-2").absolute())
