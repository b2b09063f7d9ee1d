"""Import and export of causal language models, compared with `transformers`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from pretrainer import PretrainerError, UserError
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights
from pretrainer.model_io.save import export
from pretrainer.models.families import FROM_SCRATCH
from pretrainer.tokenization.processor import Processor

from support import FAMILIES, TINY, hub_model, logits, losses, random_model, refused, succeed, train

TOKENS = torch.randint(96, (2, 40), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"type": "llama3", "factor": 8, "original_max_position_embeddings": 24}
SMALL = {"vocab_size": 320, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}


def load_reference(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def assert_same_logits(native, reference):
    torch.testing.assert_close(
        logits(native.eval(), TOKENS), reference(TOKENS).logits, rtol=1e-4, atol=1e-4
    )


def save_hf_model(family, folder="hf_model", **settings):
    torch.manual_seed(0)
    rotary = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes = SMALL | ({"n_positions": 64} if family == "gpt2" else rotary)
    config = AutoConfig.for_model(family, **sizes | settings, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def rewrite(change, folder="hf_model"):
    path = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(weights), path, metadata={"format": "pt"})


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_matches_transformers_and_imports_back_unchanged(family, tied, tokenizer):
    model = random_model(family, tie_embeddings=tied)
    export.export_model(model, Processor(tokenizer), Path("out"), {})
    assert_same_logits(model, load_reference("out"))
    back = load_weights(find_model("out"))
    if tied:  # such embeddings do not show how a family draws a new model's
        back.arch = back.arch.with_settings(**FROM_SCRATCH[family])
    assert back.arch == model.arch and back.num_parameters == load_reference("out").num_parameters()
    torch.testing.assert_close(back.weights(), model.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in FAMILIES],
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("nanochat", {"final_logit_softcapping": None}),
    ],
)
def test_an_imported_model_matches_transformers(family, settings):
    reference = save_hf_model(family, **settings)
    assert_same_logits(load_weights(find_model("hf_model")), reference)


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 4}, LLAMA3])
def test_rotary_scaling_changes_the_logits_and_survives_export(scaling, tokenizer):
    scaled = random_model("llama", rope_scaling=scaling)
    assert not torch.allclose(
        logits(scaled, TOKENS), logits(random_model("llama"), TOKENS), atol=1e-2
    )
    export.export_model(scaled, Processor(tokenizer), Path("out"), {})
    assert_same_logits(scaled, load_reference("out"))
    assert find_model("out").arch == scaled.arch


@pytest.mark.integration
def test_a_sharded_bf16_export_loads(trained, monkeypatch):
    monkeypatch.setattr("pretrainer.model_io.weight_writer.SHARD_BYTES", 30_000)
    succeed("export", trained, "out", "--dtype", "bf16")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 1
    assert load_reference("out").dtype == torch.bfloat16
    assert_same_logits(
        load_weights(find_model("out")), load_reference("out").float().to(torch.float32)
    )


def test_legacy_weight_names_load():
    reference = save_hf_model("gpt2")

    def old(name):
        name = name.removeprefix("transformer.")
        return name.replace("weight", "gamma").replace("bias", "beta") if "ln_" in name else name

    rewrite(lambda w: {old(k): v for k, v in w.items()} | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    assert_same_logits(load_weights(find_model("hf_model")), reference)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda w: {k.replace("1.mlp.up", "1.mlp.upp"): v for k, v in w.items()},
            r"lacks model.layers.1.mlp.up_proj.weight.*unexpected model.layers.1.mlp.upp_proj",
        ),
        (lambda w: w | {"model.norm.weight": torch.ones(1)}, r"model.norm.weight.*shape \(1,\)"),
    ],
)
def test_missing_or_misshapen_weights_are_refused(change, expected):
    save_hf_model("llama")
    rewrite(change)
    with pytest.raises(UserError, match=expected):
        load_weights(find_model("hf_model"))


def test_an_unsupported_config_option_fails_the_logit_check():
    save_hf_model("gpt2", scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(PretrainerError, match="logits of hf_model differ"):
        load_weights(find_model("hf_model"))


def test_an_export_that_fails_the_logit_check_leaves_nothing(tokenizer, monkeypatch):
    model, right = random_model("llama"), export.to_hf_config
    monkeypatch.setattr(export, "to_hf_config", lambda *x: right(*x) | {"hidden_act": "relu"})
    with pytest.raises(PretrainerError, match="logits"):
        export.export_model(model, Processor(tokenizer), Path("out"), {})
    assert list(Path().iterdir()) == []


def test_unsupported_and_weightless_models_are_refused(corpus, tokenizer):
    save_hf_model("llama", hidden_act="mish")
    assert find_model("hf_model").arch.hf_model
    config = json.loads(Path("hf_model/config.json").read_text())
    for change, expected in (
        ({"model_type": "heron"}, "no model type 'heron'"),
        ({"model_type": "deit"}, "no language model"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ):
        Path("hf_model/config.json").write_text(json.dumps(config | change))
        assert expected in refused("eval", "hf_model", "--data", corpus)
    save_hf_model("llama")
    tokenizer.save(Path("hf_model"))
    Path("hf_model/model.safetensors").rename("hf_model/tf_model.h5")
    assert "neither model.safetensors nor pytorch_model.bin" in refused(
        "eval", "hf_model", "--data", corpus
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_continues_from_a_model_folder(family, corpus, tokenizer):
    reference = save_hf_model(family)
    tokenizer.save(Path("hf_model"))
    args = [f"data.train={corpus}", "model.path=hf_model", "data.seq_len=32", "model.dropout=0"]
    args += ["train.batch_size=4", "train.steps=3", "train.precision=fp32"]
    args += ["data.isolate_documents=false"]
    examples = succeed("preview", *args, "--count", 4)["examples"]
    succeed("train", *args, "out=run")
    inputs, labels = (torch.tensor([x[name] for x in examples]) for name in ("inputs", "labels"))
    first = torch.nn.functional.cross_entropy(reference(inputs).logits.mT, labels)
    assert losses(Path("run"))[0] == pytest.approx(first.item(), abs=1e-4)
    assert type(load_reference("run/model")) is type(reference)
    assert "model.layers: hf_model has 2, not 3" in refused(
        "train", *args, "out=b", "model.layers=3"
    )


@pytest.mark.integration
def test_a_vocabulary_that_does_not_fit_is_refused(corpus, trained):
    args = ["train", f"data.train={corpus}", "out=run", f"model.path={trained}"]
    succeed("tokenizer", "train", "large", "--data", corpus, "--vocab-size", 350)
    assert "350 tokens does not fit the 320 rows" in refused(*args, "tokenizer.path=large")
    succeed("tokenizer", "train", "other", "--data", corpus, "--kind", "wordpiece")
    assert "gives other ids" in refused(*args, "tokenizer.path=other")
    assert "model.vocab_size: 300 rows" in refused(*args[:3], *TINY, "model.vocab_size=300")


@pytest.mark.integration
def test_any_checkpoint_exports_and_nothing_is_overwritten(trained):
    assert succeed("export", trained / "checkpoints" / "step-100", "early")["step"] == 100
    assert succeed("export", trained, "late")["path"] == "late"
    assert not torch.equal(
        load_reference("early")(TOKENS).logits, load_reference("late")(TOKENS).logits
    )
    assert_same_logits(
        load_weights(find_model(str(trained / "checkpoints/step-150"))), load_reference("late")
    )
    assert "already exists" in refused("export", trained, "late")


def test_the_model_cards_example_runs(corpus):
    train(corpus, "run", "train.steps=2")
    assert "auto_map" not in json.loads(Path("run/model/config.json").read_text())
    generate = pipeline("text-generation", "run/model")
    assert generate("Once upon", max_new_tokens=3)[0]["generated_text"].startswith("Once upon")


@pytest.mark.integration
def test_real_gpt2_generates_as_in_transformers():
    name = "distilbert/distilgpt2"
    folder = hub_model(name)
    reference, tokenizer = load_reference(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=8, do_sample=False)[0, -8:]
    native = succeed("generate", name, "The capital of France is", "--max-new-tokens", 8)
    assert native["text"] == tokenizer.decode(expected)
