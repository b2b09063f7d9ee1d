"""Run these with `pytest -m gpu` on a machine with CUDA or MPS."""

from pathlib import Path

import pytest
import torch

from pretrainer.objectives.config import OBJECTIVES

from support import (
    FAMILIES,
    assert_same_run,
    command,
    continued,
    corpus_for,
    losses,
    succeed,
    their_model,
    train,
    train_words,
)

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE, reason="needs CUDA or MPS")]
cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
RUN = ["train.steps=12", "model.width=64", "data.seq_len=128"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gpu_follows_the_cpu(family, precision, corpus):
    words = [*RUN, f"model.family={family}"]
    train(corpus, "cpu", *words)
    train(corpus, "gpu", *words, f"train.device={DEVICE}", f"train.precision={precision}")
    tolerance = 5e-3 if precision == "fp32" else 0.15
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=tolerance)


@pytest.mark.parametrize("compiled", ["false", pytest.param("true", marks=cuda)])
@pytest.mark.parametrize("name", [x for x in OBJECTIVES.names() if x != "tokenized"])
def test_every_objective_follows_the_cpu(name, compiled):
    words = [*RUN, f"objective={name}", "model.dropout=0"]
    train(corpus_for(name), "cpu", *words)
    train(corpus_for(name), "gpu", *words, f"train.device={DEVICE}", f"train.compile={compiled}")
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=2e-2)


@cuda
def test_compiled_document_attention_follows_the_cpu(corpus):
    words = [*RUN, "data.isolate_documents=true"]
    train(corpus, "cpu", *words)
    log = command(
        *train_words(corpus, "gpu", *words, "train.device=cuda", "train.compile=true")
    ).err
    assert "fp32, compiled" in log
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=5e-3)


@cuda
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_a_resume_is_exact(compiled, corpus):
    words = [*RUN, "train.device=cuda", "train.precision=auto", "model.dropout=0.1"]
    words += [f"train.compile={compiled}"]
    train(corpus, "straight", *words)
    train(corpus, "resumed", *words, "train.stop_at=5")
    train(corpus, "resumed", *words)
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("mistral", ["model.lora=4"]),
        ("gemma2", ["objective.packing=true"]),
        pytest.param("qwen3", ["objective.packing=true", "train.compile=true"], marks=cuda),
    ],
)
def test_chat_tuning_follows_the_cpu(family, more, tokenizer):
    their_model(family, "base", tokenizer, max_position_embeddings=128, sliding_window=16)
    words = ["objective={name: sft, template: llama2}", "data.seq_len=128", "train.steps=8", *more]
    continued("base", corpus_for("sft"), "cpu", *words, "train.compile=false")
    continued("base", corpus_for("sft"), "gpu", *words, f"train.device={DEVICE}")
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=2e-2)
    assert succeed("chat", "gpu", "Hi", "--device", DEVICE) == succeed(
        "chat", "gpu", "Hi", "--device", "cpu"
    )


def test_generation_matches_the_cpu(trained):
    words = ["generate", trained, "The ferry", "A", "--beams", 3, "--device"]
    assert succeed(*words, DEVICE) == succeed(*words, "cpu")


def gpus(count, *values):
    few = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return pytest.param(count, *values, marks=few)


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        gpus(1, "offload=true"),
        *(gpus(2, x) for x in ("shard=false", "shard=true", "tensor=2", "pipeline=2")),
        *(gpus(4, x) for x in ("replicas=2", "tensor=2 shard=true", "pipeline=2 shard=true")),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_layout_follows_one_gpu_and_resumes_exactly(count, layout, precision, corpus):
    words = [*RUN, "train.device=cuda", f"train.precision={precision}", "train.batch_size=8"]
    train(corpus, "alone", *words)
    words += [f"parallel.{key}" for key in (f"processes={count}", *layout.split())]
    words += ["checkpoint.every=4", "checkpoint.background=true"]
    train(corpus, "straight", *words)
    train(corpus, "resumed", *words, "train.stop_at=5")
    train(corpus, "resumed", *words)
    assert_same_run(Path("resumed"), Path("straight"))
    tolerance = 1e-3 if precision == "fp32" else 0.1
    assert losses(Path("straight")) == pytest.approx(losses(Path("alone")), abs=tolerance)
