"""Tests whole training runs: learning, precision, budgets, divergence, recipes and logging."""

import json
import math
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import pretrainer
from pretrainer.model_io.save.export import export_model
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.tokenization.processor import Processor
from pretrainer.training import trainer
from pretrainer.training.load_config import RECIPES

from fitting import fit
from support import (
    FAMILIES,
    TINY,
    assert_same_run,
    command,
    corpus_for,
    final_weights,
    losses,
    random_hf_model,
    random_model,
    refused,
    step_lines,
    stories,
    succeed,
    thorough,
    train,
    train_args,
    untimed,
)

pytestmark = pytest.mark.integration


def test_llama_follows_the_loss_curve_of_transformers(corpus, tokenizer):
    export_model(random_model("llama", 32, 320), Processor(tokenizer), Path("start"), {})
    args = [f"data.train={corpus}", "model.path=start", "train.batch_size=4", "train.steps=25"]
    args += ["optim={name: adamw, lr: 0.003, schedule: cosine, warmup: 0.2, betas: [0.9, 0.99]}"]
    args += ["optim.weight_decay=0.1", "train.precision=fp32", "train.micro_batch_size=3"]
    args += ["data.isolate_documents=false"]
    examples = succeed("preview", *args, "--count", 100)["examples"]
    succeed("train", *args, "out=run")

    model = AutoModelForCausalLM.from_pretrained("start").train()
    decayed = {
        p: "norm" not in name and "embed" not in name for name, p in model.named_parameters()
    }
    groups = [
        {"params": [p], "weight_decay": 0.1 if decays else 0} for p, decays in decayed.items()
    ]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    for step in range(25):
        rows = torch.tensor([x["inputs"] + x["labels"][-1:] for x in examples[4 * step :][:4]])
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = step / 5 if step < 5 else (1 + math.cos(math.pi * (step - 5) / 20)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * share
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0] - 1
    assert losses(Path("run")) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_at_the_default_learning_rate(family, optimizer, corpus):
    args = [f"model.family={family}", f"optim.name={optimizer}", "train.steps=80"]
    assert train(corpus, "run", *args)["valid"]["loss"] < 0.65 * math.log(320)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_and_resumes_exactly(precision, corpus):
    args = ["train.steps=12", "model.family=llama"]
    train(corpus, "full", *args)
    args += [f"train.precision={precision}"]
    train(corpus, "half", *args)
    assert losses(Path("half")) == pytest.approx(losses(Path("full")), abs=0.1)
    assert losses(Path("half")) != losses(Path("full"))
    train(corpus, "resumed", *args, "train.stop_at=5")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("half"))


@pytest.mark.parametrize(
    "args", [["train.micro_batch_size=3"], ["train.activation_checkpointing=true"]]
)
def test_gradient_accumulation_changes_nothing_even_with_uneven_rows(args):
    Path("a.txt").write_text("\n".join(["a b"] * 150 + stories(30)), encoding="utf-8")
    uneven = ["tokenizer.kind=wordpiece", "data.isolate_documents=true", "train.batch_size=8"]
    uneven += ["train.steps=6", "optim.name=adamw"]
    fit("a.txt", "whole", *uneven)
    fit("a.txt", "split", *uneven, *args)
    for actual, expected in zip(step_lines(Path("split")), step_lines(Path("whole")), strict=True):
        assert untimed(actual) == pytest.approx(untimed(expected), rel=1e-5)


def test_budgets_become_steps(corpus):
    assert train(corpus, "a", "train.tokens=1000")["step"] == 8
    stats = succeed("prepare", f"data.train={corpus}", *TINY)["train"][0]
    twice = 2 * (stats["tokens"] - stats["held_out_tokens"] + stats["records"])
    assert train(corpus, "b", "train.epochs=2")["tokens"] == pytest.approx(twice, abs=5 * 32)


def test_minutes_become_steps_once_and_the_timing_leaves_no_trace(corpus, monkeypatch):
    measure = trainer.Trainer.seconds_per_step
    monkeypatch.setattr(trainer.Trainer, "seconds_per_step", lambda *x: measure(*x) and 2.0)
    args = ["model.dropout=0.1", "optim={lr: 0.01, warmup: 0, momentum: 0.9, betas: [0.8, 0.9]}"]
    assert train(corpus, "timed", *args, "train.minutes=0.4", "train.stop_at=3")["steps"] == 12
    monkeypatch.delattr(trainer.Trainer, "seconds_per_step")
    assert train(corpus, "timed", *args, "train.minutes=0.4")["step"] == 12
    train(corpus, "counted", *args, "train.steps=12")
    assert_same_run(Path("timed"), Path("counted"))


