"""Models that use the `transformers` implementation, and the registry of custom classes."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import pretrainer
from pretrainer.models.hf_wrapper import registry

from forked import forked_command, keep_remote_code_in
from support import (
    assert_same_run,
    command,
    continue_args,
    continued,
    corpus_for,
    hub_model,
    losses,
    random_hf_model,
    refused,
    succeed,
    thorough,
    train,
    train_args,
)

pytestmark = pytest.mark.integration

CAUSAL = {
    "gemma2": {"head_dim": 8, "sliding_window": 8, "attention_dropout": 0.1},
    "mixtral": {"num_local_experts": 4},  # `transformers` fuses the experts' weights on load
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mamba": {"state_size": 4},
}


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    for classes in registry.CUSTOM.values():
        monkeypatch.setattr(classes, "_lazy", {})
        monkeypatch.setattr(classes, "_loaded", {})


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "mamba", *thorough("opt")])
def test_a_wrapped_model_matches_transformers_and_resumes_exactly(family, tokenizer, corpus):
    model = random_hf_model(family, "base", tokenizer, **CAUSAL[family])
    plain = ["train.steps=1", "model.dropout=0", "optim.clip=null", "data.isolate_documents=false"]
    continued("base", corpus, "one", *plain)
    examples = succeed("preview", *continue_args("base", corpus, "one", *plain)[1:], "--count", 4)
    inputs, labels = (
        torch.tensor([x[k] for x in examples["examples"]]) for k in ("inputs", "labels")
    )
    loss = torch.nn.functional.cross_entropy(model(inputs).logits.mT, labels)
    assert losses(Path("one")) == pytest.approx([loss.item()], rel=1e-5)

    continued("base", corpus, "straight", "train.steps=4")
    continued("base", corpus, "resumed", "train.steps=4", "train.stop_at=2")
    Path("base").rename("gone")
    succeed("train", "resumed/config.yaml")
    assert_same_run(Path("resumed"), Path("straight"))
    assert (
        load_file("straight/model/model.safetensors").keys()
        == load_file("gone/model.safetensors").keys()
    )
    exported = AutoModelForCausalLM.from_pretrained("straight/model")
    ids = tokenizer.encode("A heron")
    generated = exported.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[
        0
    ].tolist()
    texts = succeed(
        "generate", "straight", "A heron", "The night clerk counts", "--max-new-tokens", 6
    )
    assert "A heron" + texts["text"] == tokenizer.decode([x for x in generated if x])


def test_a_wrapped_model_resumes_under_fsdp_on_another_number_of_ranks(tokenizer, corpus):
    random_hf_model("gemma2", "base", tokenizer, head_dim=8)
    args = ["train.steps=6", "optim.lr=0.01", "data.isolate_documents=true"]
    whole = continued("base", corpus, "whole", *args)
    sharded = ["parallel={processes: 2, shard: true}", "train.activation_checkpointing=true"]
    continued("base", corpus, "run", *args, "train.stop_at=2")
    result = continued("base", corpus, "run", *args, *sharded)
    assert losses(Path("run")) == pytest.approx(losses(Path("whole")), rel=1e-4)
    assert result["valid"] == pytest.approx(whole["valid"], rel=1e-4)
    split = continue_args("base", corpus, "split", "parallel={processes: 2, tensor: 2}")
    assert "uses the transformers implementation" in refused(*split)


def test_both_implementations_of_a_family_train_alike(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer, pad_token_id=None)
    args = ["train.steps=5", "optim.lr=0.01", "data.isolate_documents=true"]
    continued("base", corpus, "native", *args)
    continued("base", corpus, "wrapped", *args, "model.implementation=transformers")
    assert losses(Path("wrapped")) == pytest.approx(losses(Path("native")), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "objective", "auto"),
    [
        ("gpt_neox", "lm", AutoModelForCausalLM),
        ("olmo2", "sft", AutoModelForCausalLM),
        ("distilbert", "mlm", AutoModelForMaskedLM),
        *thorough(("mpnet", "mlm", AutoModelForMaskedLM)),
        ("mbart", "mt", AutoModelForSeq2SeqLM),
    ],
)
def test_any_model_type_trains_from_scratch_at_a_chosen_size(family, objective, auto):
    corpus, args = corpus_for(objective), [f"model.family={family}", f"objective={objective}"]
    result = train(corpus, "run", *args, "train.steps=25", "model.ffn_width=40")
    config = auto.from_pretrained("run/model").config
    assert (config.model_type, config.hidden_size, config.num_hidden_layers) == (family, 32, 2)
    assert result["parameters"] < 60_000 and result["valid"]["loss"] < losses(Path("run"))[0] - 0.3
    assert succeed("eval", "run", "--data", corpus)["loss"] < losses(Path("run"))[0] - 0.3
    assert succeed("embed", "run", "A heron")["width"] == 32
    if objective == "mlm":
        best = transformers.pipeline("fill-mask", "run/model")("A heron <|mask|> the tide.")[0]
        guess = succeed("fill-mask", "run", "A heron [MASK] the tide.")["masks"][0][0][0]
        assert guess["score"] == pytest.approx(best["score"], rel=1e-3)


def test_transformers_config_keys_are_set_and_checked(corpus):
    args = train_args(corpus, "run", "model.family=gpt_neox", "train.steps=1")
    assert "use_parallel_residual?" in refused(*args, "model.config.use_paralel_residual=false")
    assert "model.norm: gpt_neox uses the transformers implementation" in refused(
        *args, "model.norm=rms"
    )
    assert "own families" in refused(*args, "objective=bert")
    assert "no masked language model" in refused(*args, "objective=mlm")
    succeed(*args, "model.config={use_parallel_residual: false, layer_norm_eps: 1e-3}")
    config = json.loads(Path("run/model/config.json").read_text())
    assert (config["use_parallel_residual"], config["layer_norm_eps"]) == (False, 1e-3)


def test_a_model_that_would_leak_labels_or_documents_is_refused(tokenizer, corpus):
    random_hf_model("mamba", "mamba", tokenizer)
    args = continue_args("mamba", corpus, "a", "data.isolate_documents=true")
    assert "see each other" in refused(*args, "train.steps=1")
    random_hf_model("electra", "electra", tokenizer)  # its causal LM class attends both ways
    assert "own targets" in refused(*continue_args("electra", corpus, "b", "train.steps=1"))


def test_weights_that_do_not_fit_are_named(tokenizer, corpus):
    random_hf_model("olmo2", "base", tokenizer)
    weights = load_file("base/model.safetensors")
    weights["model.stray.weight"] = weights.pop("model.norm.weight")
    save_file(weights, "base/model.safetensors")
    assert "lacks model.norm.weight" in refused("eval", "base", "--data", corpus)


REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path("ran").touch()

class HeronConfig(LlamaConfig):
    model_type = "heron"

class HeronForCausalLM(LlamaForCausalLM):
    config_class = HeronConfig
"""


