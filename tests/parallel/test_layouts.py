"""Tests that every parallel layout matches one process. The ranks are real processes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from pretrainer.parallel.config import ParallelConfig, ParallelDims, build_parallel_dims

from support import (
    assert_same_run,
    command,
    final_weights,
    losses,
    refused,
    step_lines,
    succeed,
    thorough,
    train,
    train_args,
)

# The rows differ in length, and 3 ranks divide neither the vocabulary nor the hidden size.
RUN = ["train.steps=20", "train.batch_size=12", "objective.full_sentences=false"]
RUN += ["model.heads=4", "model.layers=4", "validation.every=7"]
MODELS = {
    "muon": ["model.family=llama", "model.kv_heads=2", "model.tie_embeddings=true"],
    "default": [],  # its middle stages hold only Muon matrices, all split by tensor parallelism
    "adamw": ["model.family=gpt2", "optim.name=adamw"],
    "adafactor": ["model.family=bloom", "optim.name=adafactor", "model.attention_bias=false"],
}


def keys(layout):
    return [key if "." in key else f"parallel.{key}" for key in layout.split()]


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    runs = {}

    def run(model):
        if model not in runs:
            train(corpus, out := tmp_path_factory.mktemp(model), *RUN, *MODELS[model])
            runs[model] = out
        return runs[model]

    return run


def assert_matches(run, reference):
    """Check that losses, gradient norms, validation losses, token counts and weights agree."""
    actual_lines, expected_lines = (
        Path(x, "metrics.jsonl").read_text().splitlines() for x in (run, reference)
    )
    for line, expected in zip(
        map(json.loads, actual_lines), map(json.loads, expected_lines), strict=True
    ):
        assert line.keys() == expected.keys()
        for key in line.keys() & {"loss", "valid_loss", "step", "lr", "tokens", "valid_tokens"}:
            assert line[key] == pytest.approx(expected[key], abs=1e-4), (key, line)
        assert line.get("grad_norm", 0) == pytest.approx(expected.get("grad_norm", 0), rel=1e-3)
    torch.testing.assert_close(
        final_weights(Path(run)), final_weights(reference), atol=2e-3, rtol=0
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("muon", "processes=4 replicas=2 train.micro_batch_size=2"),
        ("muon", "processes=4 tensor=2 shard=true"),
        ("default", "processes=4 context=2 shard=true"),
        ("muon", "processes=3 pipeline=3"),
        ("adamw", "processes=3 shard=true train.activation_checkpointing=true"),
        ("adamw", "processes=4 pipeline=2 pipeline_chunks=2 shard=true"),
        ("adamw", "processes=2 offload=true"),
        *thorough(
            ("muon", "processes=3"),
            ("adafactor", "processes=3 shard=true"),
            ("default", "processes=6 pipeline=3 tensor=2"),
            ("adafactor", "processes=4 tensor=4"),
        ),
    ],
)
def test_a_layout_matches_one_process(model, layout, alone, corpus):
    result = train(corpus, "run", *RUN, *MODELS[model], *keys(layout))
    assert result["ranks"] == int(layout[10])
    assert result["parameters"] == succeed("train", alone(model) / "config.yaml")["parameters"]
    assert_matches("run", alone(model))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            "muon",
            ["processes=2 shard=true", "processes=1", "processes=3 shard=true", "processes=4"],
        ),
        (
            "adamw",
            ["processes=4 tensor=2 pipeline=2", "processes=2 context=2", "processes=4 shard=true"],
        ),
        *thorough(
            (
                "adafactor",
                ["processes=4 tensor=2 shard=true", "processes=2 pipeline=2", "processes=1"],
            )
        ),
    ],
)
def test_a_run_resumes_under_any_other_layout(model, layouts, alone, corpus):
    for number, layout in enumerate(layouts):
        stop = [] if layout == layouts[-1] else [f"train.stop_at={5 * number + 5}"]
        result = train(corpus, "run", *RUN, *MODELS[model], *keys(layout), *stop)
        assert result["resumed_from"] == 5 * number
    assert_matches("run", alone(model))


@pytest.mark.integration
@pytest.mark.parametrize(
    "layout",
    [
        "processes=4 tensor=2 pipeline=2 checkpoint.background=true",
        "processes=2 shard=false",
        *thorough(
            "processes=4 shard=false",
            "processes=4 tensor=2 context=2 shard=true model.heads=4",
            "processes=2 shard=true train.precision=bf16 validation.patience=9 validation.every=2",
        ),
    ],
)
def test_under_the_same_layout_a_resume_is_exact_with_dropout(layout, corpus):
    args = [*MODELS["adamw"], "train.steps=6", "model.dropout=0.2", "checkpoint.every=2"]
    args += keys(layout)
    train(corpus, "straight", *args)
    train(corpus, "resumed", *args, "train.stop_at=3")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.integration
def test_a_batch_that_the_ranks_do_not_divide_still_resumes(corpus):
    args = ["train.steps=6", "train.micro_batch_size=1", "train.precision=fp16"]
    train(corpus, "alone", *args)
    train(corpus, "run", *args, "train.stop_at=2")
    train(corpus, "run", *args, *keys("processes=3 shard=true"))
    assert losses(Path("run")) == pytest.approx(losses(Path("alone")), abs=2e-3)
    assert [x["tokens"] for x in step_lines(Path("run"))] == [128 * n for n in range(1, 7)]


@pytest.mark.integration
def test_a_pretrained_model_is_sharded_and_the_ranks_agree_on_a_budget_in_minutes(alone, corpus):
    shutil.copytree(alone("adamw") / "model", "base", ignore=shutil.ignore_patterns("pretrainer.*"))
    args = ["train", f"data.train={corpus}", "model.path=base", "train.batch_size=4"]
    args += ["data.seq_len=32", "train.precision=fp32", "optim={lr: 0.001, warmup: 0, decay: 0}"]
    result = succeed(
        *args, "out=run", "train.minutes=0.005", *keys("processes=4 tensor=2 shard=true")
    )
    succeed(*args, "out=alone", f"train.steps={result['steps']}")
    assert losses(Path("run")) == pytest.approx(losses(Path("alone")), abs=1e-4)


@pytest.fixture(scope="module")
def sharded(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded")
    layout = keys("processes=4 tensor=2 shard=true checkpoint.every=10")
    log = command(*train_args(corpus, out, *RUN, *MODELS["adamw"], *layout)).err
    assert log.count("Model: ") == log.count("records, ") == 1  # only one rank logs
    return out


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_reads_the_shards_and_each_is_stored_once(sharded, alone):
    reference = alone("adamw") / "checkpoints" / "step-20"
    expected = load_file(reference / "model.safetensors") | load_file(
        reference / "optimizer.safetensors"
    )
    loaded, folder = (
        {key: x * torch.nan for key, x in expected.items()},
        sharded / "checkpoints/step-20",
    )
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(loaded, expected, atol=2e-3, rtol=0)
    sizes = [
        sum(x.numel() for x in load_file(path).values()) for path in folder.glob("*.safetensors")
    ]
    assert len(sizes) == 8 and sum(sizes) == sum(x.numel() for x in expected.values())
    assert succeed("inspect", sharded, "--fail-on", "pickle")["pickles"] == 0
    succeed("export", folder, "again")
    assert (
        Path("again/model.safetensors").read_bytes()
        == (sharded / "model/model.safetensors").read_bytes()
    )


@pytest.mark.integration
def test_a_missing_or_damaged_shard_is_named_and_never_read_as_zeros(sharded, corpus):
    run = Path(shutil.copytree(sharded, "run", ignore=shutil.ignore_patterns("model")))
    lost = run / "checkpoints/step-20/model-rank-00002.safetensors"
    lost.unlink()
    os.truncate(run / "checkpoints/step-10/optimizer-rank-00003.safetensors", 99)
    args = train_args(corpus, run, *RUN, *MODELS["adamw"], "parallel.processes=2")
    result = command(*args)
    assert result.status == 2 and result.err.count("Error: ") == 1
    assert (
        f"{lost} is missing" in result.err and "rank-00003.safetensors does not match" in result.err
    )
    manifest = json.loads(lost.with_name("manifest.json").read_text())
    del manifest["files"][lost.name]
    lost.with_name("manifest.json").write_text(json.dumps(manifest))
    assert "so a file is missing" in refused(*args[:-1])


@pytest.mark.integration
def test_a_model_that_cannot_be_split_is_refused_once(corpus):
    args = ["objective=mlm", "model.width=auto", "train.steps=1", *keys("processes=2 tensor=2")]
    assert "is not a causal Transformer" in refused(*train_args(corpus, "run", *args))


def test_preview_ignores_the_parallel_layout(corpus):
    args = ["preview", f"data.train={corpus}", "model.size=tiny", "train.steps=1"]
    assert succeed(*args, *keys("processes=2 tensor=2")) == succeed(*args)


def test_auto_shards_only_a_large_model():
    assert build_parallel_dims(ParallelConfig(), 8) == ParallelDims(dp_replicate=8)
    assert build_parallel_dims(ParallelConfig(tensor=2), 8, large=True) == ParallelDims(
        dp_shard=4, tp=2
    )
    assert build_parallel_dims(ParallelConfig(replicas=2), 8) == ParallelDims(
        dp_replicate=2, dp_shard=4
    )
