"""Tests which tokens masked language modelling selects, and how it replaces them."""

from collections import Counter

import numpy as np
import pytest

from pretrainer.nn.config import IGNORE
from pretrainer.objectives.common.masking import Masker, MaskingOptions
from pretrainer.tokenization.train import TEMPLATE_ROLES, train_tokenizer
from pretrainer.tokenization.word_boundaries import WordFinder

from support import stories

CHINESE = "山上的茶园在清晨起雾。我们喜欢自然语言处理，也喜欢图书馆。"


def vocabulary(kind, size=330):
    return train_tokenizer([*stories(60), *[CHINESE] * 3], kind, size, ["mask", *TEMPLATE_ROLES])


def draws(tokenizer, text, count=300, **options):
    before, between, after = tokenizer.special_template
    ids = tokenizer.encode(text)
    tokens = np.array([*before, *ids, *between, *ids, *after])
    masker = Masker(tokenizer, MaskingOptions(**options))
    return tokens, [masker.mask(tokens, np.random.default_rng(seed)) for seed in range(count)]


def test_masking_follows_the_mask_rate_and_the_80_10_10_rule():
    tokenizer, outcomes = vocabulary("bpe"), Counter()
    tokens, examples = draws(tokenizer, " ".join(stories(3)))
    for example in examples:
        chosen, inputs = example["labels"] != IGNORE, example["inputs"]
        assert chosen.sum() == round(0.15 * len(tokens))
        assert (example["labels"] == tokens)[chosen].all() and (inputs == tokens)[~chosen].all()
        assert not set(inputs[chosen]) & (
            tokenizer.all_special_ids - {tokenizer.special_ids["mask"]}
        )
        masked = inputs == tokenizer.special_ids["mask"]
        outcomes.update(
            np.where(masked, "mask", np.where(inputs == tokens, "kept", "random"))[chosen]
        )
    shares = {outcome: count / outcomes.total() for outcome, count in outcomes.items()}
    assert shares == pytest.approx({"mask": 0.8, "kept": 0.1, "random": 0.1}, abs=0.02)


@pytest.mark.parametrize("unit", ["whole_word_masking", "ngram_masking", "span_masking"])
def test_special_tokens_are_never_selected(unit):
    tokenizer = vocabulary("bpe")
    tokens, examples = draws(tokenizer, "A heron counts the tide.", mask_rate=0.6, **{unit: True})
    ever = np.any([example["labels"] != IGNORE for example in examples], axis=0)
    assert ever.tolist() == [token not in tokenizer.all_special_ids for token in tokens]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece", "bert", "char"])
@pytest.mark.parametrize(
    "words",
    [["Old", " lanterns", " recount", ":", " harbours", "."], ["我们", "喜欢", "图书馆", "。"]],
    ids=["english", "chinese"],
)
def test_word_boundaries_are_found_without_retokenizing(kind, words):
    pytest.importorskip("rjieba")
    tokenizer = vocabulary(kind, 290)
    ids = np.array(tokenizer.encode("".join(words)))
    parts = np.split(ids, np.flatnonzero(WordFinder(tokenizer)(ids))[1:])
    found = [tokenizer.decode(part.tolist()).replace(" ", "").lower() for part in parts]
    assert found == [word.strip().lower() for word in words] and len(ids) > len(words)


def test_whole_words_are_masked_together():
    tokenizer = vocabulary("wordpiece", 170)
    tokens, examples = draws(tokenizer, " ".join(stories(3)), whole_word_masking=True)
    inner = np.array([tokenizer.id_to_token(token).startswith("##") for token in tokens.tolist()])
    assert inner.any()
    for example in examples:
        chosen = example["labels"] != IGNORE
        assert (chosen == np.roll(chosen, 1))[inner].all()


@pytest.mark.parametrize(
    ("option", "probabilities"),
    [("span_masking", 0.8 ** np.arange(10)), ("ngram_masking", 1 / np.arange(1, 4))],
)
def test_span_and_ngram_lengths_follow_the_published_distributions(option, probabilities):
    tokenizer = vocabulary("space")
    tokens = np.array(tokenizer.encode("the " * 30_000))
    units = Masker(tokenizer, MaskingOptions(**{option: True})).select(
        tokens, np.random.default_rng(0)
    )[1]
    lengths = np.bincount(np.bincount(units))[1:]
    assert lengths / lengths.sum() == pytest.approx(probabilities / probabilities.sum(), abs=0.015)
