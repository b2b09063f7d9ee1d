"""`train.fp8` under each parallel layout, on real ranks, and its traffic on fake ones."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pretrainer.training.float8 import apply_float8

from support import assert_same_run, corpus_for, losses, step_lines, succeed, thorough, train
from traffic import fake_rank, traffic_of_a_step

RUN = ["train.steps=8", "train.batch_size=12", "train.micro_batch_size=2", "optim.lr=1e-3"]
RUN += ["model.width=64", "model.heads=4", "model.ffn_width=128", "validation.every=3"]
RUN += ["model.family=gpt2", "data.seq_len=30", "train.fp8=true"]  # 60 rows, and biases


def keys(layout):
    return [key if "." in key else f"parallel.{key}" for key in layout.split()]


def gradient_norms(run):
    return [line["grad_norm"] for line in step_lines(Path(run))]


def validation_losses(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line["valid_loss"] for line in lines if "valid_loss" in line]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "layout",
    [
        "processes=2 shard=false",
        "processes=2 offload=true",
        "processes=4 replicas=2 train.precision=bf16 train.activation_checkpointing=true",
        "processes=2 shard=true train.fp8=rowwise",
        "processes=2 tensor=2 train.fp8=rowwise",
        "processes=4 tensor=2 shard=true",
        "processes=2 context=2",
        "processes=4 pipeline=2 shard=true",
    ],
)
def test_a_layout_follows_one_process_up_to_float8_rounding(layout, corpus):
    train(corpus, "alone", *RUN, *(key for key in keys(layout) if key.startswith("train.")))
    train(corpus, "run", *RUN, *keys(layout))
    assert losses(Path("run")) == pytest.approx(losses(Path("alone")), abs=5e-3)
    assert gradient_norms("run") == pytest.approx(gradient_norms("alone"), rel=0.03)
    assert validation_losses("run") == pytest.approx(validation_losses("alone"), abs=5e-3)


@pytest.mark.thorough
def test_float8_all_gathers_of_uneven_shards_change_nothing_and_resume_exactly(corpus):
    """DDP has the same micro-batches, so it casts the same values with the same scales."""
    held_out = corpus_for("lm", count=20, seed=1)
    args = [*RUN, f"data.valid={held_out}", "parallel.processes=3"]
    train(corpus, "ddp", *args, "parallel.shard=false")
    args += keys("shard=true keep_gathered=true defer_reduce=true")
    train(corpus, "straight", *args)
    assert losses(Path("straight"))[0] == pytest.approx(losses(Path("ddp"))[0], abs=1e-6)
    assert gradient_norms("straight")[0] == pytest.approx(gradient_norms("ddp")[0], rel=1e-5)
    assert losses(Path("straight")) == pytest.approx(losses(Path("ddp")), abs=1e-3)
    train(corpus, "resumed", *args, "train.stop_at=3")  # just after a validation
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))

    # The validation has used the weights that were exported, and not their float8 copies.
    exported = succeed("eval", "straight", "--data", held_out)
    assert validation_losses("straight")[-1] == pytest.approx(exported["loss"], abs=2e-6)


@pytest.mark.integration
@pytest.mark.parametrize(("rank", "ranks"), [(5, 8), *thorough((511, 512))])
def test_fsdp_gathers_a_byte_for_each_weight_and_all_scales_in_one_all_reduce(rank, ranks):
    """Of 512 ranks, the last has no row of any matrix."""
    width, layers = 64, 2
    run = [f"model.width={width}", f"model.ffn_width={width}", f"model.layers={layers}"]
    run += ["model.family=llama", "model.heads=2", "tokenizer.vocab_size=512", "data.seq_len=4"]
    run += ["train.steps=9", f"train.batch_size={ranks}", "train.compile=false", "optim.name=adamw"]
    traffic = {}
    for fp8 in (False, True):
        with fake_rank(rank, ranks, *run, "parallel.shard=true", f"train.fp8={fp8}") as trainer:
            if fp8:
                on_cpu = replace(trainer.run.hardware, device=torch.device("cpu"))
                model = trainer.forward_backward.parallel_model
                apply_float8(model, replace(trainer.run, hardware=on_cpu))
                assert {type(weight) for weight in model.weights.values()} == {torch.Tensor}
            traffic[fp8] = traffic_of_a_step(trainer)
    plain, halved = (sum(x.bytes for x in traffic[y] if x.kind == "all-gather") for y in traffic)
    gathers = [x for x in traffic[True] if x.kind == "all-gather" and x.dtype == torch.uint8]
    assert len(gathers) >= layers
    assert plain - halved == len(gathers) * 7 * max(width, ranks) * width
    assert len(traffic[True]) == len(traffic[False]) + 1
    assert ("all-reduce", 4 * 7 * layers) in [(x.kind, x.bytes) for x in traffic[True]]
