"""An export keeps the trained model's tokenizer, configs and dtype in `transformers`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from pretrainer.core.files import write_files
from pretrainer.model_io.save import export
from pretrainer.model_io.sentence_modules import sentence_files
from pretrainer.model_io.sentence_settings import SentenceSettings
from pretrainer.tokenization.load import load_tokenizer

from support import continued, random_hf_model, refused, succeed, train, train_args

TEXT = "No. 1999: Old Tomás isn't  counting 12345 stones.\n"


def edit(path, **changes):
    values = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(
        json.dumps({k: x for k, x in (values | changes).items() if x is not None})
    )


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "model_type"), [("bpe", "qwen2"), ("wordpiece", "llama")])
def test_an_exported_qwen2_tokenizer_keeps_its_ids(corpus, kind, model_type):
    train(corpus, "run", "model.family=qwen2", f"tokenizer.kind={kind}", "train.steps=1")
    actual = load_tokenizer("run/checkpoints/step-1").encode(TEXT)
    assert (
        AutoTokenizer.from_pretrained("run/model").encode(TEXT, add_special_tokens=False) == actual
    )
    assert AutoConfig.from_pretrained("run/model").model_type == model_type


@pytest.mark.integration
def test_an_export_that_would_fail_stops_the_run_before_its_first_step(
    corpus, empty_cache, monkeypatch
):
    monkeypatch.setattr(export, "would_be_replaced", lambda *arguments: False)
    args = train_args(corpus, "run", "model.family=qwen2", "tokenizer.kind=wordpiece")
    assert "could not be exported" in refused(*args, "train.steps=1")
    assert not Path("run/checkpoints").exists()


@pytest.mark.integration
def test_a_continued_model_keeps_what_training_did_not_change(corpus, tokenizer):
    random_hf_model("llama", "base", tokenizer, attention_dropout=0.1).bfloat16().save_pretrained(
        "base"
    )
    sampling = {"eos_token_id": [0, 182], "do_sample": True, "top_p": 0.9, "suppress_tokens": [7]}
    edit("base/generation_config.json", **sampling)
    edit("base/config.json", our_own_key=3)
    Path("base/LICENSE").write_text("Terms")
    Path("base/README.md").write_text("---\nlicense: other\nlicense_name: 'our: terms'\n---\nHi")
    before = json.loads(Path("base/config.json").read_text())
    continued("base", corpus, "run", "train.steps=2", "train.stop_at=1")
    shutil.rmtree("base")
    succeed("export", "run", "early")
    succeed("train", "run/config.yaml")
    for folder in (Path("early"), Path("run/model")):
        assert (
            sampling.items() <= json.loads((folder / "generation_config.json").read_text()).items()
        )
        assert before.items() <= json.loads((folder / "config.json").read_text()).items()
        assert (folder / "LICENSE").read_text() == "Terms"
        card = ModelCard.load(folder / "README.md").data
        assert (card.license, card.license_name) == ("other", "our: terms")
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generation_follows_the_models_config(tokenizer, model_type, beams):
    model, ids = random_hf_model(model_type, "m", tokenizer), tokenizer.encode_prompt("No. 1")
    options = {"max_new_tokens": 8, "num_beams": beams, "early_stopping": beams > 1}
    plain = model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
    for settings in [
        {"eos_token_id": [0, plain[2]]},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": plain[:1]},
    ]:
        edit("m/generation_config.json", **{"eos_token_id": 0} | settings)
        reference = AutoModelForCausalLM.from_pretrained("m").generate(
            torch.tensor([ids]), **options
        )
        generated = [
            x
            for x in reference[0, len(ids) :].tolist()
            if x not in settings.get("eos_token_id", [0])
        ]
        actual = succeed("generate", "m", "No. 1", "--max-new-tokens", 8, "--beams", beams)["text"]
        assert generated != plain and actual == tokenizer.decode(generated)


@pytest.mark.parametrize("model_type", ["qwen2", "mistral"])
def test_a_missing_key_has_the_default_of_transformers(tokenizer, model_type):
    random_hf_model(model_type, "m", tokenizer)
    edit("m/config.json", max_position_embeddings=None)
    succeed("export", "m", "out")
    reference, actual = (AutoConfig.from_pretrained(name) for name in ("m", "out"))
    assert actual.max_position_embeddings == reference.max_position_embeddings > 2048


def test_barts_separate_dropout_probabilities_are_kept(tokenizer):
    dropouts = {"dropout": 0.2, "attention_dropout": 0.0, "activation_dropout": 0.1}
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "forced_eos_token_id": 0}
    sizes |= dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 32)
    random_hf_model(
        "bart", "m", tokenizer, "Seq2SeqLM", decoder_start_token_id=0, **dropouts, **sizes
    )
    succeed("export", "m", "out")
    assert (dropouts | sizes).items() <= json.loads(Path("out/config.json").read_text()).items()


@pytest.mark.integration
def test_an_encoder_truncates_and_pools_as_its_files_say(corpus):
    train(corpus, "run", "objective=mlm", "model.family=bert", "train.steps=1")
    inputs = AutoTokenizer.from_pretrained("run/model")(
        TEXT * 9, truncation=True, return_tensors="pt"
    )
    assert inputs["input_ids"].shape == (1, 32)
    first = AutoModel.from_pretrained("run/model")(**inputs).last_hidden_state[0, 0]
    write_files(sentence_files(SentenceSettings("first"), 32), Path("run/model"))
    succeed("export", "run", "out")
    assert succeed("embed", "out", TEXT * 9)["embeddings"][0] == pytest.approx(
        first.tolist(), abs=1e-4
    )
    edit("out/1_Pooling/config.json", pooling_mode_max_tokens=True)
    assert "--pooling" in refused("embed", "out", TEXT)


@pytest.mark.integration
@pytest.mark.parametrize("damage", [lambda x: x[:1000], lambda x: x[:-8] + bytes(8)])
def test_a_damaged_model_is_exported_again(trained, corpus, damage):
    shutil.copytree(trained, "run")
    weights = Path("run/model/model.safetensors")
    weights.write_bytes(damage(whole := weights.read_bytes()))
    train(corpus, "run", "train.steps=150", "checkpoint.every=100")
    assert weights.read_bytes() == whole
