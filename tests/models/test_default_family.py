"""The default causal model is a plain Qwen3. Loaded models and stored runs stay as they are."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

import pretrainer
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.mapping.hf_config import class_name, to_hf_config, why_no_hf_class
from pretrainer.models.compose import adjust_pretrained, compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.families import FROM_SCRATCH
from pretrainer.models.init import arch_for_pretrained_embeddings
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.base import Objective
from pretrainer.tokenization import tokenizer as tokenizer_module
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.pipelines import runtime_pipeline
from pretrainer.tokenization.train import train_tokenizer

from support import (
    assert_same_run,
    corpus_for,
    logits,
    random_model,
    stories,
    succeed,
    thorough,
    train,
    train_args,
)

LM = ModelRequirements("lm", 96, 32)
TEXT = "He'LL pay 2024.\n\n\tif (x.y):  \r\n  渡輪，過海。cafe\u0301 👩‍🚀 The ferry"


def new_model(**keys):
    return compose(ModelConfig.parse(keys), LM, 2, 64)


@contextmanager
def earlier_defaults():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Objective, "family", "nanochat")
        patch.setitem(FROM_SCRATCH, "qwen3", {})
        patch.setattr("pretrainer.training.inputs.tokenizer.runtime_pipeline", lambda *_: None)
        yield patch


def pre_tokenizer(folder):
    return json.loads(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))["pre_tokenizer"]


@pytest.mark.parametrize(
    ("keys", "prefix"),
    [
        ({}, "Qwen3"),
        ({"activation": "gelu"}, "Qwen3"),
        ({"attention_bias": True, "tie_embeddings": True, "kv_heads": 1}, "Qwen3"),
        ({"logit_cap": 0}, "Qwen3"),
        ({"logit_cap": 30}, "NanoChat"),
        ({"activation": "relu2"}, "NanoChat"),
        ({"activation": "gelu", "gated": False}, "NanoChat"),
        ({"norm": "plain_rms"}, "NanoChat"),
        ({"embedding_norm": True}, "NanoChat"),
        ({"implementation": "transformers"}, "Qwen3"),
        (
            {"implementation": "transformers", "config": {"final_logit_softcapping": 9.0}},
            "NanoChat",
        ),
    ],
)
def test_keys_without_a_family_give_a_model_that_transformers_has(keys, prefix):
    arch = new_model(**keys)
    assert (why_no_hf_class(arch), class_name(arch)) == (None, f"{prefix}ForCausalLM")


def test_the_logit_cap_can_be_changed_or_turned_off():
    tokens = torch.arange(8)[None]
    uncapped = logits(random_model("nanochat", logit_cap=0), tokens)
    for cap, keys in ((15, {}), (2, {"logit_cap": 2})):
        capped = logits(random_model("nanochat", **keys), tokens)
        torch.testing.assert_close(capped, cap * (uncapped / cap).tanh())
    arch = new_model(family="nanochat", logit_cap=0)
    assert to_hf_config(arch, {})["final_logit_softcapping"] is None
    assert adjust_pretrained(ModelConfig(logit_cap=0), LM, arch) == arch


def test_a_pretrained_model_keeps_its_logit_cap():
    with pytest.raises(pretrainer.UserError, match=r"model\.logit_cap: .* has 15"):
        adjust_pretrained(ModelConfig(logit_cap=0), LM, new_model(family="nanochat"))


def test_a_logit_cap_needs_a_head_over_the_vocabulary():
    classifier = replace(LM, heads=("cls",), labels=("a", "b"))
    with pytest.raises(pretrainer.UserError, match=r"model\.logit_cap: this has no effect"):
        compose(ModelConfig(logit_cap=30), classifier, 2, 64)


def arch_to_continue(folder):
    source = find_model(str(folder))
    return arch_for_pretrained_embeddings(source.arch, *open_weights(source))


@pytest.mark.parametrize("tied", [False, True])
def test_a_qwen3_from_elsewhere_keeps_the_usual_learning_rates(tied):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 96}
    Qwen3ForCausalLM(Qwen3Config(tie_word_embeddings=tied, **sizes)).save_pretrained("base")
    assert arch_to_continue("base").init == "normal"


@pytest.mark.integration
def test_a_default_model_keeps_its_learning_rates_when_transformers_saves_it_again(trained):
    Qwen3ForCausalLM.from_pretrained(trained / "model").save_pretrained("copy")
    arch = arch_to_continue("copy")
    assert (arch.family, arch.init, arch.embedding_std) == ("qwen3", "zero_output", 0.3)


@pytest.mark.integration
def test_the_default_tokenizer_splits_as_qwen_does_and_transformers_keeps_it(trained):
    theirs = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    loaded = AutoTokenizer.from_pretrained(trained / "model")
    words = loaded.backend_tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert words == theirs.pre_tokenize_str(TEXT)
    ids = loaded(TEXT, add_special_tokens=False).input_ids
    assert ids == load_tokenizer(str(trained / "model")).encode(TEXT)
    assert loaded.decode(ids) == TEXT  # so the accent has not been composed


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "Sequence"), ({"objective": "mlm"}, "ByteLevel"), ({"version": 1}, "ByteLevel")],
)
def test_a_tokenizer_trained_alone_suits_the_family_of_its_objective(corpus, options, kind):
    pretrainer.train_tokenizer(corpus, "tokenizer", vocab_size=320, **options)
    assert pre_tokenizer("tokenizer")["type"] == kind


def test_chunks_of_a_long_text_keep_their_ids_under_qwens_pattern(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "CHUNK_CHARS", 97)
    text = TEXT.join(stories(100))
    tokenizer = train_tokenizer([text], "bpe", 500, pipeline=runtime_pipeline("qwen3", 2))
    chunks = [chunk for chunk, _ in tokenizer.split_long_text(text)]
    assert len(chunks) > 100
    assert [i for chunk in chunks for i in tokenizer.encode(chunk)] == tokenizer.encode(text)


@pytest.mark.integration
@pytest.mark.parametrize("family", ["auto", *thorough("qwen3")])
def test_a_run_stopped_under_the_earlier_defaults_ends_as_it_would_have(corpus, family):
    keys = [f"model.family={family}", "train.steps=4"]
    with earlier_defaults():
        train(corpus, "whole", *keys)
        train(corpus, "stopped", *keys, "train.stop_at=2")
    assert train(corpus, "stopped", *keys)["resumed_from"] == 2
    assert_same_run(Path("stopped"), Path("whole"))


@pytest.mark.thorough
@pytest.mark.integration
@pytest.mark.parametrize("names_tokenizer", [True, False])
def test_a_run_that_died_unsaved_keeps_its_family_with_its_tokens(tokenizer, names_tokenizer):
    """A tokenizer that is trained again splits the year, so that run starts as a new one."""
    corpus = Path("years.txt")
    corpus.write_text("".join(f"{text} 1999\n" for text in stories(120)), encoding="utf-8")
    tokenizer.save(Path("tokenizer"))
    keys = ["train.steps=2", *(["tokenizer.path=tokenizer"] if names_tokenizer else [])]
    with earlier_defaults() as patch, pytest.raises(SystemExit):
        patch.setattr("pretrainer.training.trainer.Trainer.fit", lambda _: sys.exit(9))
        pretrainer.train(None, *train_args(corpus, "run", *keys)[1:])
    assert Path("run/run.json").exists()
    train(corpus, "run", *keys)
    family = "nanochat" if names_tokenizer else "qwen3"
    assert find_model("run").arch.family == family


@pytest.mark.thorough
@pytest.mark.integration
def test_a_default_model_becomes_a_classifier_that_transformers_has(trained):
    data = f"data.train={corpus_for('cls')}"
    succeed("finetune", "classifier", f"model.path={trained}", data, "out=run", "train.steps=2")
    config = json.loads(Path("run/model/config.json").read_text())
    assert config["architectures"] == ["Qwen3ForSequenceClassification"]
