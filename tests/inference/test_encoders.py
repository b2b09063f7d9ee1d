"""Filling masks and embedding texts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer, pipeline

import pretrainer

from support import command, hub_model, refused, succeed, thorough, train

pytestmark = pytest.mark.integration

TEXTS = ["The ferry [MASK] nine stones.", "[MASK] heron paints the [MASK]."]


@pytest.fixture(scope="module")
def encoder(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("encoder") / "run"
    train(corpus, out, "objective=mlm", "train.steps=60")
    return out / "model"


def assert_fills_as_the_pipeline_does(name):
    fill, actual = (
        pipeline("fill-mask", str(name)),
        succeed("fill-mask", name, *TEXTS, "--top-k", 3),
    )
    for text, masks in zip(TEXTS, actual["masks"], strict=True):
        expected = fill(text.replace("[MASK]", fill.tokenizer.mask_token), top_k=3)
        for guesses, references in zip(
            masks, expected if len(masks) > 1 else [expected], strict=True
        ):
            assert {x["id"]: x["score"] for x in guesses} == pytest.approx(
                {x["token"]: x["score"] for x in references}, abs=1e-4
            )


def test_fill_mask_gives_what_the_pipeline_gives(encoder):
    assert_fills_as_the_pipeline_does(encoder)
    filled, guesses = command("fill-mask", encoder, TEXTS[0]).out.splitlines()
    assert filled.endswith(" nine stones.") and guesses.count("%") == 5


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", *thorough("FacebookAI/roberta-base")]
)
def test_real_encoders_fill_masks(name):
    assert_fills_as_the_pipeline_does(hub_model(name))


@torch.no_grad()
def hidden_states(folder, text):
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0].numpy()


def test_embeddings_pool_the_states_of_transformers(encoder):
    texts = ["A heron", "", "The night clerk mends the long road."]
    rows = [hidden_states(encoder, text) for text in texts]
    for pooling, reduce in {
        "auto": lambda x: x.mean(0),
        "max": lambda x: x.max(0),
        "first": lambda x: x[0],
        "last": lambda x: x[-1],
    }.items():
        actual = pretrainer.embed(encoder, texts, pooling=pooling)["embeddings"]
        np.testing.assert_allclose(actual, [reduce(row) for row in rows], atol=1e-4)
    Path("a.txt").write_text("\n".join(texts) + "\n", encoding="utf-16", newline="\r\n")
    assert (
        succeed("embed", encoder, "--lines", "a.txt", "--out", "v.npy", "--normalize")["count"] == 3
    )
    means = np.array([row.mean(0) for row in rows])
    np.testing.assert_allclose(
        np.load("v.npy"), means / np.linalg.norm(means, axis=1)[:, None], atol=1e-4
    )


def test_a_real_sentence_transformer_gives_the_reference_embedding():
    folder = hub_model(name := "sentence-transformers/all-MiniLM-L6-v2")
    (actual,) = succeed("embed", name, "The ferry left at dawn.")["embeddings"]
    mean = np.asarray(hidden_states(folder, "The ferry left at dawn.").mean(0))
    np.testing.assert_allclose(actual, mean / np.linalg.norm(mean), atol=1e-5)  # from modules.json


def test_usage_errors_name_their_fix(encoder):
    assert "Write [MASK]" in refused("fill-mask", encoder, "Nothing is hidden.")
    assert "Shorten the text" in refused("fill-mask", encoder, "tide " * 50 + "[MASK]")
    assert "`pretrainer fill-mask`" in refused("generate", encoder, "The ferry")
    assert "are cut there" in command("embed", encoder, "tide " * 50).err
    assert "--lines FILE" in refused("embed", encoder)
    Path("v.npy").write_text("mine")
    assert "new .npy file" in refused("embed", encoder, "a", "--out", "v.npy")
    Path("a.txt").write_text("The ferry")
    assert "needs the lm head" in refused("eval", encoder, "--data", "a.txt", "--objective", "lm")