def poison(monkeypatch, calls):
    loss, seen = LanguageModeling.loss, []

    def poisoned(self, model, batch):
        if model.training:
            seen.append(None)
        factor = math.nan if model.training and len(seen) in calls else 1
        return {"loss": loss(self, model, batch)["loss"] * factor}

    monkeypatch.setattr(LanguageModeling, "loss", poisoned)


def test_one_nan_is_skipped_and_logged(corpus, monkeypatch):
    poison(monkeypatch, [3])
    result = command(*train_args(corpus, "run", "train.steps=6"))
    assert result.status == 0 and "Step 3: the loss or its gradient is not finite" in result.err
    assert [line["step"] for line in step_lines(Path("run")) if line.get("skipped")] == [3]
    assert losses(Path("run"))[2] is None
    assert all(tensor.isfinite().all() for tensor in final_weights(Path("run")).values())


@pytest.mark.parametrize("steps", [7, 50])
def test_repeated_nans_fail_the_run_and_keep_the_last_good_checkpoint(steps, corpus, monkeypatch):
    poison(monkeypatch, range(5, 99))
    args = [f"train.steps={steps}", "checkpoint={every: 2, keep: 1}"]
    result = command(*train_args(corpus, "run", *args))
    assert result.status == 1 and "diverged" in result.err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-4"]
    assert not Path("run/model").exists()


