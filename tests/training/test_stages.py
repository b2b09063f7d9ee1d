"""Runs with stages, through the command."""

import json
import shutil
import signal
from functools import partial
from itertools import pairwise

import pytest
import torch

import pretrainer
from pretrainer.training.load_config import load_config

from forked import forked_command, signal_before_call
from support import (
    assert_same_run,
    command,
    corpus_for,
    losses,
    refused,
    step_lines,
    stories,
    succeed,
    tiny,
    train,
    train_args,
)

STAGES = (
    "stages=[{until: 0.25, weights: [1, 0], seq_len: 12, batch_size: 8}, "
    "{until: 0.75, weights: [3, 1], seq_len: 24}, {weights: [1, 3], batch_size: 6}]"
)
KEYS = (STAGES, "train.steps=12", "checkpoint.export=false")


@pytest.fixture(scope="module")
def corpora(corpus, tmp_path_factory):
    other = tmp_path_factory.mktemp("other") / "upper.txt"
    other.write_text("\n".join(stories(120, seed=1)).upper() + "\n", encoding="utf-8")
    return f"[{corpus}, {other}]"


@pytest.fixture(scope="module")
def staged(corpora, tmp_path_factory):
    """A finished run with three stages, and what it printed."""
    out = tmp_path_factory.mktemp("staged") / "run"
    result = command(*train_args(corpora, out, STAGES, "train.steps=12"))
    assert result.status == 0, result.err
    return out, result.err


def step_tokens(run):
    totals = [0, *(line["tokens"] for line in step_lines(run))]
    return [after - before for before, after in pairwise(totals)]


@pytest.mark.integration
def test_each_step_has_its_stage_and_the_log_shows_them(staged):
    run, log = staged
    assert [line["stage"] for line in step_lines(run)] == [0] * 3 + [1] * 6 + [2] * 3
    assert step_tokens(run) == [8 * 12] * 3 + [4 * 24] * 6 + [6 * 32] * 3
    assert "stages[1], steps 4 to 9: 4 x 24 tokens (576 tokens)" in log
    assert "upper.txt: 0.0% of the tokens, 0.00 epochs" in log
    assert log.index("all steps:") < log.rindex("% of the tokens") < log.index("Device:")
    assert "Step 10: stages[2] begins, with 6 x 32 tokens, mixed 25% : 75%." in log
    assert json.loads((run / "model/config.json").read_text())["max_position_embeddings"] == 32
    card = (run / "model/README.md").read_text(encoding="utf-8")
    assert "by stage" in card and "until 0.75, weights 3 / 1, seq_len 24" in card


@pytest.mark.integration
def test_resuming_inside_a_stage_and_at_its_edges_is_exact(corpora, staged, tmp_path):
    out = tmp_path / "run"
    for step in (3, 4):
        train(corpora, out, STAGES, "train.steps=12", f"train.stop_at={step}")
    succeed("train", out, "train.stop_at=7", "data.workers=1")
    succeed("train", out)
    assert_same_run(out, staged[0])


@pytest.mark.integration
@pytest.mark.thorough
def test_a_run_that_is_killed_in_each_stage_ends_bit_identical(corpora, staged, tmp_path):
    args = train_args(corpora, tmp_path / "run", STAGES, "train.steps=12", "checkpoint.every=1")
    for steps in (3, 1, 5, 1):  # the kills come before the steps 4, 5, 10 and 11
        kill = ("pretrainer.training.trainer:Trainer", "train_step", steps + 1, signal.SIGKILL)
        assert forked_command(args, partial(signal_before_call, *kill)).status == -signal.SIGKILL
    assert succeed(*args)["resumed_from"] == 10
    assert_same_run(tmp_path / "run", staged[0])


@pytest.mark.integration
@pytest.mark.thorough
def test_a_pretrained_model_trains_in_stages_within_its_context(corpora, staged, tmp_path):
    keys = ["train", f"model.path={staged[0]}/model", f"data.train={corpora}", "train.steps=4"]
    too_long = "stages=[{until: 0.5}, {seq_len: 64}]"
    assert "stages[1].seq_len" in refused(*keys, f"out={tmp_path}/no", too_long)
    stages = "stages=[{until: 0.5, seq_len: 10, weights: [0, 1]}, {}]"
    succeed(*keys, f"out={tmp_path}/run", stages, "train.batch_size=2")
    assert step_tokens(tmp_path / "run") == [20, 20, 64, 64]


