"""A run's digests tell its validation text apart from others, whatever the tokenizer."""

import shutil
from pathlib import Path

import pytest

from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.inputs.validation_digests import describe_validation
from pretrainer.training.load_config import load_config

from support import stories


def digests(train, *keys):
    config = load_config(None, [f"data.train={train}", "tokenizer.vocab_size=300", *keys])
    return describe_validation(config, prepare_data(config))


@pytest.mark.parametrize("keys", [[], ["data.valid=valid.txt"]])
def test_the_text_is_recognised_under_another_tokenizer_and_path(corpus, keys):
    Path("valid.txt").write_text("\n".join(stories(20, seed=1)), encoding="utf-8")
    first = digests(corpus, *keys)
    assert first.lossless and digests(shutil.copy(corpus, "moved.txt"), *keys) == first
    larger = digests(corpus, "tokenizer.vocab_size=320", *keys)
    assert larger.text == first.text and larger.tokens != first.tokens
    assert not digests(corpus, "tokenizer.kind=wordpiece", *keys).lossless

    Path("other.txt").write_text("\n".join(stories(120, seed=2)), encoding="utf-8")
    assert (digests("other.txt", *keys).text == first.text) == bool(keys)
    Path("valid.txt").write_text("\n".join(stories(20, seed=3)), encoding="utf-8")
    assert (digests(corpus, *keys).text == first.text) != bool(keys)