def test_validation_runs_periodically_without_changing_the_run(corpus):
    args = ["train.steps=9", "model.dropout=0.1"]
    train(corpus, "quiet", *args, "validation.every=null")
    train(corpus, "busy", *args, "validation.every=4")
    assert_same_run(Path("busy"), Path("quiet"))
    lines = map(json.loads, Path("busy/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "valid_bits_per_byte" in line] == [0, 4, 8, 9]


def test_without_a_compiler_the_run_goes_on(corpus, monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    result = command(*train_args(corpus, "run", "train.steps=3", "train.compile=true"))
    assert result.status == 0 and "Compilation failed" in result.err
    train(corpus, "plain", "train.steps=3")
    assert_same_run(Path("run"), Path("plain"))


@pytest.mark.parametrize(
    "args",
    [
        ["demo"],
        *[["demo", f"optim.schedule={name}"] for name in SCHEDULES.names()],
        *[["demo", f"tokenizer.kind={kind}"] for kind in ("unigram", "bert", "char", "space")],
        ["demo", "optim.name=adafactor"],
        ["demo", "optim={name: adamw, correct_bias: false}"],
    ],
    ids=" ".join,
)
def test_the_demo_trains_and_saves_with_each_schedule_tokenizer_and_optimizer(args):
    result = succeed("train", *args, *TINY, "train.steps=3", "checkpoint.every=4", "out=run")
    assert result["valid"]["loss"] < math.log(320)
    assert Path("run/checkpoints/step-3/manifest.json").exists()


@pytest.mark.parametrize("recipe", sorted(x.stem for x in RECIPES.glob("[gl]*.yaml")))
def test_each_recipe_for_gpus_trains_when_shrunk(recipe, corpus):
    small = ["model.ffn_width=64", "model.kv_heads=2", "model.vocab_size=320", "train.steps=3"]
    small += ["tokenizer.path=null", "parallel.processes=1", "optim.lr=0.003"]
    result = succeed("train", recipe, *train_args(corpus, "run", *small)[1:])
    assert result["valid"]["loss"] < math.log(320) and Path("run/model/config.json").exists()


@pytest.mark.parametrize("recipe", ["taiwan", *thorough("taiwan-13b")])
def test_the_stages_of_the_recipe_for_a_new_language_follow_each_other(recipe, tokenizer):
    texts = {"zh-tw": ["玉山很高，夜市很多。臺灣的海岸很長。"] * 90, "english": stories(90)}
    for name, lines in texts.items():
        Path("data", name).mkdir(parents=True)
        Path("data", name, "train.txt").write_text("\n".join(lines), encoding="utf-8")
    for folder in ("data/chat", "data/tasks/chat"):
        Path(folder).mkdir(parents=True)
        corpus_for("sft").rename(f"{folder}/train.jsonl")
    random_hf_model("llama", "base", tokenizer, max_position_embeddings=128)
    succeed(
        "tokenizer",
        "extend",
        "base",
        f"runs/{recipe}-extended",
        "--data",
        "data/zh-tw",
        "--add",
        30,
    )
    small = [
        "train.steps=4",
        "train.batch_size=2",
        "train.device=cpu",
        "parallel={processes: 1, shard: false}",
    ]
    for stage, length in {"embeddings": 32, "language": 32, "context": 160, "chat": 256}.items():
        assert succeed("train", f"{recipe}-{stage}", *small, f"data.seq_len={length}")["finished"]
    config = json.loads(Path(f"runs/{recipe}-chat/model/config.json").read_text())
    assert (config["vocab_size"], config["rope_parameters"]["rope_type"]) == (350, "yarn")
    assert (
        len(succeed("chat", f"runs/{recipe}-chat", "玉山", "--max-new-tokens", 3)["messages"]) == 2
    )


def test_the_python_api_leaves_the_callers_random_state(corpus):
    config = pretrainer.Config(out=Path("run"), data={"train": corpus}, train={"steps": 2})
    before = torch.get_rng_state()
    result = pretrainer.train(config, "data.seq_len=16")
    assert torch.equal(torch.get_rng_state(), before)
    assert (result["step"], result["ranks"], result["resumed_from"]) == (2, 1, 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [("", "0 records"), ("\n \n", "0 records"), ("Only a few words.", "one example needs 33")],
)
def test_too_little_text_is_refused(content, expected):
    Path("a.txt").write_text(content)
    message = refused(*train_args("a.txt", "run"))
    assert message.startswith("a.txt") and expected in message
    assert not Path("run").exists()


def test_mistakes_are_refused_before_the_first_step(corpus, monkeypatch):
    Path("books.txt").write_text("x")
    assert "book.txt does not exist. Did you mean books.txt?" in refused(
        *train_args("book.txt", "r")
    )
    assert "Cannot write to books.txt/run" in refused(*train_args(corpus, "books.txt/run"))
    assert "out: this key is required" in refused("train", f"data.train={corpus}")
    assert "smaller model" in refused(*train_args(corpus, "run", "model.width=1048576"))
    Path("mine/model").mkdir(parents=True)
    assert "would be overwritten" in refused(*train_args(corpus, "mine"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refused(*train_args(corpus, "run"))


def test_the_report_is_self_contained_and_keeps_text_as_text(no_shortcuts):
    hostile = "<script>alert(1)</script><img src=x>"
    Path("<b>a.txt").write_text(f"{hostile}\n" * 200)
    train("<b>a.txt", "<i>run", "train.steps=12")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(Path("<i>run/report.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "b", "i", "link"} & set(tags) and tags.count("figure") == 8
    assert any("<script" in text or "<img" in text for text in texts) and "<b>a.txt" in texts
    assert texts.index("Curves") < texts.index("Samples") < texts.index("Learning rate")


def test_tensorboard_gets_each_step_once(corpus):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(corpus, "run", "train.steps=5", "log.tensorboard=true", "train.stop_at=2")
    train(corpus, "run", "train.steps=5", "log.tensorboard=true")
    logged = events.EventAccumulator("run/tensorboard").Reload()
    assert [x.value for x in logged.Scalars("train/loss")] == pytest.approx(losses(Path("run")))
    for name in ("tokens_per_second", "mfu", "peak_memory_bytes", "data_wait_seconds"):
        expected = [line[name] for line in step_lines(Path("run"))]
        assert [x.value for x in logged.Scalars(f"train/{name}")] == pytest.approx(expected)
    assert [x.step for x in logged.Scalars("valid/bits_per_byte")] == [0, 5]


def test_wandb_gets_the_metrics(corpus):
    pytest.importorskip("wandb")
    train(corpus, "run", "train.steps=3", "log.wandb=project")
    stored = next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert b"valid/bits_per_byte" in stored and repr(losses(Path("run"))[-1]).encode() in stored


def test_a_missing_extra_is_named_with_its_install_command(corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install "wandb>=' in refused(*train_args(corpus, "run", "log.wandb=project"))


def test_a_model_worse_than_guessing_gets_a_warning(corpus):
    args = ["model.family=llama", "optim={name: adamw, lr: 3}", "train.steps=5"]
    assert "worse than guessing" in command(*train_args(corpus, "run", *args)).err
