"""A new `mlm` model trains at a higher masking rate than it is validated at."""

from pathlib import Path

import numpy as np
import pytest

from pretrainer.nn.config import IGNORE
from pretrainer.objectives.config import validation_options

from support import assert_same_run, examples_of, losses, refused, succeed, tiny, train

MLM = ["objective=mlm", "objective.full_sentences=true", "data.seq_len=40"]


def masked_share(corpus, *args):
    examples, _ = examples_of(corpus, 4, *args)
    return np.mean([np.not_equal(example["labels"], IGNORE) for example in examples])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], 0.3),
        (["objective.mask_rate=0.15"], 0.15),
        (["objective.mask_rate=[0.5, 0.2]"], 0.5),
    ],
)
def test_the_rate_of_training_examples(keys, expected, corpus):
    assert masked_share(corpus, *tiny(*MLM, *keys)) == pytest.approx(expected)


def test_validation_and_further_training_keep_the_usual_rate_and_a_resume_is_exact(corpus):
    Path("valid.txt").write_text("The night clerk paints the tide. " * 20)
    keys = [*MLM, "data.valid=valid.txt", "train.steps=4"]
    valid = train(corpus, "straight", *keys)["valid"]
    usual = succeed("eval", "straight", "--data", "valid.txt", "objective.mask_rate=0.15")
    higher = succeed("eval", "straight", "--data", "valid.txt", "objective.mask_rate=0.3")
    assert valid["loss"] == pytest.approx(usual["loss"]) != higher["loss"]
    assert masked_share(corpus, *MLM, "model.path=straight") == pytest.approx(0.15)

    train(corpus, "resumed", *keys, "train.stop_at=2")
    assert "mask_rate was [0.3, 0.15]" in refused("train", "resumed", "objective.mask_rate=0.15")
    succeed("train", "resumed")
    assert_same_run(Path("resumed"), Path("straight"))


def test_a_rate_that_is_set_beside_a_reused_config_applies_to_training(corpus):
    train(corpus, "first", *MLM, "train.steps=2")
    train(corpus, "plain", *MLM, "train.steps=2", "objective.mask_rate=0.5")
    succeed("train", "first/config.yaml", "out=reused", "objective.mask_rate=0.5")
    assert losses(Path("reused")) == losses(Path("plain")) != losses(Path("first"))


def test_only_the_rate_of_validation_makes_losses_incomparable():
    assert validation_options({"mask_rate": [0.3, 0.15]}) == {"mask_rate": 0.15}