def test_remote_code_runs_only_when_it_is_trusted(tokenizer, corpus):
    random_hf_model("llama", "base", tokenizer)
    Path("base/heron.py").write_text(REMOTE)
    classes = {"AutoConfig": "heron.HeronConfig", "AutoModelForCausalLM": "heron.HeronForCausalLM"}
    config = json.loads(Path("base/config.json").read_text())
    config |= {"model_type": "heron", "auto_map": classes, "architectures": ["HeronForCausalLM"]}
    Path("base/config.json").write_text(json.dumps(config))
    args = continue_args("base", corpus, "run", "train.steps=2")
    assert "model.trust_remote_code=true" in refused(*args)
    with pytest.raises(pretrainer.UserError, match="trust_remote_code"):
        pretrainer.load_model("base")
    assert not Path("ran").exists()
    trusted = [*args, "model.trust_remote_code=true"]
    result = forked_command(trusted, partial(keep_remote_code_in, "modules"))
    assert result.status == 0, result.err
    Path("ran").unlink()
    assert Path("run/model/heron.py").read_text() == REMOTE
    assert "--trust-remote-code" in refused("generate", "run", "A heron")
    assert "trust_remote_code" in refused("generate", "run/checkpoints/step-2", "A heron")
    assert not Path("ran").exists()


class SmallConfig(transformers.LlamaConfig):
    model_type = "small"

    def __init__(self, **given):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        super().__init__(**sizes | {"intermediate_size": 16, "vocab_size": 320} | given)


class SmallModel(transformers.LlamaModel):
    config_class = SmallConfig


class SmallForCausalLM(transformers.LlamaForCausalLM):
    config_class = SmallConfig


class Halved(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **given):
        outputs = super().forward(input_ids, **given)
        outputs.logits = outputs.logits / 2
        return outputs


