"""Exported embedding models in the real sentence-transformers, and its own folders in `embed`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from embedding_models import (
    TEXTS,
    assert_same_vectors,
    edit_json,
    finetuned,
    noisy_base,
    saved_by_the_library,
    sentence_transformer,
)
from huggingface_hub import metadata_load
from safetensors.torch import load_file

import pretrainer

from support import (
    continued,
    hub_model,
    losses,
    refused,
    stories,
    succeed,
    thorough,
    train,
    write_jsonl,
)

modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytestmark = pytest.mark.integration

PROMPTS = {"query": "ask: ", "document": "tell: ", "topic": "about "}


def embed(model, texts=TEXTS, **options):
    return np.array(pretrainer.embed(model, texts, **options)["embeddings"])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return noisy_base("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def with_prompts(bert, tmp_path_factory):
    """A folder as the library saves it, which keeps the maximum length in the tokenizer's files."""
    options = {"pooling": "cls", "prompts": PROMPTS, "default_prompt_name": "topic"}
    return saved_by_the_library(bert, tmp_path_factory.mktemp("st"), modules.Normalize(), **options)


@pytest.fixture(scope="module")
def with_dense(bert, tmp_path_factory):
    options = {"pooling": "max", "prompts": PROMPTS, "default_prompt_name": "topic"}
    out = tmp_path_factory.mktemp("dense")
    return saved_by_the_library(bert, out, modules.Dense(32, 8), truncate_dim=4, **options)


@pytest.fixture(scope="module")
def simcse(with_dense, tmp_path_factory):
    out = tmp_path_factory.mktemp("simcse") / "run"
    return finetuned("simcse", with_dense, out, "checkpoint.every=1")


def assert_gives_the_vectors_of_training(run, texts):
    """Compare with `embed`, and with the similarities that the task's own code computes."""
    vectors = sentence_transformer(run / "model").encode(texts)
    assert_same_vectors(embed(run, texts), vectors)
    texts = [text for text in texts if text and text == text.strip()]  # as a file's reader has them
    vectors = sentence_transformer(run / "model").encode(texts)
    write_jsonl("pairs.jsonl", [{"text_a": texts[0], "text_b": text} for text in texts])
    predictions = pretrainer.predict(run, "pairs.jsonl")["predictions"]
    assert_same_vectors([row["label"] for row in predictions], vectors @ vectors[0])


def test_training_replaces_every_module_of_the_base(simcse):
    assert_gives_the_vectors_of_training(simcse, [*TEXTS, "", "a [SEP] </s> <|sep|> b"])
    model = sentence_transformer(simcse / "model")
    assert [type(module).__name__ for module in model] == ["Transformer", "Pooling", "Normalize"]
    assert (model.max_seq_length, model.similarity_fn_name) == (20, "cosine")
    assert not any(model.prompts.values()) and model.default_prompt_name is None
    assert not list(simcse.glob("model/*Dense"))


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("gpt2", "last"),
        ("qwen3", "last"),
        *thorough(("llama", "mean"), ("roberta", "first"), ("albert", "max")),
        *thorough(("modernbert", "mean"), ("gpt_neox", "last"), ("distilbert", "mean")),
    ],
)
def test_each_family_gives_the_vectors_of_training(family, pooling):
    base = noisy_base(family, "base", **{"hidden_dim": 48} if family == "distilbert" else {})
    # A tokenizer that was set up for chat: it has a template, and pads and truncates on the left.
    chat = {"chat_template": "{% for m in messages %}user: {{ m.content }}{% endfor %}"}
    edit_json("base/tokenizer_config.json", padding_side="left", truncation_side="left", **chat)
    run = finetuned("simcse", base, "run", f"objective.pooling={pooling}")
    assert_gives_the_vectors_of_training(run, TEXTS)
    succeed("average", run, run / "checkpoints/step-2", "--out", "mean")
    assert_same_vectors(embed("mean"), embed(run))


@pytest.mark.parametrize("family", ["modernbert", *thorough("bert", "roberta", "qwen3", "gpt2")])
def test_retrieval_is_exported_with_its_prefixes(family):
    prefixes = ["objective.query_prefix=ask: ", "objective.passage_prefix=tell: "]
    base = noisy_base(family, "base")
    run = finetuned("retrieval", base, "run", *prefixes)
    model, texts = sentence_transformer(run / "model"), [*TEXTS, ""]
    assert model.prompts == {"query": "ask: ", "document": "tell: "}
    assert_same_vectors(embed(run, texts), model.encode(texts))
    assert_same_vectors(embed(run, texts, prompt_name="query"), model.encode_query(texts))
    assert_same_vectors(embed(run, texts, prompt_name="document"), model.encode_document(texts))
    # Training on from this folder keeps the prefixes, and its first loss is that of these vectors.
    valid = write_jsonl("valid.jsonl", [{"query": "a heron", "passage": "nine stones"}])
    fixed = ["model.dropout=0", "data.shuffle=false", f"data.valid={valid}"]
    again = finetuned("retrieval", run, "again", *fixed)
    queries, passages = model.encode_query(stories(4)), model.encode_document(stories(4, seed=1))
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(20 * queries @ passages.T), torch.arange(4)
    )
    assert losses(again)[0] == pytest.approx(loss.item(), rel=1e-4)


def test_checkpoints_and_averages_export_the_same_modules(simcse):
    first, last = sorted((simcse / "checkpoints").iterdir())[-2:]
    expected = embed(simcse)
    assert_same_vectors(embed(last), expected)
    succeed("export", last, "out")
    assert_same_vectors(sentence_transformer("out").encode(TEXTS), expected)
    succeed("average", first, simcse, "--out", "mean")
    vectors = sentence_transformer("mean").encode(TEXTS)
    assert_same_vectors(embed("mean"), vectors)
    assert_same_vectors(np.linalg.norm(vectors, axis=1), 1)


