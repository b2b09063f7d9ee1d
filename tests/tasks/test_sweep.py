"""Tests cross-validation and grid search."""

from pathlib import Path

import numpy as np
import pytest

import pretrainer
from pretrainer.model_io.load.pretrained import find_model

from support import refused, succeed, tiny, train
from task_files import task_args, task_file

pytestmark = pytest.mark.integration


def test_out_of_fold_features_come_from_the_model_that_did_not_see_the_row():
    train = task_file("classifier", count=48)
    args = [f"data.train={train}", "data.folds=3", "out=cv", *tiny("train.steps=12")]
    result = succeed("finetune", "classifier", *args)
    features, rows = np.load(result["features"]), train.read_text().splitlines()[1:]
    truth = np.array([row.startswith("good") for row in rows])
    each = [
        [x["prob"] for x in pretrainer.predict(f"cv/fold-{k}", train)["predictions"]]
        for k in range(3)
    ]
    folds = np.abs(np.array(each) - features).sum(-1).argmin(0)
    np.testing.assert_allclose(np.array(each)[folds, range(48)], features, atol=1e-5)
    for fold, valid in enumerate(result["folds"]):
        assert valid["acc"] == pytest.approx((features.argmax(1) == truth)[folds == fold].mean())
        assert abs(truth[folds == fold].sum() - truth.sum() / 3) <= 1.5
        seen = {
            x["text"].strip()
            for x in succeed("preview", f"cv/fold-{fold}", "--count", 32)["examples"]
        }
        assert len(seen) > 25
        for row in np.array(rows)[folds == fold]:
            assert not any(text.endswith(f">{row.partition(chr(9))[2]}</s>") for text in seen)
    assert result["valid"]["acc"] == pytest.approx(np.mean([x["acc"] for x in result["folds"]]))
    succeed("predict", "cv", "--data", train, "--out", "test_features.npy")
    np.testing.assert_allclose(np.load("test_features.npy"), np.mean(each, 0), atol=1e-6)
    assert succeed("finetune", "classifier", *args)["resumed_from"] == 12
    assert "Name one, such as cv/fold-0" in refused("export", "cv", "out")
    assert "Remove data.valid" in refused(
        "finetune", "classifier", *args, f"data.valid={train}", "out=x"
    )


def test_a_grid_keeps_its_best_trial():
    args = task_args("regression", "grid", *tiny("train.steps=30"))
    result = succeed(*args, "--grid", "optim.lr=[1e-9, 0.01]", "--grid", "train.seed=[1]")
    assert result["settings"] == {"optim.lr": "0.01", "train.seed": "1"}
    assert result["valid"]["spearman"] == max(x["spearman"] for x in result["trials"])
    scores = succeed("eval", "grid", "--data", task_file("regression", "dev", 24))
    assert scores["loss"] == pytest.approx(result["valid"]["loss"], rel=1e-4)
    assert "optim.lr" in refused(*args, "out=other", "--grid", "optim.lr=[1, fast]")
    assert not Path("other").exists()


@pytest.mark.parametrize("task", ["multi_label", "multiple_choice"])
def test_the_folds_of_other_tasks_are_averaged(task):
    data = task_file(task)
    succeed(
        "finetune", task, f"data.train={data}", "data.folds=2", "out=run", *tiny("train.steps=2")
    )
    mean, *each = (
        pretrainer.predict(x, data)["predictions"][0]["prob"]
        for x in ("run", "run/fold-0", "run/fold-1")
    )
    assert mean == pytest.approx(np.mean(each, 0))


def test_simcse_adds_dropout_to_a_model_that_has_none(corpus):
    train(corpus, "encoder", "objective=mlm", "train.steps=1")
    succeed(*task_args("simcse", "run", "model.path=encoder", "train.steps=1"))
    assert find_model("run").arch.dropout == 0.1