def test_custom_classes_come_before_stock_ones(tokenizer, corpus):
    tiny = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    assert type(pretrainer.init_model("llama", **tiny)) is transformers.LlamaForCausalLM
    assert type(pretrainer.init_model("mpnet", **tiny)) is transformers.MPNetModel
    with pytest.raises(pretrainer.UserError, match="Did you mean llama"):
        pretrainer.init_model("llamma")
    pretrainer.register_model("small", config=SmallConfig, model=SmallModel)
    assert type(pretrainer.init_model("small")) is SmallModel
    pretrainer.register_model("small", causal_lm=SmallForCausalLM)
    train(corpus, "run", "model.family=small", "train.steps=2")
    assert type(pretrainer.load_model("run")) is SmallForCausalLM

    stock = random_hf_model("llama", "base", tokenizer)
    before = succeed("eval", "base", "--data", corpus)["loss"]
    pretrainer.register_model("llama", causal_lm=Halved)
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(pretrainer.load_model("base")(ids).logits, stock(ids).logits / 2)
    assert succeed("eval", "base", "--data", corpus)["loss"] != pytest.approx(before, rel=1e-3)


def test_ranks_import_what_was_registered_by_name(corpus):
    pretrainer.register_model("twin", config="transformers:Olmo2Config")
    pretrainer.register_model("twin", causal_lm="transformers:Olmo2ForCausalLM")
    args = ["model.family=twin", "train.steps=2", "train.stop_at=1", "parallel.processes=2"]
    assert train(corpus, "run", *args)["ranks"] == 2


def test_load_tokenizer_pads_on_the_left_with_eos(trained):
    tokenizer = pretrainer.load_tokenizer(trained)
    rows = tokenizer(["A", "The night clerk counts"], padding=True)
    assert rows["input_ids"][0][0] == tokenizer.eos_token_id and rows["attention_mask"][0][0] == 0


@torch.no_grad()
def test_gpt2_takes_a_mask_for_each_query():
    stock = random_hf_model("gpt2", "base")
    model, ids = pretrainer.load_model("base"), torch.randint(1, 96, (2, 6))
    assert isinstance(model, transformers.GPT2LMHeadModel)
    causal = torch.ones(2, 6, 6).tril()
    torch.testing.assert_close(model(ids, attention_mask=causal).logits, stock(ids).logits)
    apart, positions = causal.clone(), torch.tensor([[0, 1, 2, 0, 1, 2]] * 2)
    apart[:, 3:, :3] = 0
    together = model(ids, attention_mask=apart, position_ids=positions).logits
    torch.testing.assert_close(together[:, 3:], stock(ids[:, 3:]).logits)
    opened = model(ids, attention_mask=torch.ones(2, 6, 6)).logits
    assert not torch.allclose(opened[:, 0], stock(ids).logits[:, 0], atol=1e-3)
    for options in ({}, {"num_beams": 3}, {"use_cache": False}):
        options |= {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
        generated = model.generate(ids, attention_mask=apart, position_ids=positions, **options)
        assert torch.equal(generated[:, 3:], stock.generate(ids[:, 3:], **options))


def test_a_checkpoint_of_gpt_pretrain_is_imported(trained):
    pretrainer.register_model("small", config=SmallConfig, causal_lm=SmallForCausalLM)
    model = pretrainer.init_model("small").eval()
    weights = {f"llm.{name}": x for name, x in model.state_dict().items()}
    torch.save({"state_dict": weights, "hyper_parameters": {"model_name": "small"}}, "a.ckpt")
    assert "--tokenizer" in refused("export", "a.ckpt", "out")
    succeed("export", "a.ckpt", "out", "--tokenizer", trained)
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(pretrainer.load_model("out")(ids).logits, model(ids).logits)
    torch.save({"state_dict": model.state_dict()}, "b.ckpt")
    assert "hyper_parameters" in refused("export", "b.ckpt", "other")


def test_a_real_model_of_another_family_fills_masks_as_transformers_does():
    folder = hub_model("distilbert/distilbert-base-uncased")
    text = "The capital of France is [MASK]."
    best = transformers.pipeline("fill-mask", str(folder))(text)[0]
    result = command("fill-mask", folder, text, "--json")
    assert json.loads(result.out)["masks"][0][0][0]["score"] == pytest.approx(
        best["score"], rel=1e-3
    )