def test_the_card_shows_code_that_runs(simcse, with_prompts, capsys):
    succeed("export", with_prompts, "out")
    for folder in (simcse / "model", Path("out")):
        metadata = metadata_load(folder / "README.md")
        assert metadata["library_name"] == "sentence-transformers"
        assert metadata["pipeline_tag"] == "sentence-similarity"
        code = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
        exec(code.replace("path/to/this/folder", str(folder)), names := {})
        expected = embed(folder, ["When did the ferry leave?"], prompt_name="query")
        assert_same_vectors(names["queries"], expected)


@pytest.mark.parametrize("family", ["bert", *thorough("qwen3", "distilbert")])
def test_lora_is_exported_merged_and_as_an_adapter(family):
    pytest.importorskip("peft")
    base = noisy_base(family, "base", **{"hidden_dim": 48} if family == "distilbert" else {})
    run = finetuned("simcse", base.resolve(), "run", "model.lora={rank: 2}")
    expected = embed(run)
    assert np.abs(expected - embed(base, normalize=True))[:2].max() > 1e-3
    succeed("export", run, "adapter", "--adapter")
    for folder in ("run/model", "adapter"):
        assert_same_vectors(sentence_transformer(folder).encode(TEXTS), expected)


def test_embed_follows_the_prompts_and_the_length_of_the_librarys_folder(with_prompts):
    model, texts = sentence_transformer(with_prompts), [*TEXTS, ""]
    assert_same_vectors(embed(with_prompts, texts), model.encode(texts))
    query = succeed("embed", with_prompts, "--prompt-name", "query", *texts)["embeddings"]
    assert_same_vectors(query, model.encode_query(texts))
    document = embed(with_prompts, texts, prompt_name="document")
    assert_same_vectors(document, model.encode_document(texts))
    for prompt in ("", "see ", f"see{model.tokenizer.sep_token}"):
        actual = succeed("embed", with_prompts, "--prompt", prompt, *texts)["embeddings"]
        assert_same_vectors(actual, model.encode(texts, prompt=prompt))
    assert "query, document, topic" in refused("embed", with_prompts, "a", "--prompt-name", "q")
    assert "either" in refused("embed", with_prompts, "a", "--prompt-name=query", "--prompt=b")


def test_a_prompt_named_passage_is_not_left_out_unnoticed(with_prompts):
    shutil.copytree(with_prompts, "model")
    config = {"prompts": {"passage": "tell: "}, "default_prompt_name": None, "truncate_dim": 5}
    edit_json("model/config_sentence_transformers.json", **config)
    assert "query, passage" in refused("embed", "model", "a", "--prompt-name", "document")
    expected = sentence_transformer("model").encode(TEXTS, prompt_name="passage")
    assert_same_vectors(embed("model", prompt_name="passage"), expected)


def test_lower_casing_is_kept_by_embed_and_by_training(with_prompts):
    shutil.copytree(with_prompts, "base")
    edit_json("base/sentence_bert_config.json", do_lower_case=True)
    assert_same_vectors(embed("base"), sentence_transformer("base").encode(TEXTS))
    model = sentence_transformer(finetuned("simcse", "base", "run") / "model")
    assert_same_vectors(model.encode(["THE FERRY"]), embed("run", ["the ferry"]))


def test_an_export_and_further_pretraining_keep_the_modules(with_dense, corpus):
    shutil.copytree(with_dense, "base")
    weights = Path("base/2_Dense/model.safetensors")
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))  # as older models have
    weights.unlink()
    succeed("export", "base", "out")
    assert not list(Path("out").rglob("*.bin"))
    expected = sentence_transformer(with_dense).encode(TEXTS)
    assert_same_vectors(sentence_transformer("out").encode(TEXTS), expected)
    continued("base", corpus, "run", "objective=mlm", "train.steps=1", "optim.lr=1e-9")
    assert_same_vectors(sentence_transformer("run/model").encode(TEXTS), expected)
    assert "a Dense module" in refused("embed", "out", "a")


def test_a_released_simcse_export_keeps_its_vectors(simcse):
    """Pretrainer 0.1 wrote only the pooling, so its vectors were neither normalised nor cut."""
    shutil.copytree(simcse / "model", "old")
    listed = Path("old/modules.json")
    listed.write_text(json.dumps(json.loads(listed.read_text())[:2]))
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
        Path("old", name).unlink()
    edit_json("old/tokenizer_config.json", model_max_length=64)
    expected = embed("old", pooling="mean")
    succeed("export", "old", "out")
    for folder in ("old", "out"):
        assert_same_vectors(embed(folder), expected)
    assert_same_vectors(sentence_transformer("out").encode(TEXTS), expected)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "pooling mean and max"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pooling weightedmean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves out the prompt"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "json: max_seq_length: expected"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "json: prompts: expected"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation on the left"),
    ],
)
def test_embed_refuses_what_it_would_not_reproduce(with_prompts, file, changes, message):
    shutil.copytree(with_prompts, "model")
    edit_json(f"model/{file}", **changes)
    assert message in refused("embed", "model", "a")


@pytest.mark.thorough
def test_a_masked_language_model_gets_the_mean_there_too(corpus):
    train(corpus, "run", "objective=mlm", "train.steps=3")
    assert_same_vectors(sentence_transformer("run/model").encode(TEXTS), embed("run"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"]
)
def test_real_bases_give_the_vectors_of_training(name):
    run = finetuned("simcse", hub_model(name), "run", "optim.lr=1e-5")
    assert_gives_the_vectors_of_training(run, [*TEXTS, "", "a [SEP] </s> b"])
