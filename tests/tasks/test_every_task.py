"""Tests that every fine-tuning task must pass."""

import json
from pathlib import Path

import pytest

from pretrainer.core.config import flatten
from pretrainer.objectives.config import TASKS

from every_run import SIMILAR_TASKS
from support import assert_same_run, command, step_lines, succeed, tiny, with_thorough
from task_files import task_args, task_file

pytestmark = pytest.mark.integration

COUNT = 24
MAIN_METRIC = {
    "multi_label": "f1",
    "regression": "pearson",
    "ranking": "mrr",
    "retrieval": "ndcg_at_10",
    "ner": "f1",
    "extractive_qa": "exact_match",
    "text2text": "exact_match",
}
# The first line of the predictions, and how many follow.
PREDICTION_FORMAT = {
    "retrieval": ("score", COUNT),
    "ner": ("pred_label", COUNT),
    "extractive_qa": ("{", COUNT + 1),
    "cloze": ("{", COUNT + 1),
    "multiple_choice": ('{"id": 0, "label": ', COUNT - 1),
    "image_classifier": ("label", COUNT // 3),
    "speech2text": ("", COUNT // 3 - 1),
}


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


def test_a_task_learns_and_eval_and_predict_agree_with_validation(task):
    args = tiny("train.steps=90", "train.batch_size=16", "model.dropout=0", "validation.every=45")
    valid = succeed(*task_args(task, "run", *args))["valid"]
    min_score = 0.4 if task in ("simcse", "speech2text") else 0.85
    assert valid[MAIN_METRIC.get(task, "acc")] > min_score, valid
    files = str(task_file(task, "dev", COUNT)).strip("[]").split(", ")
    again = succeed("eval", "run", *(arg for file in files for arg in ("--data", file)))
    assert again.keys() == valid.keys()
    if len(files) > 1:
        alone = succeed("eval", "run", "--data", files[-1])
        assert [*valid["sources"].values()][-1] == pytest.approx(alone, abs=1e-4)
    again = flatten(again)
    for key, value in flatten(valid).items():
        assert again[key] == (pytest.approx(value, abs=1e-4) if type(value) is float else value)
    lines = command("predict", "run", "--data", files[0]).out.splitlines()
    first, rest = PREDICTION_FORMAT.get(task, ("label", COUNT))
    assert lines[0].startswith(first) and len(lines) == 1 + rest
    assert "Example 3, from" in command("preview", "run/config.yaml").out
    assert "<h2>Samples</h2>" in Path("run/report.html").read_text()
    logged = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in logged if "valid_loss" in line] == [0, 45, 90]


@pytest.mark.parametrize("task", with_thorough(TASKS, SIMILAR_TASKS))
def test_a_task_resumes_exactly_and_is_unaffected_by_sharding_and_accumulation(task):
    args = tiny("train.steps=4", "train.batch_size=8", "model.dropout=0", "validation.every=2")
    args += ["optim.name=adamw", "model.init=normal"]
    if task == "ner":
        args.append("objective.crf=true")
    whole = succeed(*task_args(task, "whole", *args))["valid"]
    succeed(*task_args(task, "resumed", *args, "train.stop_at=3"))
    assert succeed(*task_args(task, "resumed", *args))["resumed_from"] == 3
    assert_same_run(Path("resumed"), Path("whole"))
    ranks = ["train.micro_batch_size=3", "parallel={processes: 2, shard: true}"]
    sharded = succeed(*task_args(task, "sharded", *args, *ranks))["valid"]
    assert sharded.keys() == whole.keys() and sharded["tokens"] == whole["tokens"]
    assert sharded["loss"] == pytest.approx(whole["loss"], rel=1e-3)
    for actual, expected in zip(
        step_lines(Path("sharded")), step_lines(Path("whole")), strict=True
    ):
        for key in ("loss", "grad_norm", "tokens"):
            assert actual[key] == pytest.approx(expected[key], rel=1e-3)
