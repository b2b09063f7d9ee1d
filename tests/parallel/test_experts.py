"""Whole runs of a mixture of experts on real ranks. test_gradients.py covers further layouts."""

import json
from pathlib import Path

import pytest
import torch

from support import (
    assert_same_run,
    final_weights,
    refused,
    step_lines,
    thorough,
    train,
    train_args,
)

RUN = ["model.experts=4", "model.heads=4", "model.load_balancing=0.1", "train.steps=8"]
RUN += ["train.batch_size=8", "objective.full_sentences=false", "validation.every=4"]
CURVES = ("loss", "grad_norm", "aux_loss", "router_z_loss", "expert_load_max", "expert_load_min")


def keys(layout):
    return [key if "." in key else f"parallel.{key}" for key in layout.split()]


def assert_same_curves(run, reference):
    for line, expected in zip(step_lines(Path(run)), step_lines(Path(reference)), strict=True):
        assert [line[x] for x in CURVES] == pytest.approx([expected[x] for x in CURVES], rel=1e-3)
    weights = (final_weights(Path(x)) for x in (run, reference))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("optimizer", "layouts"),
    [
        (
            "muon",
            [
                "processes=4 expert=2 tensor=2",  # each rank has one expert
                "processes=3 shard=true",  # the shards cut through experts
                "processes=2 expert=2 shard=false",  # replicas that save different experts
                "train.micro_batch_size=1",
            ],
        ),
        *thorough(
            ("muon", ["processes=4 expert=2 shard=false", "processes=4 pipeline=2 expert=2", ""]),
            ("adamw", ["processes=2", "processes=4 expert=4 offload=true", "processes=2 tensor=2"]),
            ("adafactor", ["processes=4 expert=2", "processes=4 expert=4 context=2", ""]),
        ),
    ],
)
def test_a_run_resumes_under_any_other_layout(optimizer, layouts, corpus):
    args = [*RUN, f"optim.name={optimizer}"]
    train(corpus, "alone", *args)
    for index, layout in enumerate(layouts):
        stop = [f"train.stop_at={2 * index + 2}"] if layout != layouts[-1] else []
        assert train(corpus, "moved", *args, *keys(layout), *stop)["resumed_from"] == 2 * index
    assert_same_curves("moved", "alone")


@pytest.mark.integration
@pytest.mark.parametrize("more", ["", *thorough("train.compile=true train.precision=bf16")])
def test_expert_parallelism_resumes_bit_for_bit(more, corpus):
    args = [*RUN, "model.dropout=0.1", *keys(f"processes=2 expert=2 {more}")]
    result = train(corpus, "straight", *args)
    train(corpus, "resumed", *args, "train.stop_at=3")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))
    assert result["parameters"] == sum(x.numel() for x in final_weights(Path("straight")).values())
    stored = json.loads(Path("straight/run.json").read_text())
    assert stored["config"]["train"]["compile"] == bool(more)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            "processes=4 expert=4 model.experts=6",
            "4 does not divide model.experts=6. Set model.experts=4, or set model.experts=8, or "
            "set parallel.expert=2",
        ),
        ("processes=3 expert=3 train.batch_size=3 model.family=olmoe", "divide model.experts=8"),
        ("processes=2 expert=4 model.experts=4", "Set parallel.expert=2, or run 4 ranks"),
        ("processes=4 replicas=2 expert=4 model.experts=4", "4 does not divide the 2 groups"),
        ("processes=2 expert=2", "this model has no experts. Set parallel.expert=1"),
        ("processes=2 expert=2 model.family=glm4_moe", "uses the transformers implementation"),
        ("model.experts=4 model.active_experts=5", "Set model.active_experts=4 or fewer"),
        ("processes=2 model.active_experts=9", "Set model.active_experts=8 or fewer"),
    ],
)
def test_experts_that_do_not_fit_are_refused_before_launch(layout, expected, monkeypatch):
    monkeypatch.setattr("pretrainer.parallel.spawn.run_ranks", None)
    assert expected in refused(*train_args("unread.txt", "run", *keys(layout)))
    assert not Path("run").exists()
