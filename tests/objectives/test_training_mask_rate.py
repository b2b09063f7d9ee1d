"""A new `mlm` model trains at a higher masking rate than it is validated at."""

from pathlib import Path

import numpy as np
import pytest

from pretrainer.nn.config import IGNORE

from support import assert_same_run, examples_of, succeed, tiny, train

MLM = ["objective=mlm", "objective.full_sentences=true", "data.seq_len=40"]


def masked_share(corpus, *args):
    examples, _ = examples_of(corpus, 4, *args)
    return np.mean([np.not_equal(example["labels"], IGNORE) for example in examples])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], 0.3),
        (["objective.mask_rate=0.15"], 0.15),
        (["objective.mask_rate=0.2", "objective.training_mask_rate=0.5"], 0.5),
    ],
)
def test_the_rate_of_training_examples(keys, expected, corpus):
    assert masked_share(corpus, *tiny(*MLM, *keys)) == pytest.approx(expected)


def test_validation_and_further_training_keep_the_usual_rate_and_a_resume_is_exact(corpus):
    Path("valid.txt").write_text("The night clerk paints the tide. " * 20)
    keys = [*MLM, "data.valid=valid.txt", "train.steps=4"]
    valid = train(corpus, "straight", *keys)["valid"]
    usual = succeed("eval", "straight", "--data", "valid.txt", "objective.training_mask_rate=0.15")
    higher = succeed("eval", "straight", "--data", "valid.txt", "objective.mask_rate=0.3")
    assert valid["loss"] == pytest.approx(usual["loss"]) != higher["loss"]
    assert masked_share(corpus, *MLM, "model.path=straight") == pytest.approx(0.15)

    train(corpus, "resumed", *keys, "train.stop_at=2")
    succeed("train", "resumed")
    assert_same_run(Path("resumed"), Path("straight"))
