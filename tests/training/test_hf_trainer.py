"""Tests continuing from a checkpoint of the `transformers` Trainer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import Trainer, TrainingArguments

import pretrainer

from support import (
    command,
    random_hf_model,
    refused,
    shared,
    step_lines,
    succeed,
    thorough,
    write_jsonl,
)

pytestmark = pytest.mark.integration

IN_ORDER = [
    "objective=tokenized",
    "data.shuffle=false",
    "data.train=rows.jsonl",
    "data.valid=held.jsonl",
]


@pytest.fixture(autouse=True)
def _held_out():
    write_jsonl("held.jsonl", [{"input_ids": [1, 2, 3]}])


@pytest.mark.parametrize("variant", ["pickled", "converted", "sharded"])
def test_the_next_steps_of_the_legacy_run_are_reproduced(variant):
    folder = shared("fixtures/legacy-llama-run")
    steps = json.loads((folder / "expected.json").read_text())["resume"]["steps"]
    write_jsonl("rows.jsonl", [{"input_ids": row} for step in steps for row in step["input_ids"]])
    if variant == "converted":
        folder = succeed("convert", folder, "safe")["path"]
    # The fixture has RNG states for eight ranks, but one process took the expected steps.
    args = ["train", folder, *IN_ORDER, "out=run", "train.batch_size=4"]
    if variant == "sharded":
        args.append("parallel={processes: 2, shard: true}")
    assert succeed(*args, "train.stop_at=122")["resumed_from"] == 120
    assert succeed(*args, "train.stop_at=124")["resumed_from"] == 122
    for line, step in zip(step_lines(Path("run")), steps, strict=True):
        assert (line["step"], line["lr"]) == (step["step"], pytest.approx(step["learning_rate"]))
        assert line["loss"] == pytest.approx(step["loss"], abs=1e-5)


def test_training_arguments_are_taken_over_and_lost_state_is_reported(corpus):
    shutil.copytree(shared("fixtures/legacy-llama-run"), "old", copy_function=shutil.copyfile)
    args = ["train", "old", f"data.train={corpus}", "train.stop_at=121"]
    log = command(*args, "out=a").err
    assert "at step 120, with a batch of 32 (it ran in 8 processes)" in log
    assert (
        "the order of its data" in log and "moments" not in log and "next learning rate" not in log
    )
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert config["optim"]["spike_threshold"] is None
    assert (config["data"]["seq_len"], config["train"]["steps"]) == (128, 200)
    assert (config["optim"]["decayed"], config["optim"]["betas"]) == ("all_but_biases", [0.9, 0.95])
    assert "next learning rate was 0.001112" in command(*args, "out=b", "optim.lr=0.001").err
    assert "120 of 100 steps" in refused(*args, "out=c", "train.steps=100")
    Path("old").chmod(0o755)
    Path("old/optimizer.pt").unlink()
    assert "moments, which start from zero" in command(*args, "out=d").err
    keys = {"model": {"path": "old"}, "train": {"take_over": True, "stop_at": 121}}
    pretrainer.train(pretrainer.Config(out="e", data={"train": corpus}, **keys))
    by_args, by_object = (yaml.safe_load(Path(x, "config.yaml").read_text()) for x in "de")
    assert by_object | {"out": ""} == by_args | {"out": ""}
    shutil.rmtree("old")
    assert succeed("train", "a", "train.stop_at=122")["resumed_from"] == 121
    args = ["model.path=old", "train.take_over=true", f"data.train={corpus}", "out=a"]
    assert succeed("train", *args, "train.stop_at=123")["resumed_from"] == 122


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "olmo2", "mixtral", *thorough("qwen2")])
def test_a_continued_checkpoint_matches_the_current_transformers_trainer(family, tokenizer):
    no_dropout = (
        dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) if family == "gpt2" else {}
    )
    model = random_hf_model(family, "base", tokenizer, **no_dropout)
    # For GPT-2, the Trainer would divide by the first labels too, which nothing predicts.
    rows = [
        {"input_ids": ids, "labels": [-100, *ids[1:]]}
        for ids in torch.randint(1, 300, (24, 12)).tolist()
    ]
    settings = TrainingArguments(
        "old",
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=0.02,
        weight_decay=0.5,
        warmup_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to="none",
    )
    (trainer := Trainer(model, settings, train_dataset=rows)).train()
    write_jsonl("rows.jsonl", rows)
    unbalanced = ["model.load_balancing=0", "model.router_z_loss=0"] if family == "mixtral" else []
    succeed("train", "old/checkpoint-3", *IN_ORDER, *unbalanced, "tokenizer.path=base", "out=run")
    expected = [line["loss"] for line in trainer.state.log_history[3:6]]
    assert [line["loss"] for line in step_lines(Path("run"))] == pytest.approx(expected, abs=1e-4)