@pytest.mark.integration
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("objective", "keys"),
    [
        ("t5", "seq_len: 13"),
        ("bert", "seq_len: 13"),
        ("dpo", "batch_size: 2"),
        ("clip", "batch_size: 2"),
    ],
)
def test_other_objectives_resume_exactly_in_stages(objective, keys, tmp_path):
    corpora = f"[{corpus_for(objective)}, {corpus_for(objective, seed=1)}]"
    stages = f"stages=[{{until: 0.5, weights: [0, 1], {keys}}}, {{}}]"
    keys = [f"objective={objective}", stages, "train.steps=4", "model.layers=1"]
    train(corpora, tmp_path / "straight", *keys)
    train(corpora, tmp_path / "resumed", *keys, "train.stop_at=2")
    train(corpora, tmp_path / "resumed", *keys)
    assert_same_run(tmp_path / "resumed", tmp_path / "straight")


@pytest.mark.integration
def test_a_resume_cannot_change_a_stage(corpora, staged):
    changed = STAGES.replace("[3, 1]", "[2, 1]")
    message = refused(*train_args(corpora, staged[0], changed, "train.steps=12"))
    assert "stages[1].weights was [3.0, 1.0] and is [2.0, 1.0]" in message
    assert "pretrainer branch" in message


@pytest.mark.integration
def test_extending_keeps_the_boundaries_that_have_passed(staged, tmp_path):
    out = shutil.copytree(staged[0], tmp_path / "run")
    succeed("train", out, "train.extend=true", "train.tokens=2200", "checkpoint.export=false")
    assert [line["stage"] for line in step_lines(out)] == [0] * 3 + [1] * 6 + [2] * 7
    assert [stage.until for stage in load_config(out).stages] == [3 / 16, 9 / 16, None]


@pytest.mark.integration
@pytest.mark.thorough
@pytest.mark.parametrize(
    "layout", ["shard=false", "shard=true", "tensor=2", "context=2", "pipeline=2"]
)
def test_a_run_goes_on_through_its_stages_on_two_ranks(corpora, staged, tmp_path, layout):
    out = tmp_path / "run"
    train(corpora, out, *KEYS, "train.stop_at=2")
    train(corpora, out, *KEYS, "parallel.processes=2", f"parallel.{layout}")
    assert step_tokens(out) == step_tokens(staged[0])
    assert losses(out) == pytest.approx(losses(staged[0]), abs=2e-4)


@pytest.mark.integration
@pytest.mark.thorough
def test_every_stage_is_compiled_before_the_first_step(corpora, staged, tmp_path):
    from torch._dynamo.utils import counters

    graphs = []

    class CountGraphs(pretrainer.Callback):
        def on_step(self, context, step, metrics):
            graphs.append(counters["stats"]["unique_graphs"])

    keys = tiny(*KEYS, "train.compile=true", "validation.every=null")
    keys += [f"data.train={corpora}", f"out={tmp_path}/run"]
    with torch.compiler.set_stance(force_backend="eager"):  # tracing decides what is recompiled
        pretrainer.train(None, *keys, callbacks=[CountGraphs()])
    assert graphs[0] >= 3 and set(graphs) == {graphs[0]}
    assert losses(tmp_path / "run") == pytest.approx(losses(staged[0]), abs=2e-3)


