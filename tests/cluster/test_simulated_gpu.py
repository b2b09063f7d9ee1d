"""Tests whole runs on the simulated accelerator of tests/simulated_gpu.py."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import on_simulated_gpu
from every_run import NAMES, SIMILAR_OBJECTIVES, SIMILAR_TASKS, run_args
from on_simulated_gpu import out_of_memory_above, several_devices
from support import (
    assert_same_run,
    continue_args,
    corpus_for,
    losses,
    random_hf_model,
    step_lines,
    succeed,
    thorough,
    train,
    train_args,
    with_thorough,
)

pytestmark = pytest.mark.integration

# Muon and the zeros of the default initialisation would magnify rounding.
STEADY = ["train.steps=3", "model.dropout=0", "optim.name=adamw", "model.init=normal"]
GPU = "train.device=auto"


@pytest.fixture(scope="session")
def gpu():
    with on_simulated_gpu.one_device() as run:
        yield run


def trains(gpu, steps, *args, **options):
    """Run a command that must take `steps` on the device with no host sync. Return its log."""
    result, taken, waits = gpu(*args, **options)
    assert result.status == 0, result.err
    assert (taken, waits) == (steps, {})
    return result.err


def resolved(run, section):
    return yaml.safe_load(Path(run, "config.yaml").read_text())[section]


def test_raw_text_becomes_an_exported_model_with_every_default(gpu, corpus):
    log = trains(gpu, 10, "train", f"data.train={corpus}", "out=run", "train.steps=10")
    assert "Device: Simulated GPU; bf16" in log
    assert losses(Path("run"))[-1] < losses(Path("run"))[0] - 0.5
    assert {line["peak_memory_bytes"] for line in step_lines(Path("run"))} == {4 * 2**30}
    args = ["generate", "run/model", "The ferry", "--max-new-tokens", 5, "--temperature", 0]
    on_the_device = json.loads(gpu(*args, "--json")[0].out)
    assert on_the_device == succeed(*args, "--device", "cpu")


@pytest.mark.parametrize("name", with_thorough(NAMES, SIMILAR_OBJECTIVES + SIMILAR_TASKS))
def test_an_objective_trains_and_resumes_without_host_syncs_and_matches_the_cpu(gpu, name):
    keys = [*STEADY, "model.layers=1"]
    args = run_args(name, "gpu", *keys, GPU)
    trains(gpu, 2, *args, "train.stop_at=2")
    trains(gpu, 1, *args)
    assert Path("gpu/model/config.json").exists()
    succeed(*run_args(name, "cpu", *keys))
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("lm", "train.precision=fp16 optim.name=adafactor train.micro_batch_size=2"),
        ("lm", "train.precision=bf16 data.isolate_documents=true model.dropout=0.1"),
        ("lm", "model.family=bloom train.activation_checkpointing=true"),
        ("ner", "objective.crf=true train.adversarial=pgd"),
        ("clip", "train.micro_batch_size=2 model.dropout=0.1"),
        *thorough(("lm", "model.encoder=gru"), ("lm", "model.encoder=gatedcnn")),
    ],
)
def test_no_option_causes_a_host_sync(gpu, name, keys):
    args = [GPU, "train.steps=9", "train.stop_at=1", "model.layers=1", *keys.split()]
    trains(gpu, 1, *run_args(name, "run", *args))


def test_cuda_graphs_replay_prefetched_batches_and_give_the_same_losses(gpu, corpus):
    keys = [*STEADY, GPU, "model.layers=1", "model.dropout=0.1", "train.micro_batch_size=3"]
    keys += ["train.steps=9", "train.stop_at=3", "validation.every=2"]
    hooks = [on_simulated_gpu.require_prefetched_replays]
    trains(gpu, 3, *train_args(corpus, "graphs", *keys, "train.cuda_graphs=true"), hooks=hooks)
    trains(gpu, 3, *train_args(corpus, "plain", *keys))
    assert losses(Path("graphs")) == pytest.approx(losses(Path("plain")), abs=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [x for x in NAMES if x not in ("clip", "simcse", "retrieval", "distill")]
)
def test_an_objective_matches_the_cpu_under_cuda_graphs(gpu, name):
    keys = [*STEADY, "model.layers=1", "train.steps=9", "train.stop_at=3"]
    trains(gpu, 3, *run_args(name, "gpu", *keys, GPU, "train.cuda_graphs=true"))
    succeed(*run_args(name, "cpu", *keys))
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("option", ["train.precision=fp16", "train.adversarial=fgm"])
def test_a_resume_is_exact_under_cuda_graphs(gpu, option):
    keys = [GPU, "train.steps=4", "model.layers=1", "model.dropout=0.1", option]
    keys += ["train.micro_batch_size=3", "train.cuda_graphs=true"]
    trains(gpu, 4, *run_args("mlm", "straight", *keys))
    trains(gpu, 2, *run_args("mlm", "resumed", *keys, "train.stop_at=2"))
    trains(gpu, 2, *run_args("mlm", "resumed", *keys))
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.thorough
def test_each_stage_gets_its_own_cuda_graphs(gpu, corpus):
    keys = [*STEADY, "model.layers=1", "train.steps=6"]
    keys.append("stages=[{until: 0.3, seq_len: 12}, {until: 0.7, batch_size: 6}, {}]")
    trains(gpu, 6, *train_args(corpus, "gpu", *keys, GPU, "train.cuda_graphs=true"))
    train(corpus, "cpu", *keys)
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-4)


@pytest.mark.thorough
def test_replicas_sum_their_gradients_under_cuda_graphs(corpus):
    keys = [*STEADY, "train.batch_size=8", "train.micro_batch_size=3"]
    args = train_args(corpus, "gpu", *keys, GPU, "parallel.processes=2", "train.cuda_graphs=true")
    several_devices(2, args, hooks={1: [on_simulated_gpu.require_prefetched_replays]})
    train(corpus, "cpu", *keys)
    for on_gpu, on_cpu in zip(step_lines(Path("gpu")), step_lines(Path("cpu")), strict=True):
        for key in ("loss", "grad_norm"):
            assert on_gpu[key] == pytest.approx(on_cpu[key], rel=1e-4)


def test_a_pretrained_model_is_tuned_for_chat_without_host_syncs(gpu, tokenizer):
    base = random_hf_model("qwen3", "base", tokenizer, max_position_embeddings=128)
    base.bfloat16().save_pretrained("base")
    keys = ["objective={name: sft, template: llama2, packing: true}", "data.seq_len=128", GPU]
    keys += ["model.lora=2"]
    trains(gpu, 2, *continue_args("base", corpus_for("sft"), "run", *keys, "train.steps=2"))


def test_a_planted_host_sync_is_detected(gpu, corpus):
    args = train_args(corpus, "run", GPU, "train.steps=2", "train.stop_at=1")
    ((place, count),) = gpu(*args, hooks=[on_simulated_gpu.reads_a_value])[2].items()
    assert count == 1 and "nn/embedding.py" in place


def test_recurrent_layers_stay_in_fp32_under_autocast(gpu):
    keys = [GPU, "train.precision=bf16", "train.steps=2", "train.stop_at=1", "model.layers=1"]
    trains(gpu, 1, *run_args("bilm", "run", *keys), hooks=[on_simulated_gpu.require_fp32_gates])


def test_a_micro_batch_that_does_not_fit_is_halved_and_the_result_stays(gpu, corpus):
    keys = [*STEADY, "train.batch_size=8"]
    args, hooks = train_args(corpus, "gpu", *keys, GPU), [partial(out_of_memory_above, 3)]
    log = trains(gpu, 2, *args, "train.stop_at=2", hooks=hooks)
    assert "A micro-batch of 8 does not fit in memory. Trying 4." in log
    assert resolved("gpu", "train")["micro_batch_size"] == 2
    assert "does not fit" not in trains(gpu, 1, *args, hooks=hooks)
    train(corpus, "cpu", *keys)
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-4)


def test_activation_checkpointing_comes_after_a_micro_batch_of_one(gpu, corpus):
    args = train_args(corpus, "run", GPU, "train.steps=2", "train.stop_at=1")
    trains(gpu, 1, *args, hooks=[on_simulated_gpu.needs_checkpointing])
    chosen = resolved("run", "train")
    assert (chosen["micro_batch_size"], chosen["activation_checkpointing"]) == (1, "selective")


def test_the_users_own_micro_batch_is_never_changed(gpu, corpus):
    args = train_args(corpus, "run", GPU, "train.steps=2", "train.micro_batch_size=4")
    result, _, _ = gpu(*args, hooks=[partial(out_of_memory_above, 3)])
    assert result.status == 1 and "Lower train.micro_batch_size" in result.err


@pytest.mark.parametrize(
    "layout",
    ["shard=false", "shard=true", *thorough("tensor=2", "pipeline=2")],
)
def test_no_rank_syncs_and_all_halve_the_micro_batch_when_one_runs_out_of_memory(layout, corpus):
    if "shard" in layout and torch.__version__ < "2.11":
        pytest.skip("the DTensor of torch 2.10 does not take the simulated device's tensors")
    keys = ["train.steps=3", "train.batch_size=8", "model.family=llama"]
    args = train_args(corpus, "gpu", *keys, GPU, "parallel.processes=2", f"parallel.{layout}")
    log = several_devices(2, args, hooks={1: [partial(out_of_memory_above, 2)]})
    assert resolved("gpu", "train")["micro_batch_size"] <= 2, log
    train(corpus, "cpu", *keys)
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-3)


@pytest.mark.thorough
def test_a_sharded_teacher_lets_one_rank_run_out_of_memory_in_the_trial_step():
    if torch.__version__ < "2.11":
        pytest.skip("the DTensor of torch 2.10 does not take the simulated device's tensors")
    keys = [*STEADY, "train.batch_size=8", "checkpoint.export=false"]
    args = run_args("distill", "gpu", *keys, GPU, "parallel={processes: 2, shard: true}")
    log = several_devices(2, args, hooks={1: [partial(out_of_memory_above, 2)]})
    assert resolved("gpu", "train")["micro_batch_size"] <= 2, log
    succeed(*run_args("distill", "cpu", *keys))
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=1e-4)
