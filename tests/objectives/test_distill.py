"""`objective=distill` as users run it. The teacher is the session's trained run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from teachers import plain_loss

import pretrainer
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.train import train_tokenizer

from fitting import fit
from stand_in_hub import COMMIT
from support import (
    continue_args,
    final_weights,
    random_hf_model,
    refused,
    spawn,
    step_lines,
    stories,
    succeed,
    thorough,
    train,
    train_args,
    training_curve,
    untimed,
)

pytestmark = pytest.mark.integration


def taught_by(teacher, *keys):
    return ["objective=distill", f"objective.teacher={teacher}", *keys]


def assert_close_steps(run, reference, tolerance=1e-4):
    for actual, expected in zip(step_lines(Path(run)), step_lines(Path(reference)), strict=True):
        assert untimed(actual) == pytest.approx(untimed(expected), rel=tolerance)


def test_a_student_takes_the_tokenizer_and_then_needs_no_teacher(trained):
    shutil.copytree(trained / "model", "private-teacher")
    Path("new.txt").write_text("\n".join(stories(60, seed=1)))
    Path("held.txt").write_text("\n".join(stories(20, seed=2)))
    keys = ["data.train=new.txt", "data.valid=held.txt", "train.steps=20", "out=run"]
    result = succeed("train", *taught_by("private-teacher"), *keys)
    assert load_tokenizer("run/model").vocabulary == load_tokenizer("private-teacher").vocabulary
    assert result["tokens"] % 32 == 0 and "seq_len: 32" in Path("run/config.yaml").read_text()
    lines = step_lines(Path("run"))
    assert lines[-1]["kl"] < lines[0]["kl"] / 2

    shutil.rmtree("private-teacher")
    plain = succeed("eval", "run", "--data", "held.txt", "--objective", "lm")
    assert plain == pytest.approx(result["valid"], rel=1e-4) and "bits_per_byte" in plain
    assert succeed("eval", "run", "--data", "held.txt") == plain
    assert pretrainer.generate("run", "No. 1", max_new_tokens=2)
    succeed("export", "run", "student.gguf")
    stored = load_file("run/checkpoints/step-20/model.safetensors")
    assert sum(x.numel() for x in stored.values()) == result["parameters"]
    assert "| Distilled from | private-teacher |" in Path("run/model/README.md").read_text()
    assert str(Path.cwd()) not in Path("run/model/pretrainer.json").read_text()


def test_the_first_step_has_the_loss_of_whole_logits(trained, corpus):
    """The teacher is an object, wider than the student, with padded rows and a cap."""
    tokenizer = load_tokenizer(str(trained / "model"))
    settings = {"vocab_size": 384, "hidden_size": 48, "head_dim": 8, "final_logit_softcapping": 3.0}
    random_hf_model("gemma2", "large", tokenizer, attention_dropout=0.5, **settings)
    teacher = transformers.AutoModelForCausalLM.from_pretrained("large")
    student = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    keys = continue_args(trained, corpus, "run", "objective=distill", "train.steps=2")[1:]
    keys += ["objective.temperature=2", "objective.label_weight=0.25", "model.lora=2"]
    config = {"objective.teacher": teacher.train(), "checkpoint.export": False}
    pretrainer.train(config, *keys)

    teacher.eval()
    sums, count = torch.zeros(3), 0
    for example in pretrainer.preview(config, *keys, count=4)["examples"]:
        inputs, labels = (torch.tensor(example[key]) for key in ("inputs", "labels"))
        sizes = (
            torch.tensor(example["documents"]).unique_consecutive(return_counts=True)[1].tolist()
        )
        for tokens, true in zip(inputs.split(sizes), labels.split(sizes), strict=True):
            ours, theirs = (model(tokens[None]).logits[0].detach() for model in (student, teacher))
            sums += torch.stack(plain_loss(ours, theirs[:, :320], true, 2, 0.25))
            count += int((true >= 0).sum())
    line = step_lines(Path("run"))[0]
    actual = [line[key] for key in ("loss", "cross_entropy", "kl")]
    assert actual == pytest.approx((sums / count).tolist(), rel=1e-4)


def test_a_resume_is_exact_with_a_moved_teacher_and_refused_with_a_changed_one(trained, corpus):
    shutil.copytree(trained / "model", "teacher")
    keys = ["train.steps=8", "model.dropout=0.1", "stages=[{until: 0.5, seq_len: 16}, {}]"]
    straight = fit(corpus, "straight", *taught_by("teacher", *keys))
    fit(corpus, "run", *taught_by("teacher", *keys, "train.stop_at=3"))
    shutil.copytree("teacher", "moved")
    weights = load_file("moved/model.safetensors")
    save_file({name: 1.01 * x for name, x in weights.items()}, "teacher/model.safetensors")
    message = refused(*train_args(corpus, "run", *taught_by("teacher", *keys)))
    assert message.startswith("objective.teacher: teacher has other weights")
    shutil.rmtree("teacher")
    assert "add objective.teacher=NEW_PATH" in refused("train", "run")

    resumed = fit(corpus, "run", *taught_by("moved", *keys))
    assert resumed.first_step == 4
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)
    assert training_curve(Path("run")) == training_curve(Path("straight"))
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["config"]["objective"]["teacher"] == str(Path("moved").absolute())


SHARDED = "parallel={processes: 2, shard: true}"


@pytest.mark.parametrize(
    ("teacher", "keys"),
    [
        ("native", ["train.micro_batch_size=2", "objective.full_sentences=false"]),
        *thorough(
            ("native", [SHARDED, "train.micro_batch_size=2"]),
            ("native", ["parallel.processes=2"]),
            ("native", ["parallel.offload=true"]),
            ("native", ["train.compile=true"]),
            ("granite", [SHARDED, "train.micro_batch_size=2", "model.family=granite"]),
        ),
    ],
)
def test_the_layout_changes_only_the_rounding(teacher, keys, trained, corpus):
    """Of two ranks, one has three examples and so a micro-batch more than the other."""
    if teacher != "native":
        random_hf_model(teacher, teacher, load_tokenizer(str(trained / "model")))
    shared = taught_by(trained if teacher == "native" else teacher, "train.steps=4")
    shared += [
        "optim.name=adamw",
        "optim.eps=1e-5",
        "train.batch_size=5",
        "checkpoint.export=false",
    ]
    shared += [x for x in keys if x.startswith(("model.", "objective."))]
    whole = train(corpus, "whole", *shared)
    train(corpus, "split", *shared, "train.stop_at=1")  # only a resume takes an uneven batch
    result = train(corpus, "split", *shared, *keys)
    assert_close_steps("split", "whole")
    assert result["valid"] == pytest.approx(whole["valid"], rel=1e-4)


@pytest.mark.parametrize("layout", [[], *thorough(([SHARDED],))])
def test_bf16_stays_close_to_fp32(layout, trained, corpus):
    keys = taught_by(trained, "train.steps=3", "checkpoint.export=false")
    fit(corpus, "fp32", *keys)
    train(corpus, "bf16", *keys, *layout, "train.precision=bf16")
    rounded, exact = ([line["kl"] for line in step_lines(Path(x))] for x in ("bf16", "fp32"))
    assert rounded == pytest.approx(exact, rel=0.02) and rounded != exact


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("objective.teacher=null", "objective.teacher: this key is required"),
        ("objective.teacher=runs/none", "objective.teacher: runs/none does not exist"),
        ("objective.temperature=0", "objective.temperature: "),
        ("objective.label_weight=1", "objective.label_weight: "),
        ("data.seq_len=33", "objective.teacher: .* has a context of 32 tokens, and data.seq_len"),
        (
            "stages=[{until: 0.5}, {seq_len: 64}]",
            r"objective.teacher: .* stages\[1\].seq_len is 64",
        ),
        ("tokenizer.vocab_size=300", "tokenizer.vocab_size: "),
        ("parallel={processes: 2, tensor: 2}", "parallel.tensor: the objective distill"),
        ("parallel={processes: 2, context: 2}", "parallel.context: the objective distill"),
        ("parallel={processes: 2, pipeline: 2}", "parallel.pipeline: the objective distill"),
        ("train.cuda_graphs=true", "train.cuda_graphs: the objective distill"),
    ],
)
def test_keys_that_make_no_sense_are_refused(key, message, trained, corpus):
    assert re.match(message, refused(*train_args(corpus, "run", *taught_by(trained, key))))
    assert not Path("run").exists()


@pytest.mark.parametrize(("size", "cause"), [(320, "its token"), (300, "320 tokens, not 300")])
def test_another_vocabulary_is_refused_even_of_equal_size(size, cause, trained, corpus):
    train_tokenizer([x.upper() for x in stories(120)], "bpe", size).save(Path("other"))
    keys = taught_by(trained, "tokenizer.path=other", "tokenizer.vocab_size=auto")
    message = refused(*train_args(corpus, "run", *keys))
    assert message.startswith("objective.teacher: ") and cause in message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("model_type", "kind", "cause"),
    [
        ("bert", "MaskedLM", "reads both ways"),
        ("llama", "SequenceClassification", "has no head that predicts the next token"),
        *thorough(
            ("electra", "CausalLM", "reads both ways"), ("t5", "Seq2SeqLM", "is an encoder-")
        ),
    ],
)
def test_a_teacher_that_is_not_causal_is_refused(model_type, kind, cause, tokenizer, corpus):
    random_hf_model(model_type, "teacher", tokenizer, kind)
    message = refused(*train_args(corpus, "run", *taught_by("teacher")))
    assert message.startswith(f"objective.teacher: teacher {cause}")
    assert not Path("run").exists()


@pytest.mark.thorough
def test_a_causal_bert_teaches(tokenizer, corpus):
    random_hf_model("bert", "teacher", tokenizer, is_decoder=True)
    fit(corpus, "run", *taught_by("teacher", "train.steps=2"))
    assert step_lines(Path("run"))[-1]["kl"] > 0


def test_a_teacher_without_a_tokenizer_needs_one_that_fits(tokenizer, corpus):
    random_hf_model("llama", "bare")
    tokenizer.save(Path("tokenizer"))
    args = train_args(corpus, "run", *taught_by("bare"))
    assert refused(*args).startswith("objective.teacher: bare has no tokenizer")
    assert "predicts 96 tokens" in refused(*args, "tokenizer.path=tokenizer")


@pytest.mark.parametrize("kind", ["lstm", *thorough("mamba")])
def test_documents_are_isolated_only_if_the_teacher_can(kind, tokenizer, corpus):
    if kind == "lstm":  # a run without an export, so its checkpoint teaches
        fit(corpus, "teacher", "model.encoder=lstm", "train.steps=1")
    else:
        random_hf_model(kind, "teacher", tokenizer)
    keys = taught_by("teacher", "train.steps=1")
    message = refused(*train_args(corpus, "run", *keys, "data.isolate_documents=true"))
    assert message.startswith("data.isolate_documents: the teacher")
    fit(corpus, "run", *keys)
    assert "isolate_documents: false" in Path("run/config.yaml").read_text()


@pytest.mark.thorough
def test_a_teacher_from_the_hub_is_pinned_to_its_commit(hub, tokenizer, corpus):
    random_hf_model("llama", hub.folder, tokenizer)
    args = train_args(corpus, "run", *taught_by("acme/model", "train.steps=2"))
    hub.run(*args, "train.stop_at=1")
    assert f"teacher: acme/model@{COMMIT}" in Path("run/config.yaml").read_text()
    assert hub.run(*args)["resumed_from"] == 1
    assert f"teacher: acme/model@{COMMIT}" in Path("run/config.yaml").read_text()
    assert "| Distilled from | acme/model |" in Path("run/model/README.md").read_text()


def test_plan_counts_a_teacher_that_it_knows_only_by_its_config():
    """The teacher has 8 billion parameters, so it is sharded although the student is small."""
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes).save_pretrained("large")
    keys = ["model.size=124m", "model.vocab_size=128256", "train.tokens=1B", "data.seq_len=1024"]
    cluster = {"gpu": "h100", "devices": 8, "memory": 60}
    plain = pretrainer.plan(None, *keys, **cluster)
    taught = pretrainer.plan(None, *keys, *taught_by("large"), **cluster)
    assert (plain["layout"]["shards"], taught["layout"]["shards"]) == (1, 8)
    assert taught["memory"]["teacher"] == pytest.approx(2 * 8.03e9 / 8, rel=0.01)
    at_peak = 2 * 7.5e9 * 1e9 / (8 * 989e12)  # a multiply-add for each weight but the embeddings
    assert at_peak < taught["seconds"] - plain["seconds"] < 3 * at_peak
    assert taught["suggested"]["keys"]["parallel.tensor"] == 1


def test_mfu_counts_the_teachers_forward_pass(trained, corpus):
    """The teacher has the student's size, so it adds a third to the operations."""
    fit(corpus, "plain", "train.steps=1")
    fit(corpus, "taught", *taught_by(trained, "train.steps=1"))
    plain, taught = (step_lines(Path(run))[0] for run in ("plain", "taught"))
    per_token = [line["mfu"] / line["tokens_per_second"] for line in (plain, taught)]
    assert per_token[1] / per_token[0] == pytest.approx(4 / 3, rel=0.01)


REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path("ran").touch()

class EgretConfig(LlamaConfig):
    model_type = "egret"

class EgretForCausalLM(LlamaForCausalLM):
    config_class = EgretConfig
"""


@pytest.mark.parametrize("trusted", [False, *thorough(True)])
def test_a_teachers_own_code_runs_only_when_it_is_trusted(trusted, tokenizer, corpus, monkeypatch):
    random_hf_model("llama", "teacher", tokenizer)
    Path("teacher/egret.py").write_text(REMOTE)
    classes = {"AutoConfig": "egret.EgretConfig", "AutoModelForCausalLM": "egret.EgretForCausalLM"}
    config = json.loads(Path("teacher/config.json").read_text())
    config |= {"model_type": "egret", "auto_map": classes, "architectures": ["EgretForCausalLM"]}
    Path("teacher/config.json").write_text(json.dumps(config))
    args = train_args(corpus, "run", *taught_by("teacher", "train.steps=2"))
    if trusted:
        monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
        _, log = (running := spawn(*args, "model.trust_remote_code=true")).communicate()
        assert running.returncode == 0, log
        assert not list(Path("run").rglob("*.py")) and succeed("generate", "run", "A heron")
    else:
        assert re.match("objective.teacher: .*model.trust_remote_code=true", refused(*args))
    assert Path("ran").exists() == trusted


@pytest.mark.thorough
def test_an_unchanged_branch_equals_its_parent(trained, corpus):
    keys = ["train.steps=4", "checkpoint.every=2", "checkpoint.keep=2"]
    train(corpus, "parent", *taught_by(trained, *keys))
    succeed("branch", "parent/checkpoints/step-2", "child")
    torch.testing.assert_close(*map(final_weights, map(Path, ("child", "parent"))), rtol=0, atol=0)
