"""`model.bigram_init`: a new model starts as the bigram model of its training text."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from pretrainer.models import init_bigrams
from pretrainer.models.build import build_initialized

from support import (
    arch_of,
    assert_same_run,
    continued,
    final_weights,
    logits,
    losses,
    refused,
    step_lines,
    stories,
    succeed,
    train,
    train_args,
)

ON = "model.bigram_init=true"
VOCAB_SIZE, UNUSED = 200, 20


def markov_chain():
    """Return the transition probabilities between classes of 10 tokens, and text drawn by them."""
    rng, used = np.random.default_rng(0), VOCAB_SIZE - UNUSED
    classes = np.arange(used) // 10
    between = rng.dirichlet(np.full(classes[-1] + 1, 0.15), classes[-1] + 1)
    transitions = between[classes][:, classes] / (1 + np.arange(used) % 10)
    transitions /= transitions.sum(1, keepdims=True)
    text = [rng.integers(used, size=400)]
    for _ in range(300):
        text.append((transitions[text[-1]].cumsum(1) < rng.random((400, 1))).sum(1))
    return transitions, np.stack(text, axis=1)


def fitted_model(windows, width=64):
    arch = arch_of("qwen3", 2, width, VOCAB_SIZE, 301)
    model = build_initialized(arch, seed=0).eval()
    model.load_state_dict(init_bigrams.fit(arch, windows, seed=0), strict=False)
    return model


def test_the_untrained_model_predicts_nearly_as_well_as_the_true_chain():
    transitions, text = markov_chain()
    held_out = text[:20]
    scores = logits(fitted_model(text[20:]), torch.from_numpy(held_out[:, :-1]))
    loss = torch.nn.functional.cross_entropy(scores.mT, torch.from_numpy(held_out[:, 1:])).item()
    entropy = -np.log(transitions[held_out[:, :-1], held_out[:, 1:]]).mean()
    unigram = -np.log(np.bincount(text.ravel())[held_out[:, 1:]] / text.size).mean()
    assert entropy < loss < entropy + 0.15 * (unigram - entropy)


def test_tokens_that_were_not_counted_can_be_told_apart():
    rows = fitted_model(markov_chain()[1]).get_parameter(init_bigrams.EMBEDDINGS)[-UNUSED:]
    assert torch.pdist(rows).min() > 0.1 * rows.norm(dim=1).mean()


@pytest.mark.parametrize("text", [[7] * 50, [1, 2] * 25, list(range(50))])
def test_a_text_with_fewer_patterns_than_columns_gives_a_sound_model(text):
    tokens = torch.tensor([text])
    scores = logits(fitted_model(tokens.numpy(), width=256), tokens)
    assert scores.abs().max() < 50
    assert torch.nn.functional.cross_entropy(scores[0, :-1], tokens[0, 1:]) < np.log(VOCAB_SIZE)


def test_a_run_starts_ahead_and_resumes_exactly(corpus):
    train(corpus, "random", "train.steps=6")
    train(corpus, "straight", ON, "train.steps=6")
    train(corpus, "resumed", ON, "train.steps=6", "train.stop_at=3")
    train(corpus, "resumed", ON, "train.steps=6")
    assert losses(Path("straight"))[0] < 0.6 * losses(Path("random"))[0]
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.integration
def test_sharded_ranks_start_from_the_same_weights(corpus):
    train(corpus, "alone", ON, "train.steps=2")
    train(corpus, "ranks", ON, "train.steps=2", "parallel.processes=2", "parallel.tensor=2")
    assert losses(Path("ranks")) == pytest.approx(losses(Path("alone")), abs=1e-3)


def test_only_the_training_mixture_is_counted(corpus, trained):
    Path("digits.txt").write_text("\n".join(f"{x} {x * x}" for x in range(900)))
    keys = [ON, "train.steps=1", f"tokenizer.path={trained}"]
    Path("other.txt").write_text("\n".join(f"Page {x}." for x in range(20)), encoding="utf-8")
    Path("squares.txt").write_text("\n".join(f"{x}^2 = {x * x}" for x in range(900)))
    train(corpus, "plain", *keys, "data.valid=other.txt")
    mixture = [{"path": str(corpus), "weight": 1}, {"path": "digits.txt", "weight": 0}]
    train(json.dumps(mixture), "mixed", *keys, "data.valid=squares.txt")
    torch.testing.assert_close(final_weights(Path("mixed")), final_weights(Path("plain")))


def test_the_counting_is_part_of_the_training_time(corpus, monkeypatch):
    fit, clock, delay = init_bigrams.fit, time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delay))
    monkeypatch.setattr(init_bigrams, "fit", lambda *args: delay.append(500) or fit(*args))
    assert train(corpus, "run", ON, "train.steps=1")["seconds"] > 500
    assert step_lines(Path("run"))[0]["seconds"] > 500


def test_auto_counts_a_corpus_only_if_it_is_large(corpus):
    Path("large.txt").write_text("\n".join(stories(4000)), encoding="utf-8")
    for text, expected in (("large.txt", True), (corpus, False)):
        succeed(*train_args(text, f"run-{expected}", "train.steps=1"))
        config = yaml.safe_load(Path(f"run-{expected}/config.yaml").read_text())
        assert config["model"]["bigram_init"] is expected


def test_auto_does_not_count_if_a_mixture_repeats_a_small_corpus(corpus):
    Path("large.txt").write_text("\n".join(stories(4000)), encoding="utf-8")
    mixture = json.dumps([{"path": str(corpus), "weight": 1}, {"path": "large.txt", "weight": 1}])
    train(mixture, "run", "train.steps=1")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["bigram_init"] is False


def test_a_pretrained_model_keeps_its_embeddings(corpus):
    train(corpus, "base", ON, "train.steps=1")
    continued("base", corpus, "run", "train.steps=1", "optim.lr=1e-9")
    torch.testing.assert_close(final_weights(Path("run")), final_weights(Path("base")))


@pytest.mark.parametrize("key", ["objective=mlm", "model.tie_embeddings=true", "model.family=gpt2"])
def test_a_model_that_cannot_start_from_bigrams_is_refused(corpus, key):
    assert "model.bigram_init needs" in refused(*train_args(corpus, "run", ON, key))