@pytest.mark.integration
def test_a_budget_in_minutes_is_shared_by_time(corpus, tmp_path, monkeypatch):
    def seconds_per_step(trainer, _):
        return {2: 0.1, 8: 0.3}[len(trainer.sampler.positions(1))]

    monkeypatch.setattr("pretrainer.training.trainer.Trainer.seconds_per_step", seconds_per_step)
    stages = "stages=[{until: 0.5, batch_size: 2}, {batch_size: 8}]"
    keys = ["train.minutes=0.02", "optim.decay=0.5", "checkpoint.export=false"]
    train(corpus, tmp_path / "run", stages, *keys)
    assert [line["stage"] for line in step_lines(tmp_path / "run")] == [0] * 6 + [1] * 2
    assert load_config(tmp_path / "run").optim.decay == 0.25


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("stages={until: 0.5}", "stages: expected a list of stages"),
        ("stages=[0.5, 1]", "stages[0]: expected a mapping"),
        ("stages=[{until:0.5}, {}]", "stages[0]: put a space after the colon"),
        ("stages=[{until: 0.5}, {untill: 1}]", "stages[1].untill: unknown key. Did you mean"),
        ("stages=[{until: 80}, {}]", "stages[0].until: expected a share of the run"),
        ("stages=[{until: 1B}, {}]", "stages[0].until: expected a share of the run"),
        ("stages=[{until: 0}, {}]", "stages[0].until: expected a share of the run"),
        ("stages=[{until: true}, {}]", "stages[0].until"),
        ("stages=[{until: 1}, {}]", "stages[0].until: 1 leaves nothing"),
        ("stages=[{}, {}]", "stages[0].until: this key is required"),
        ("stages=[{until: 0.5}]", "stages[0].until: the last stage runs to the end"),
        ("stages=[{until: 0.5}, {until: 0.3}, {}]", "stages[1].until: 0.3 is not after 0.5"),
        ("stages=[{until: 0.5}, {until: 0.51}, {}]", "stages[1].until: stages[1] would get none"),
        ("stages=[{until: 0.99}, {}]", "stages[0].until: stages[1] would get none"),
        ("stages=[{weights: [1]}]", "stages[0].weights: data.train has 2 entries"),
        ("stages=[{weights: [1, 2, 3]}]", "stages[0].weights: data.train has 2 entries"),
        ("stages=[{weights: [0, 0]}]", "stages[0].weights: no weight is above 0"),
        ("stages=[{weights: [1, -1]}]", "stages[0].weights.1: expected greater than or equal"),
        ("stages=[{weights: [1, .nan]}]", "stages[0].weights.1"),
        ("stages=[{weights: 3}]", "stages[0].weights: expected a list"),
        ("stages=[{batch_size: 0}]", "stages[0].batch_size: expected greater than 0"),
        ("stages=[{seq_len: 1}]", "stages[0].seq_len: expected greater than or equal to 2"),
        ("stages=[{seq_len: 16}] | objective=sft", "stages[0].seq_len: the objective sft"),
        ("stages=[{batch_size: 1}] | objective=clip", "stages[0].batch_size: one example"),
        (
            "stages=[{until: 0.5}, {batch_size: 3}] | parallel.processes=2",
            "stages[1].batch_size: 3 examples do not divide among 2 data-parallel ranks. Set "
            "stages[1].batch_size to 2, or set stages[1].batch_size to 4",
        ),
        ("stages=[{}] | stages.0.until=0.5", "stages.0.until: stages is a list"),
        ("stages=[{until: 0.5, seq_len: 3}, {}] | objective=mlm", "stages[0].seq_len: 3 leaves no"),
        ("stages=[{until: 0.5}, {seq_len: 64}] | model.max_positions=32", "up to 64 tokens"),
        ("stages=[{until: 0.5}, {seq_len: 9000}]", "lower stages[1].seq_len"),
        ("stages=[{until: 0.1}, {}] | train.tokens=300", "stages[0].until: stages[0] would get"),
    ],
)
def test_a_stage_that_makes_no_sense_is_refused_by_key(corpora, tmp_path, keys, message):
    keys = keys.split(" | ")
    budget = [] if "train.tokens" in keys[-1] else ["train.steps=10"]
    assert message in refused(*train_args(corpora, tmp_path / "run", *budget, *keys))
    assert not (tmp_path / "run").exists()


def test_yaml_the_command_line_and_python_give_the_same_stages(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "data:\n  train: [a.txt, b.txt]\nstages:\n  - until: 0.8\n    weights: [3, 1]\n"
        "    seq_len: 1k\n  - weights: [1, 3]\n"
    )
    stages = [{"until": 0.8, "weights": (3, 1), "seq_len": 1000}, {"weights": [1, 3]}]
    override = "stages=[{until: 0.8, weights: [3, 1], seq_len: 1000}, {weights: [1, 3]}]"
    config = load_config(tmp_path / "run.yaml")
    assert config == load_config(None, ["data.train=[a.txt, b.txt]", override])
    assert config == pretrainer.Config(data={"train": ["a.txt", "b.txt"]}, stages=stages)
    assert config == load_config(config) == load_config(config.plain())
    assert load_config(config, ["stages=[]"]).stages is None


def test_plan_shows_the_stages_and_counts_their_tokens():
    stages = "stages=[{until: 0.75, weights: [3, 1], seq_len: 512}, {weights: [0, 1]}]"
    keys = [
        "data.train=[a.txt, b.txt]",
        "train.batch_size=64",
        "data.seq_len=2048",
        "--gpu",
        "h100",
    ]
    plan = succeed("plan", stages, f"train.tokens={2**30}", *keys)
    assert plan["tokens"] == 2**30 and plan["steps"] == 24_576 + 2_048
    first, second = plan["stages"]
    assert (first["steps"], second["first_step"], second["tokens"]) == (24_576, 24_577, 2**28)
    assert [source["tokens"] for source in first["sources"]] == [9 * 2**26, 3 * 2**26]
    assert plan["seconds"] * plan["tokens_per_second"] == pytest.approx(2**30)
    assert "b.txt: 25.0% of the tokens" in command("plan", stages, "train.steps=8", *keys).out
