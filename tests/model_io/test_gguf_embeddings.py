"""Embedding models as GGUF files: the real llama.cpp and Ollama against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest
from embedding_models import (
    TEXTS,
    assert_same_vectors,
    edit_json,
    finetuned,
    noisy_base,
    saved_by_the_library,
    sentence_transformer,
)
from gguf_support import EXACT
from ollama_server import ollama_server

import pretrainer

from llama_cpp_server import llama_server, program
from support import hub_model, refused, stories, succeed, thorough, train

modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytestmark = pytest.mark.integration

SHORT_TEXTS = [*TEXTS[:-1], stories(3)[2][:70]]  # llama-server refuses a text beyond the context
LOCAL = {"num_hidden_layers": 4, "local_attention": 6, "cls_token_id": 0, "sep_token_id": 0}
# llama.cpp looks GELU up in a table of f16 values, even for weights in f32.
TOLERANCES = {"f32": 3e-4, "f16": 1e-3, "q8_0": 1e-2}


def served_vectors(gguf, texts, *options):
    with llama_server(gguf, "--embeddings", *options) as server:
        return np.array(
            [x["embedding"] for x in server.post("/v1/embeddings", input=texts)["data"]]
        )


def reference(folder, texts):
    return sentence_transformer(folder).encode(texts, normalize_embeddings=True)


@pytest.mark.parametrize(
    ("family", "tokenizer", "pooling", "settings", "file_type"),
    [
        ("bert", "bert", "mean", {}, "f32"),
        ("roberta", "bpe", "cls", {"type_vocab_size": 1}, "f16"),
        ("modernbert", "bpe", "mean", LOCAL, "f32"),
        *thorough(
            ("bert", "bert", "lasttoken", {"hidden_act": "gelu_new"}, "q8_0"),
            ("xlm-roberta", "bert", "mean", {}, "f32"),
            ("modernbert", "bert", "cls", LOCAL | {"global_attn_every_n_layers": 2}, "f16"),
            ("modernbert", "bpe", "mean", LOCAL | {"global_attn_every_n_layers": 1}, "q8_0"),
            ("llama", "bpe", "mean", {}, "f32"),
            ("gpt2", "bpe", "lasttoken", {}, "f32"),
        ),
    ],
)
def test_llama_server_gives_the_vectors_of_sentence_transformers(
    family, tokenizer, pooling, settings, file_type
):
    program("llama-server")
    base = noisy_base(family, "base", tokenizer, **settings)
    if "bert" not in family:
        edit_json("base/tokenizer_config.json", pad_token="<|endoftext|>")
    folder = saved_by_the_library(base, "model", pooling=pooling, length=56)
    result = succeed("export", folder, "model.gguf", "--quantize", file_type)
    assert result["context_length"] == 56
    served = served_vectors("model.gguf", SHORT_TEXTS, *EXACT)
    assert_same_vectors(served, reference(folder, SHORT_TEXTS), TOLERANCES[file_type])


@pytest.mark.parametrize("family", ["qwen3", *thorough("nanochat")])
def test_a_causal_model_is_served_with_the_prefixes_that_its_export_states(family, corpus):
    program("llama-server")
    train(corpus, "base", f"model.family={family}", "train.steps=5")
    keys = ["objective.query_prefix=ask: ", "objective.passage_prefix=tell: "]
    run = finetuned("retrieval", "base", "run", "objective.pooling=last", *keys)
    result = succeed("export", run, "model.gguf", "--quantize", "f32")
    assert result["prompts"] == {"query": "ask: ", "document": "tell: "}
    assert '"ask: " before each query' in result["notes"][0]
    texts = ["A heron", "The tide mends"]
    served = served_vectors("model.gguf", [f"ask: {text}" for text in texts], *EXACT)
    assert_same_vectors(served, sentence_transformer(run / "model").encode_query(texts), 1e-4)


def test_the_default_encoder_goes_from_pretraining_to_search(corpus):
    program("llama-server")
    texts = ["A heron", "The tide mends her maps.", "35 😀"]
    train(corpus, "base", "objective=mlm", "train.steps=20")
    succeed("export", "base", "base.gguf")
    expected = pretrainer.embed("base", texts, normalize=True)["embeddings"]
    assert_same_vectors(served_vectors("base.gguf", texts), expected, TOLERANCES["f16"])
    run = finetuned("retrieval", "base", "run")
    succeed("export", run, "run.gguf")
    expected = pretrainer.embed(run, texts)["embeddings"]
    assert_same_vectors(reference(run / "model", texts), expected)
    assert_same_vectors(served_vectors("run.gguf", texts), expected, TOLERANCES["f16"])


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("albert", {}, "no ALBERT"),
        ("bert", {"hidden_act": "relu"}, "model.activation=relu"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("modernbert", LOCAL | {"attention_bias": True}, "model.attention_bias=true"),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}, "every n-th"),
    ],
)
def test_a_model_that_the_runtime_lacks_is_refused(family, settings, reason):
    noisy_base(family, "model", "bert", **settings)
    assert reason in refused("export", "model", "model.gguf")
    assert not Path("model.gguf").exists()


def test_a_pooling_or_head_that_the_runtime_lacks_is_refused():
    from transformers import AutoModelForSequenceClassification

    base = noisy_base("bert", "base", "bert")
    saved_by_the_library(base, "max", pooling="max")
    assert "no max pooling" in refused("export", "max", "model.gguf")
    saved_by_the_library(base, "dense", modules.Dense(32, 8))
    assert "a Dense module" in refused("export", "dense", "model.gguf")
    saved_by_the_library(noisy_base("bert", "cased"), "lowered")
    edit_json("lowered/sentence_bert_config.json", do_lower_case=True)
    assert "tokenizer" in refused("export", "lowered", "model.gguf")
    AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(base)
    assert "a cls head" in refused("export", base, "model.gguf")


@pytest.mark.parametrize(
    ("name", "file_type", "min_cosine"),
    [
        ("all-MiniLM-L6-v2", "f16", 0.99999),
        *thorough(
            ("all-MiniLM-L6-v2", "q8_0", 0.999),
            ("paraphrase-multilingual-MiniLM-L12-v2", "f16", 0.99999),
            ("paraphrase-multilingual-MiniLM-L12-v2", "q8_0", 0.999),
        ),
    ],
)
def test_a_real_model_keeps_its_vectors(name, file_type, min_cosine):
    program("llama-server")
    folder = hub_model(f"sentence-transformers/{name}")
    succeed("export", folder, "model.gguf", "--quantize", file_type)
    texts = [*SHORT_TEXTS, "def f(x):\n\treturn x + 1", "渡輪在黎明時離開。"]
    cosines = (served_vectors("model.gguf", texts) * reference(folder, texts)).sum(1)
    assert cosines.min() > min_cosine


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "tokenizer"), [("bert", "bert"), ("roberta", "bpe")])
def test_ollama_embeds_and_truncates_as_sentence_transformers_does(family, tokenizer):
    program("ollama")
    folder = saved_by_the_library(noisy_base(family, "base", tokenizer), "model")
    modelfile = succeed("export", folder, "model.gguf")["modelfile"]
    texts = ["A heron", "The ferry crosses the harbour.", "the tide mends her maps " * 20]
    with ollama_server() as ollama:
        ollama.create("tiny", modelfile)
        served = ollama.post("/api/embed", "tiny", input=texts)["embeddings"]
    assert_same_vectors(served, reference(folder, texts), TOLERANCES["f16"])
