"""Whole runs on the GPU follow the same runs in fp32 on the CPU."""

from pathlib import Path

import pytest
import yaml

from every_run import run_args
from gpu_support import (
    BF16_TOLERANCE,
    DEVICE,
    ON_DEVICE,
    SMALL_RUN,
    each_objective,
    eager_and_compiled,
    needs_cuda,
    needs_gpu,
)
from support import (
    FAMILIES,
    continued,
    corpus_for,
    losses,
    random_hf_model,
    step_lines,
    succeed,
    train,
)

pytestmark = needs_gpu


def assert_follows_the_cpu(tolerance, compiled=False):
    """Compare the runs in `gpu` and `cpu`. A failed compilation would fall back to eager."""
    assert yaml.safe_load(Path("gpu/config.yaml").read_text())["train"]["compile"] == compiled
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_follows_the_cpu(family, precision, corpus):
    args = [*SMALL_RUN, f"model.family={family}"]
    train(corpus, "cpu", *args)
    train(corpus, "gpu", *args, ON_DEVICE, f"train.precision={precision}")
    # fp16 may skip a step while it finds its loss scale.
    assert_follows_the_cpu({"fp32": 5e-3, "bf16": BF16_TOLERANCE, "fp16": 0.15}[precision])


@each_objective
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@eager_and_compiled
def test_every_objective_follows_the_cpu(name, precision, compiled):
    args = [*SMALL_RUN, "model.dropout=0"]
    if name == "clip":
        # With the default zeros in each branch, a new dual encoder sees only the length of a text.
        # A few texts of one length then have no true gradient, and Muon amplifies the rounding.
        args += ["model.init=normal", "train.batch_size=16"]
    on_gpu = [ON_DEVICE, f"train.precision={precision}", f"train.compile={compiled}"]
    # The GPU goes first, so that it trains the image tokenizer that both then find in the cache.
    gpu_args, cpu_args = run_args(name, "gpu", *args, *on_gpu), run_args(name, "cpu", *args)
    succeed(*gpu_args)
    succeed(*cpu_args)
    assert step_lines(Path("cpu"))[0]["grad_norm"] > 1e-4, "rounding would decide the first step"
    assert_follows_the_cpu(1e-2 if precision == "fp32" else BF16_TOLERANCE, compiled)


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_document_attention_follows_the_cpu(precision, corpus):
    args = [*SMALL_RUN, "data.isolate_documents=true"]
    train(corpus, "cpu", *args)
    train(corpus, "gpu", *args, ON_DEVICE, f"train.precision={precision}", "train.compile=true")
    assert_follows_the_cpu(5e-3 if precision == "fp32" else BF16_TOLERANCE, compiled=True)


@pytest.mark.parametrize(
    ("family", "option", "compiled"),
    [
        ("mistral", "model.lora=4", False),
        ("gemma2", "objective.packing=true", False),
        pytest.param("qwen3", "objective.packing=true", True, marks=needs_cuda),
    ],
)
def test_chat_tuning_follows_the_cpu(family, option, compiled, tokenizer):
    sizes = {"max_position_embeddings": 128, "sliding_window": 16, "head_dim": 16}
    random_hf_model(family, "base", tokenizer, **sizes)
    args = ["objective={name: sft, template: llama2}", "data.seq_len=128", "train.steps=8", option]
    continued("base", corpus_for("sft"), "cpu", *args)
    continued("base", corpus_for("sft"), "gpu", *args, ON_DEVICE, f"train.compile={compiled}")
    assert_follows_the_cpu(2e-2, compiled)
    chat = ["chat", "gpu", "Hi", "--device"]
    assert succeed(*chat, DEVICE) == succeed(*chat, "cpu")
