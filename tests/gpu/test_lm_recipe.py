"""The bigram start, the sampled softmax and the regularisation for many epochs work on the GPU."""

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

pytestmark = needs_gpu
BIGRAMS = "model.bigram_init=true"
SAMPLED = "train.sampled_softmax=true model.vocab_size=2000"
REGULARIZED = "train.regularization=1.5"


@pytest.mark.parametrize("technique", [BIGRAMS, SAMPLED])
@eager_and_compiled
def test_a_run_follows_the_cpu(technique, compiled, corpus):
    args = [*SMALL_RUN, *technique.split()]
    train(corpus, "cpu", *args)
    train(corpus, "gpu", *args, ON_DEVICE, "train.precision=bf16", f"train.compile={compiled}")
    assert losses(Path("gpu")) == pytest.approx(losses(Path("cpu")), abs=BF16_TOLERANCE)


@needs_cuda
@pytest.mark.parametrize("technique", [f"{BIGRAMS} {SAMPLED}", REGULARIZED])
@eager_and_compiled
def test_a_resume_is_exact_with_cuda_graphs(technique, compiled, corpus):
    args = [*SMALL_RUN, *technique.split(), ON_DEVICE, "train.precision=bf16"]
    args += ["train.deterministic=true", "train.cuda_graphs=true", f"train.compile={compiled}"]
    train_straight_and_resumed(corpus, *args)
    assert_same_run(Path("resumed"), Path("straight"))
