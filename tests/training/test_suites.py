"""Tests the benchmarks of `validation.tasks`, against `eval --task` on stored models."""

import json
import random
from pathlib import Path

import pytest
import torch

import pretrainer
from pretrainer.training.load_config import load_config

from support import (
    assert_same_run,
    continue_args,
    random_hf_model,
    refused,
    stories,
    succeed,
    thorough,
    train_args,
    write_jsonl,
)

CHOICE = "{name: choice, data: choices.jsonl, limit: 30}"
QA = "{name: qa, data: questions.jsonl, every: 3, max_new_tokens: 6, batch_size: 4, label: qa}"
EVALS = {
    "choices.jsonl": ["choice", "--data", "choices.jsonl", "task.limit=30"],
    "qa": ["qa", "--data", "questions.jsonl", "task.max_new_tokens=6", "task.batch_size=4"],
}
RUN = ["train.steps=4", "validation.every=2", "optim.lr=0.02", "model.dropout=0.1"]


@pytest.fixture(autouse=True)
def _files():
    rng = random.Random(0)
    words = sorted({word for story in stories(20) for word in story.split()[2:]})
    items = [(rng.choice(words), rng.sample(words, 3)) for _ in range(40)]
    write_jsonl("choices.jsonl", [{"question": q, "choices": x, "answer": 0} for q, x in items])
    write_jsonl("questions.jsonl", [{"question": q, "answers": x} for q, x in items[:10]])


@pytest.fixture
def base(tokenizer):
    """Save a model in bf16, so that the export rounds the weights that were trained."""
    model = random_hf_model("llama", "base", tokenizer, tie_word_embeddings=True)
    model.to(torch.bfloat16).save_pretrained("base")
    return "base"


def logged(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["tasks"]) for line in lines if "tasks" in line]


def evaluated(model):
    return {label: succeed("eval", model, "--task", *args) for label, args in EVALS.items()}


class Recorder(pretrainer.Callback):
    def __init__(self):
        self.calls = []

    def on_task_scores(self, run, step, scores):
        self.calls.append((step, scores))


@pytest.mark.integration
def test_tasks_run_at_their_intervals_equal_eval_and_leave_training_alone(base, corpus):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _, *keys = continue_args(base, corpus, "run", *RUN, f"validation.tasks=[{CHOICE}, {QA}]")
    keys.append("log.tensorboard=true")
    recorder = Recorder()
    assert pretrainer.train(None, *keys, "train.stop_at=2", callbacks=[recorder])["tasks"] is None
    result = pretrainer.train("run", "train.stop_at=null", callbacks=[recorder])
    lines = logged("run")
    expected = [(0, [*EVALS]), (2, ["choices.jsonl"]), (3, ["qa"]), (4, [*EVALS])]
    assert [(step, list(scores)) for step, scores in lines] == expected and recorder.calls == lines
    assert lines[0][1] == evaluated(base) != lines[-1][1]
    assert lines[-1][1] == result["tasks"] == evaluated("run")
    curve = events.EventAccumulator("run/tensorboard").Reload().Scalars("tasks/qa/f1")
    assert [x.step for x in curve] == [0, 3, 4]
    assert curve[-1].value == pytest.approx(result["tasks"]["qa"]["f1"])
    succeed(*continue_args(base, corpus, "quiet", *RUN, "validation.every=null"))
    assert_same_run(Path("run"), Path("quiet"))


@pytest.mark.integration
@pytest.mark.parametrize(
    "keys",
    [
        "parallel.processes=2 parallel.shard=true model.lora.rank=2",
        *thorough(
            "model.lora.rank=2",
            "parallel.processes=2 parallel.shard=false",
            "parallel.processes=2 parallel.pipeline=2",
            "parallel.processes=2 parallel.tensor=2",
            "parallel.processes=2 parallel.shard=true model.implementation=transformers",
        ),
    ],
)
def test_tasks_score_the_live_weights_under_any_layout(base, corpus, keys):
    args = [*RUN, *keys.split(), f"validation.tasks=[{CHOICE}, {QA}]"]
    result = succeed(*continue_args(base, corpus, "run", *args))
    assert result["tasks"] == evaluated("run") != logged("run")[0][1]


@pytest.mark.thorough
def test_the_result_has_the_scores_of_the_best_step(base, corpus):
    Path("sums.txt").write_text("\n".join(f"{n} + {n} = {2 * n}" for n in range(50)))
    keys = ["data.valid=sums.txt", "validation.every=1", "checkpoint.keep_best=true"]
    keys += ["train.steps=8", f"validation.tasks=[{CHOICE}, {QA}]"]
    result = succeed(*continue_args(base, corpus, "run", *RUN, *keys))
    assert result["best_step"] < 8 and result["tasks"] == evaluated("run") != logged("run")[-1][1]


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["{processes: 1}", "{processes: 2, shard: true}"])
def test_lm_eval_runs_during_training(base, corpus, layout):
    pytest.importorskip("lm_eval")
    task = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("choices.jsonl").absolute())}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    Path("tasks").mkdir()
    Path("tasks/words.yaml").write_text(json.dumps(task))
    keys = [*RUN, f"parallel={layout}"]
    entry = "validation.tasks={name: lm-eval, include_path: tasks, tasks: %s, limit: 8}"
    message = refused(*continue_args(base, corpus, "run", *keys, entry % "wordz"))
    assert message.startswith("validation.tasks.0.tasks: lm-eval has no task wordz")
    result = succeed(*continue_args(base, corpus, "run", *keys, entry % "words"))
    options = ["task.include_path=tasks", "task.tasks=words", "task.limit=8"]
    expected = succeed("eval", "run", "--task", "lm-eval", *options)["results"]
    assert result["tasks"]["words"]["perplexity"] == expected["words"]["perplexity"]
    assert [step for step, _ in logged("run")] == [0, 2, 4]
    succeed(*continue_args(base, corpus, "quiet", *keys))
    assert_same_run(Path("run"), Path("quiet"))


def test_the_entries_survive_being_stored():
    config = load_config(None, ["data.train=a.txt", f"validation.tasks=[lines, {QA}]"])
    assert load_config(config.plain()).validation.tasks[1].options("").max_new_tokens == 6
    assert load_config(config).plain() == config.plain()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["validation.tasks=hellaswag"], "validation.tasks.0.name: 'hellaswag' is not a choice"),
        (["validation.tasks=choice"], "validation.tasks.0.data: choice needs a file"),
        (["validation.tasks=[lines, {name: lines, limt: 2}]"], "mean validation.tasks.1.limit?"),
        (["validation.tasks={name: qa, data: none.jsonl}"], "validation.tasks.0.data: "),
        (["validation.tasks={name: topics, sizes: 999}"], "validation.tasks.0.sizes: there are"),
        ([f"validation.tasks=[{CHOICE}, {CHOICE}]"], "validation.tasks.1.label: an earlier"),
        ([f"validation.tasks={CHOICE}", "objective=mlm"], "0: this model is not a causal language"),
        (
            ["validation.tasks={name: lines, sizes: 9, every: null}", "model.family=gpt2"],
            "validation.tasks.0: ",
        ),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_anything_is_written(corpus, keys, expected):
    assert expected in refused(*train_args(corpus, "run", "train.steps=2", *keys))
    assert not Path("run").exists()
