"""Extending a model's vocabulary with the command, and loading the result in `transformers`."""

import json
import random
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pretrainer.model_io.edit.bigram_init import bigram_features
from pretrainer.tokenization.extend import extend_tokenizer
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.train import train_tokenizer

from support import (
    continued,
    final_weights,
    hub_model,
    random_hf_model,
    refused,
    shared,
    stories,
    succeed,
    thorough,
)

WORDS = [
    "臺灣",
    "玉山",
    "滷肉飯",
    "夜市",
    "高鐵",
    "颱風",
    "捷運",
    "珍珠奶茶",
    "海岸",
    "縣市",
    "的",
    "是",
    "很",
    "在",
    "和",
    "𠊎",
]
KINDS = ["bpe", "unigram", "wordpiece", "sentencepiece-bpe", "sentencepiece-unigram"]


def new_language_text(count, seed):
    rng = random.Random(seed)
    greek = ["θάλασσα", "βουνό", "καράβι", "φως", "θάλασσες"]
    return [
        "".join(rng.choices(WORDS, k=9)) + "。 " + " ".join(rng.choices(greek, k=3))
        for _ in range(count)
    ]


def base_tokenizer(kind):
    if not kind.startswith("sentencepiece"):
        return train_tokenizer(stories(120), kind, 320)
    with Path("old.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(stories(120)),
            model_writer=file,
            model_type=kind.partition("-")[2],
            vocab_size=340,
            byte_fallback=True,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    return load_tokenizer("old.model")


@pytest.fixture
def text():
    Path("new.txt").write_text("\n".join(new_language_text(200, 0)), encoding="utf-8")
    return "new.txt"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.integration
def test_old_ids_stay_and_every_new_token_is_reached(kind, text):
    tokenizer = base_tokenizer(kind).with_chat_template(
        "{{ 1 }}", ["<|late|>"]
    )  # takes the last id
    model = random_hf_model("llama", "base", tokenizer)
    result = succeed("tokenizer", "extend", "base", "out", "--data", text, "--add", 120)
    old, new = AutoTokenizer.from_pretrained("base"), AutoTokenizer.from_pretrained("out")
    assert old.get_vocab().items() < new.get_vocab().items()
    assert result["vocab_size"] == len(new) == len(old) + result["added"] and result["added"] > 30
    for english in stories(5, seed=3):
        assert new.encode(english) == old.encode(english)

    held_out = new_language_text(50, 1)
    rows = new(held_out, add_special_tokens=False)["input_ids"]
    spaceless = (lambda x: x.replace(" ", "")) if kind == "wordpiece" else str
    assert [spaceless(new.decode(row)) for row in rows] == list(map(spaceless, held_out))
    if kind != "wordpiece":  # WordPiece had one unknown token for each word
        assert 2 * sum(map(len, rows)) < sum(map(len, old(held_out)["input_ids"]))
        assert result["tokens_per_character_before"] > 2 * result["tokens_per_character_after"]
    seen = {x for row in new(new_language_text(200, 0))["input_ids"] for x in row}
    for token_id in set(range(len(old), len(new))) - seen:  # an unused token is part of a merge
        token = new.convert_ids_to_tokens(token_id)
        assert "bpe" in kind and [x.id for x in new.backend_tokenizer.model.tokenize(token)] == [
            token_id
        ]

    ids = torch.tensor([old.encode(stories(1)[0])[:40]])
    grown = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(grown(ids).logits[..., : len(old)], model(ids).logits)


@pytest.mark.integration
@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_new_embeddings_start_at_the_mean_of_their_pieces_and_can_train_alone(
    family, tokenizer, text
):
    random_hf_model(family, "base", tokenizer, vocab_size=330)  # has unused embedding rows
    succeed("tokenizer", "extend", "base", "out", "--data", text, "--add", 100)
    (token_id,) = load_tokenizer("out").encode("臺灣")
    old, new = load_file("base/model.safetensors"), load_file("out/model.safetensors")
    embeddings = ["model.embed_tokens.weight", "lm_head.weight"]
    for name in embeddings:
        torch.testing.assert_close(new[name][token_id], old[name][tokenizer.encode("臺灣")].mean(0))
    sharded = ["parallel={processes: 2, shard: true}"] if family == "llama" else []
    continued("out", text, "run", "model.trainable=new_embeddings", "train.steps=4", *sharded)
    for name, weight in final_weights(Path("run")).items():
        kept = slice(tokenizer.size if name in embeddings else None)
        assert torch.equal(weight[kept], new[name][kept])
        assert name not in embeddings or not torch.equal(weight[token_id], new[name][token_id])


@pytest.mark.parametrize("family", ["llama", *thorough("gpt2", "gemma2", "phi")])
def test_bigram_features_keep_old_rows_and_make_new_tokens_as_likely_as_they_are(
    family, tokenizer, text
):
    base = random_hf_model(family, "base", tokenizer)
    embeddings = base.get_input_embeddings().weight.data
    embeddings += 4 * embeddings[0]  # as after training, the hidden states share a large mean
    base.save_pretrained("base")
    succeed("tokenizer", "extend", "base", "out", "--data", text, "--add", 40, "--init", "bigrams")
    model = AutoModelForCausalLM.from_pretrained("out")
    for name, weight in base.state_dict().items():
        assert torch.equal(model.state_dict()[name][: len(weight)], weight)
    ids = torch.tensor(load_tokenizer("out").encode(Path(text).read_text())[:4096]).view(-1, 32)
    predicted = model(ids).logits.softmax(-1).mean((0, 1))[tokenizer.size :]
    counted = ids.flatten().bincount(minlength=model.config.vocab_size)[tokenizer.size :] / 4096
    assert (predicted - counted).abs().sum() < 0.2 * counted.sum()


def test_tokens_with_the_same_neighbours_get_the_same_bigram_features():
    ids = torch.tensor([0, 1, 3, 0, 2, 3, 4, 5, 6] * 50)
    features = bigram_features(ids, vocab_size=8, rank=5)
    torch.testing.assert_close(features[1], features[2], atol=1e-2, rtol=0)
    assert features[1] @ features[5] < 0.5 and not features[7].any()


def test_the_result_is_the_same_every_time(tokenizer):
    first, second = (
        extend_tokenizer(tokenizer, new_language_text(99, 0), 80, "x") for _ in range(2)
    )
    assert first.tokenizer.files == second.tokenizer.files and len(first.old_ids) == 80


def test_what_cannot_be_extended_is_refused(tokenizer, text):
    random_hf_model("llama", "base", tokenizer)
    random_hf_model("llama", "words", train_tokenizer(stories(20), "space", 100))
    Path("digits.txt").write_text("1 2 3")
    args = ["tokenizer", "extend", "base", "out", "--data"]
    assert "needs no new token" in refused(*args, "digits.txt", "--add", 5)
    assert "add:" in refused(*args, text, "--add", 0)
    assert "cannot be extended" in refused(*args[:2], "words", *args[3:], text, "--add", 5)
    random_hf_model("bert", "encoder", tokenizer)
    bigrams = [text, "--add", 5, "--init", "bigrams"]
    assert "not a causal" in refused(*args[:2], "encoder", *args[3:], *bigrams)
    assert "init:" in refused(*args, *bigrams[:-1], "random")
    assert not Path("out").exists()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "min_ratio"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
        # These two lose the text as unknown tokens.
        *thorough(("google-t5/t5-small", 0), ("google-bert/bert-base-uncased", 0)),
    ],
)
def test_real_tokenizers_learn_chinese(name, min_ratio):
    texts, held_out = (
        shared(f"data/zh-tw/{part}.txt").read_text(encoding="utf-8")[:size].split("\n")
        for part, size in (("train", 100_000), ("valid", 20_000))
    )
    old = load_tokenizer(str(hub_model(name, weights=False)))
    new = extend_tokenizer(old, texts, 4000, name).tokenizer
    before, after = ([x for text in held_out for x in side.encode(text)] for side in (old, new))
    assert old.vocabulary.items() < new.vocabulary.items() and min_ratio * len(after) < len(before)
    assert after.count(new.unknown_id) < 0.04 * len(after)
    assert json.loads(new.files["tokenizer_config.json"]) == old.settings
