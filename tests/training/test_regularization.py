"""`train.regularization`: what lets a new language model train for many epochs."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pretrainer.checkpoint.store import read_run_json
from pretrainer.training.planning import lm_recipe

from support import (
    assert_same_run,
    command,
    continued,
    final_weights,
    losses,
    objective_on,
    refused,
    succeed,
    thorough,
    tiny,
    train,
    train_args,
)

ON = "train.regularization=1.5"


def examples(corpus, strength, count=300):
    keys = tiny("data.isolate_documents=true", f"train.regularization={strength}")
    _, objective, source = objective_on(corpus, *keys)
    made = [objective.example(source, 3, np.random.default_rng(seed)) for seed in range(count)]
    return made, objective, source


def test_a_window_is_cut_anew_each_time_and_only_its_inputs_are_noisy(corpus):
    made, objective, source = examples(corpus, 2)
    text = np.concatenate([source[3].tokens[:-1], source[4].tokens])
    cuts = {tuple(text[start + 1 : start + 33]): text[start : start + 32] for start in range(32)}
    assert len({tuple(x["labels"]) for x in made}) == 32
    clean = np.stack([cuts[tuple(x["labels"])] for x in made])
    noisy = np.stack([x["inputs"] for x in made])
    assert 0.05 < (noisy != clean).mean() < 0.08
    end = objective.tokenizer.end_id
    assert (clean == end).any() and ((noisy == end) == (clean == end)).all()


def test_without_it_a_window_is_always_the_same(corpus):
    assert len(Counter(tuple(x["inputs"]) for x in examples(corpus, 0, count=5)[0])) == 1


def test_a_run_resumes_exactly_and_transformers_gives_its_validation_loss(corpus):
    text = "The night clerk paints the tide."
    Path("valid.txt").write_text(text)
    keys = [ON, "train.steps=6", "data.valid=valid.txt"]
    result = train(corpus, "straight", *keys)
    train(corpus, "resumed", *keys, "train.stop_at=3")
    succeed("train", "resumed")
    assert_same_run(Path("resumed"), Path("straight"))
    model = AutoModelForCausalLM.from_pretrained("straight/model")
    assert type(model).__name__ == "Qwen3ForCausalLM" and model.config.tie_word_embeddings
    tokenizer = objective_on(corpus, *tiny("tokenizer.path=straight"))[1].tokenizer
    ids = torch.tensor([[tokenizer.start_id, *tokenizer.encode(text)]])
    assert model(ids, labels=ids).loss.item() == pytest.approx(result["valid"]["loss"], abs=1e-4)
    succeed("export", "straight", "model.gguf")


def test_its_config_repeats_the_run(corpus):
    train(corpus, "run", ON, "train.steps=2")
    succeed("train", "run/config.yaml", "out=again")
    assert losses(Path("again")) == losses(Path("run"))
    assert read_run_json(Path("run"))["config"]["model"]["dropout"] is None  # 0 would be untrue


def test_the_run_and_its_preview_say_that_the_text_is_noisy(corpus):
    args = train_args(corpus, "run", ON, "train.steps=1")
    assert "replaces a few input tokens" in command("preview", *args[1:]).err
    assert "train.regularization=1.5: dropout and noise" in command(*args).err


def test_embeddings_decay_by_the_base_learning_rate(corpus):
    """An embedding that no text uses gets no gradient, so only the decay changes it."""
    keys = ["train.steps=1", "optim.lr=0.01", "model.vocab_size=400", "optim.schedule=constant"]
    for decay in (0, 3):
        train(corpus, f"run-{decay}", *keys, f"optim.embedding_decay={decay}")
    kept, decayed = (final_weights(Path(f"run-{x}"))["model.embed_tokens.weight"] for x in (0, 3))
    torch.testing.assert_close(decayed[-1], (1 - 0.01 * 3) * kept[-1])


def test_a_decay_that_would_erase_the_embeddings_is_refused(corpus):
    args = train_args(corpus, "run", "optim.lr=0.01", "optim.embedding_decay=1000")
    assert "would erase the embeddings" in refused(*args)


def test_extending_a_run_to_many_more_epochs_gets_a_warning(corpus, monkeypatch):
    monkeypatch.setattr(lm_recipe, "MIN_REGULARIZED_TOKENS", 0)
    args = train_args(corpus, "run", "train.extend=true")
    train(corpus, "run", "train.steps=2")
    assert "memorise" not in command(*args, "train.steps=3").err
    extended = command(*args, "train.steps=100000", "train.stop_at=4")
    assert "train.extend keeps train.regularization=0, but" in extended.err


@pytest.mark.parametrize("base", ["base", "base/checkpoints/step-1"])
def test_a_continued_model_leaves_it_behind(corpus, base):
    train(corpus, "base", ON, "train.steps=1")
    for name, size in (("whole", 4), ("split", 1)):
        keys = ["train.steps=2", "train.batch_size=4", f"train.micro_batch_size={size}"]
        continued(base, corpus, name, *keys)
    assert losses(Path("split")) == pytest.approx(losses(Path("whole")), abs=1e-4)  # no dropout
    assert read_run_json(Path("whole"))["config"]["optim"]["embedding_decay"] == 0


@pytest.mark.integration
@pytest.mark.parametrize("key", ["tensor=2", *thorough("pipeline=2", "context=2", "shard=true")])
def test_it_resumes_on_other_ranks(corpus, key):
    train(corpus, "straight", ON, "train.steps=8")
    train(corpus, "resumed", ON, "train.steps=8", "train.stop_at=4")
    succeed("train", "resumed", "parallel.processes=2", f"parallel.{key}")
    # The ranks draw other dropout masks.
    assert losses(Path("resumed")) == pytest.approx(losses(Path("straight")), abs=0.25)


@pytest.mark.parametrize("key", ["objective=mlm", "model.family=llama", "model.init=normal"])
def test_another_kind_of_model_is_refused(corpus, key):
    assert "train.regularization needs" in refused(*train_args(corpus, "run", ON, key))
