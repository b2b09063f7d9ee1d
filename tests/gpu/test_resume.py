"""With deterministic kernels, a run that is stopped and resumed on the GPU is bit-identical."""

from pathlib import Path

import pytest

from gpu_support import (
    BF16_TOLERANCE,
    ON_DEVICE,
    SMALL_RUN,
    eager_and_compiled,
    needs_cuda,
    needs_gpu,
    train_straight_and_resumed,
)
from support import assert_same_run, losses, train

pytestmark = [*needs_gpu, needs_cuda]


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("bf16", "muon"), ("bf16", "adamw"), ("fp16", "muon")]
)
@eager_and_compiled
def test_a_resume_is_exact(precision, optimizer, compiled, corpus):
    args = [*SMALL_RUN, ON_DEVICE, f"train.precision={precision}", f"optim.name={optimizer}"]
    args += ["train.deterministic=true", "model.dropout=0.1", f"train.compile={compiled}"]
    train_straight_and_resumed(corpus, *args)
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.parametrize("graphs", [False, True])
def test_a_resume_is_exact_when_compiled_blocks_recompute_their_dropout(graphs, corpus):
    args = [*SMALL_RUN, ON_DEVICE, "train.precision=bf16", "train.deterministic=true"]
    args += ["model.dropout=0.1", "train.compile=true", "train.activation_checkpointing=selective"]
    train_straight_and_resumed(corpus, *args, f"train.cuda_graphs={graphs}")
    assert_same_run(Path("resumed"), Path("straight"))


def test_a_resume_is_close_with_the_default_kernels(corpus):
    train_straight_and_resumed(corpus, *SMALL_RUN, ON_DEVICE, "train.precision=bf16")
    assert losses(Path("resumed")) == pytest.approx(losses(Path("straight")), abs=BF16_TOLERANCE)


def test_a_run_moves_from_the_gpu_to_the_cpu(corpus):
    train(corpus, "straight", *SMALL_RUN)
    train(corpus, "moved", *SMALL_RUN, ON_DEVICE, "train.stop_at=5")
    assert train(corpus, "moved", *SMALL_RUN)["resumed_from"] == 5
    assert losses(Path("moved")) == pytest.approx(losses(Path("straight")), abs=5e-3)
