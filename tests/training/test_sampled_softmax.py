"""`train.sampled_softmax`: a step scores its labels and a sample of the other tokens."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrainer.nn.config import IGNORE
from pretrainer.objectives.sampled_softmax import sample_classes

from support import (
    assert_same_run,
    logits,
    losses,
    random_model,
    refused,
    succeed,
    thorough,
    train,
    train_args,
)

ON = ["train.sampled_softmax=true", "model.vocab_size=1000"]
LABELS = np.array([5, 900, IGNORE, 5, 17, 333])


def test_the_sample_holds_every_label_and_estimates_the_denominator_without_bias():
    weights = np.random.default_rng(0).lognormal(size=1000)
    samples = [sample_classes(LABELS, 1000, seed=0, step=step) for step in range(400)]
    assert all(set(x["classes"]) >= {5, 17, 333, 900} and len(x["classes"]) < 300 for x in samples)
    estimates = [weights[x["classes"]] @ np.exp(x["classes.bias"]) for x in samples]
    assert np.mean(estimates) == pytest.approx(weights.sum(), rel=0.01)
    assert np.std(estimates) > 0


def test_a_batch_with_most_of_the_vocabulary_gets_the_full_softmax():
    assert sample_classes(np.arange(400), 1000, seed=0, step=1) == {}


@pytest.mark.parametrize("head_bias", [False, True])
def test_the_loss_and_its_gradient_are_those_of_masked_logits(head_bias):
    model = random_model("qwen3", vocab_size=1000, head_bias=head_bias)
    tokens, labels = torch.arange(6)[None], torch.from_numpy(LABELS)[None]
    sample = {k: torch.from_numpy(x) for k, x in sample_classes(LABELS, 1000, 0, 1).items()}
    loss = model({"inputs": tokens, "labels": labels, **sample})["lm"].loss
    shifts = torch.full((1000,), -torch.inf).index_copy(0, *sample.values())
    with torch.enable_grad():
        scores = model({"inputs": tokens}, returns="logits")["lm"]
    torch.testing.assert_close(scores, logits(model, tokens))
    expected = F.cross_entropy(scores[0] + shifts, labels[0], reduction="sum")
    gradients = [torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected)]
    torch.testing.assert_close((loss, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-3)


def test_a_run_resumes_exactly_and_validates_with_the_full_softmax(corpus):
    keys = [*ON, "train.steps=6", "data.valid=valid.txt"]
    Path("valid.txt").write_text("The night clerk paints the tide, and then her maps.")
    result = train(corpus, "straight", *keys)
    train(corpus, "resumed", *keys, "train.stop_at=3")
    train(corpus, "resumed", *keys)
    assert_same_run(Path("resumed"), Path("straight"))
    exact = succeed("eval", "straight/model", "--data", "valid.txt")
    assert result["valid"]["loss"] == pytest.approx(exact["loss"], abs=1e-4)
    train(corpus, "full", *keys, "train.sampled_softmax=false")
    sampled, full = losses(Path("straight")), losses(Path("full"))
    assert sampled[0] == pytest.approx(full[0]) and sampled[1:] != full[1:]  # both start uniform


@pytest.mark.integration
@pytest.mark.parametrize(
    "layout",
    [
        "train.micro_batch_size=1",
        "parallel.processes=2 parallel.shard=true",
        "parallel.processes=2 parallel.tensor=2",
        *thorough(
            "parallel.processes=2 parallel.context=2",
            "parallel.processes=2 parallel.pipeline=2",
            "parallel.processes=2",
        ),
    ],
)
def test_micro_batches_and_ranks_do_not_change_the_curve(corpus, layout):
    train(corpus, "alone", *ON, "train.steps=4")
    train(corpus, "split", *ON, "train.steps=4", *layout.split())
    assert losses(Path("split")) == pytest.approx(losses(Path("alone")), abs=2e-4)


@pytest.mark.parametrize(
    "key", ["objective=mlm", "objective.label_smoothing=0.1", "model.family=nanochat"]
)
def test_a_loss_that_cannot_be_sampled_is_refused(corpus, key):
    assert "train.sampled_softmax needs" in refused(*train_args(corpus, "run", *ON, key))
