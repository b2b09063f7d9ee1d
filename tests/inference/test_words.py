"""Exporting token embeddings, and finding the nearest tokens to a word."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.decomposition import PCA

import pretrainer
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.vocab_files import load_vocab_file

from support import command, random_hf_model, refused, stories, succeed, train
from tencent_files import word_list


@pytest.fixture
def bert():
    random_hf_model(
        "bert",
        Path("bert"),
        load_vocab_file(Path(word_list()), TokenizerConfig(kind="bert")),
        "MaskedLM",
    )
    model = transformers.AutoModel.from_pretrained("bert")
    return model, transformers.AutoTokenizer.from_pretrained("bert")


def test_a_built_vocabulary_covers_the_corpus():
    Path("a.txt").write_text("山 山\u3000a\r\n[UNK] 山", encoding="utf-8")
    assert (
        succeed("vocab", "build", "words.txt", "--data", "a.txt", "--min-count", 2)["vocab_size"]
        == 105
    )
    succeed("vocab", "build", "chars.txt", "--data", "a.txt", "--kind", "char")
    tokenizer = load_vocab_file(Path("chars.txt"), TokenizerConfig(kind="char"))
    assert tokenizer.encode("山 \u3000山") == [104, 105, 106, 104]
    counts = succeed("vocab", "compare", "words.txt", "chars.txt")
    assert counts == {"first": 105, "second": 113, "only_first": 0, "only_second": 8, "both": 105}
    assert "new file" in refused("vocab", "build", "chars.txt", "--data", "a.txt")


def test_an_adapted_model_reads_shared_words_as_before(bert):
    Path("new.txt").write_text("[PAD]\nzebra\nheron\n[SEP]\n[CLS]\n[UNK]\n[MASK]\nthe\n")
    assert succeed("vocab", "adapt", "bert", "new.txt", "new", "--kind", "bert")["kept"] == 7
    old, new = (
        transformers.pipeline("fill-mask", x)("the [MASK]", targets=["the", "heron"])
        for x in ("bert", "new")
    )
    assert new[0]["score"] / new[1]["score"] == pytest.approx(
        old[0]["score"] / old[1]["score"], rel=1e-4
    )


@torch.no_grad()
def test_nearest_tokens_match_transformers(bert):
    model, tokenizer = bert
    Path("some.txt").write_text("otter\nheron\nmoth\nlynx\n")
    args = ["vocab", "nearest", "bert", "heron", "--candidates", "some.txt"]
    for context in ([], ["--context", "we saw a heron there"]):

        def vector(word, context=context):
            if not context:
                return model.get_input_embeddings().weight[tokenizer.vocab[word]]
            return model(**tokenizer(f"we saw a {word} there", return_tensors="pt"))[0][0, 4]

        expected = {
            x: float(torch.cosine_similarity(vector("heron"), vector(x), 0))
            for x in ("otter", "moth", "lynx")
        }
        (nearest,) = succeed(*args, *context)["nearest"]
        assert [x["token"] for x in nearest] == sorted(expected, key=expected.get, reverse=True)
        assert {x["token"]: x["score"] for x in nearest} == pytest.approx(expected, abs=1e-5)
    assert "not in the vocabulary" in command("vocab", "nearest", "bert", "鷺").err
    assert "not one token" in refused(*args, "--context", "we saw it")
    succeed("vocab", "vectors", "bert", "vectors.txt")
    assert Path("vectors.txt").read_text().startswith(f"{len(tokenizer)} 32\n[PAD] ")


@pytest.mark.integration
def test_whitening_matches_scikit_learn(trained):
    plain, whitened = (
        np.array(pretrainer.embed(trained, stories(40), whiten=x)["embeddings"]) for x in (None, 4)
    )
    expected = PCA(4, whiten=True).fit_transform(plain)
    np.testing.assert_allclose(
        abs(whitened), abs(expected) / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-3
    )
    assert "span 1 direction" in refused("embed", trained, "a", "b", "--whiten", 2)


@pytest.mark.integration
def test_kept_weights_are_averaged_and_resharded(corpus, trained):
    train(corpus, "run", "train.steps=3", "checkpoint={every: 1, keep: 1, keep_weights: true}")
    steps = [f"run/weights/step-{n}" for n in (1, 2, 3)]
    succeed("average", *steps, "--out", "mean")
    each = [
        load_file(Path(pretrainer.export(x, x[-6:])["path"], "model.safetensors")) for x in steps
    ]
    mean = load_file("mean/model.safetensors")
    torch.testing.assert_close(mean, {key: sum(x[key] for x in each) / 3 for key in mean})
    succeed("export", "mean", "small", "--shard-size", "50kB")
    assert len(list(Path("small").glob("model-*.safetensors"))) > 2
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained("small").state_dict(), mean
    )
    train(corpus, "other", "train.steps=1", "model.layers=1")
    assert "differ in their layers" in refused("average", "run", "other", "--out", "x")
