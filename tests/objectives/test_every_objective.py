"""Tests that every registered objective must pass. A new objective is included automatically."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from pretrainer.data.schemas import schema_of
from pretrainer.data.store.token_shards import TokenStore
from pretrainer.models.build import build_initialized
from pretrainer.models.compose import compose
from pretrainer.nn.config import IGNORE, PREDICTIONS
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.config import OBJECTIVES, TASKS
from pretrainer.parallel.device import to_device

from every_run import SIMILAR_OBJECTIVES
from fitting import fit
from support import (
    TINY,
    command,
    corpus_for,
    losses,
    objective_on,
    randomized,
    refused,
    step_lines,
    succeed,
    tiny,
    train,
    train_args,
    training_curve,
    untimed,
    with_thorough,
)

CPU = torch.device("cpu")
# The fraction of targets that stays visible by design. Other objectives hide them all.
VISIBLE = dict.fromkeys(("mlm", "bert", "albert", "cls_mlm"), 0.1) | {"bart": 0.7}
DISTINCT = ["tokenizer.kind=space", "tokenizer.vocab_size=3000"]
# `tokenized` is sft without text, and tests/tasks has the same tests for the tasks. `distill` has
# the examples of `lm` and needs a teacher, so test_distill.py has its tests.
NAMES = [x for x in OBJECTIVES.names() if x not in ("tokenized", "distill", *TASKS)]
each_kind_of_head = pytest.mark.parametrize("name", with_thorough(NAMES, SIMILAR_OBJECTIVES))
# tests/objectives/test_media.py has the same tests for image and audio objectives.
on_text = pytest.mark.parametrize(
    "name", [x for x in NAMES if not schema_of(OBJECTIVES[x].layout).is_media]
)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def distinct_corpus(name, records=24):
    """Write a corpus in which no word occurs twice, and return each record's words."""
    numbers, rng, layout = itertools.count(), np.random.default_rng(0), OBJECTIVES[name].layout

    def sentence(longest=7):
        return " ".join(f"w{next(numbers)}" for _ in range(rng.integers(2, longest + 1)))

    if layout in ("pairs", "labelled"):
        texts = [f"{sentence(50 if n % 6 == 5 else 7)}\t{sentence()}" for n in range(records)]
        lines = texts
        if layout == "labelled":
            lines = [f"{n % 2}\t{text}" for n, text in enumerate(texts)]
        Path("distinct").write_text("\n".join(lines))
    elif layout in ("conversations", "preferences"):
        keys = ["chosen", "rejected"] if layout == "preferences" else ["completion"]
        rows = [
            {"prompt": sentence(50 if n % 6 == 5 else 7)} | {key: sentence() for key in keys}
            for n in range(records)
        ]
        texts = [" ".join(row.values()) for row in rows]
        Path("distinct").write_text("\n".join(map(json.dumps, rows)))
    else:
        texts = ["\n".join(sentence() for _ in range(2 + n % 9)) for n in range(records)]
        Path("distinct").write_text("\n\n".join(texts))
    return [set(text.split()) for text in texts]


def model_for(name, config, objective):
    arch = compose(config.model, objective.model_requirements(name), 2, 32)
    return randomized(build_initialized(arch, 0)).eval()


@pytest.mark.parametrize("group", ["requirements", "defaults"])
def test_no_base_class_hides_the_settings_of_an_unrelated_one(group):
    """A group is inherited whole, so of two mixins that set it, one would silently lose."""
    for name in OBJECTIVES.names():
        winner, *hidden = (base for base in OBJECTIVES[name].__mro__ if group in vars(base))
        assert all(issubclass(winner, base) for base in hidden), name


@pytest.mark.integration
@each_kind_of_head
def test_defaults_alone_train_validate_and_export(name):
    # These take many steps per record, or slow ones.
    records = {"bart": 40, "bert": 20, "t5": 20, "clip": 60, "s2t": 48, "vilt": 60}.get(name, 120)
    corpus, held_out = corpus_for(name, records), corpus_for(name, 21, seed=1)
    args = [f"objective={name}", f"data.train={corpus}", f"data.valid={held_out}"]
    result = succeed("train", *args, "out=run")
    assert result["valid"]["loss"] < losses(Path("run"))[0]
    assert any(key.startswith("acc") for key in result["valid"])
    scores = succeed("eval", "run", "--data", held_out)
    assert scores == pytest.approx(result["valid"], rel=1e-4)
    assert succeed("train", "run/config.yaml")["resumed_from"] == result["step"]
    assert "Example 3, from" in command("preview", *args).out


@pytest.mark.integration
@pytest.mark.parametrize("name", with_thorough(NAMES, set(NAMES) - {"lm", "bert", "t5", "clip"}))
def test_an_objective_overfits_a_tiny_batch(name, monkeypatch):
    example = BatchSampler.example
    monkeypatch.setattr(BatchSampler, "example", lambda self, position: example(self, position % 4))
    args = [f"objective={name}", "train.steps=150", "model.dropout=0"]
    if "label_smoothing" in OBJECTIVES[name].Options.model_fields:
        args.append("objective.label_smoothing=0")
    fit(corpus_for(name), "run", *args)
    lines = step_lines(Path("run"))
    assert lines[-1]["loss"] < 0.15 * lines[0]["loss"]
    assert min(value for key, value in lines[-1].items() if key.startswith("acc")) > 0.9


@pytest.mark.integration
def test_an_objective_resumes_bit_for_bit(name):
    corpus = corpus_for(name, 20)
    args = [f"objective={name}", "train.steps=14", "model.dropout=0.1"]
    straight = fit(corpus, "straight", *args)
    fit(corpus, "resumed", *args, "train.stop_at=5")
    resumed = fit(corpus, "resumed", *args)
    assert resumed.first_step == 6
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)
    assert training_curve(Path("resumed")) == training_curve(Path("straight"))


@pytest.mark.integration
@each_kind_of_head
def test_neither_accumulation_nor_two_sharded_ranks_change_anything(name):
    args = [f"objective={name}", "train.steps=5", "train.batch_size=8", "model.dropout=0"]
    # With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
    args += ["optim.name=adamw", "optim.eps=1e-5", "model.init=normal"]
    whole = train(corpus_for(name), "whole", *args)
    for out, more in {"split": [], "sharded": ["parallel={processes: 2, shard: true}"]}.items():
        result = train(corpus_for(name), out, *args, "train.micro_batch_size=3", *more)
        assert result["valid"] == pytest.approx(whole["valid"], rel=1e-4)
        for actual, expected in zip(step_lines(Path(out)), step_lines(Path("whole")), strict=True):
            assert untimed(actual) == pytest.approx(untimed(expected), rel=1e-4)


def test_padding_changes_nothing(name):
    config, objective, source = objective_on(corpus_for(name), *tiny(f"objective={name}"))
    model = model_for(name, config, objective)
    examples = [objective.example(source, n, np.random.default_rng(n)) for n in range(6)]

    def outcome(batches):
        model.zero_grad()
        counts = [objective.counts(batch) for batch in batches]
        counts = {key: sum(part[key] for part in counts) for key in counts[0]}
        parts = (to_device(batch, CPU) for batch in batches)
        sums = objective.step(model, parts, counts, torch.Tensor.backward)
        return counts, sums, {key: p.grad.clone() for key, p in model.named_parameters()}

    alone = outcome([objective.collate([example]) for example in examples])
    for fixed in (False, True):
        together = outcome([objective.collate(examples, fixed)])
        torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-4)


@pytest.mark.integration
def test_every_example_fits_the_fixed_shape_of_a_compiled_run(name):
    if schema_of(OBJECTIVES[name].layout).is_media:
        _, objective, source = objective_on(corpus_for(name), f"objective={name}", *TINY)
    else:
        distinct_corpus(name)
        _, objective, source = objective_on("distinct", f"objective={name}", *TINY, *DISTINCT)
    shapes = set()
    for seed, index in itertools.product(range(5), range(len(source))):
        example = objective.example(source, index, np.random.default_rng([seed, index]))
        batch = objective.collate([example], fixed=True)
        shapes.add(tuple((key, batch[key].shape) for key in sorted(example.keys() & batch)))
    assert len(shapes) == 1


@pytest.mark.integration
@on_text
@torch.no_grad()
def test_no_target_leaks_into_its_own_prediction(name, monkeypatch):
    """Changing a word of the corpus must not move the logits at the place where it is the label."""
    distinct_corpus(name)
    config, objective, source = objective_on("distinct", *tiny(f"objective={name}", *DISTINCT))
    model, read, moved = model_for(name, config, objective), TokenStore.read, []
    unknown_id = objective.tokenizer.unknown_id

    def predict(index, word=-1):
        monkeypatch.setattr(
            TokenStore, "read", lambda *x: np.where(read(*x) == word, unknown_id, read(*x))
        )
        example = objective.example(source, index, np.random.default_rng(index))
        return example, model(to_device(objective.collate([example]), CPU), returns="logits")

    predictions = [pair for head in objective.heads for pair in PREDICTIONS[head].items()]
    for index, (head, key) in itertools.product(range(len(source)), predictions):
        example, before = predict(index)
        if key == "class":  # the logits must not depend on the label
            other = objective.collate([{**example, "class": 1 - example["class"]}])
            assert torch.equal(model(to_device(other, CPU), returns="logits")[head], before[head])
            continue
        word_ids = set(example[key].tolist()) - {IGNORE, *objective.tokenizer.all_special_ids}
        for word in sorted(word_ids)[:: 1 + len(word_ids) // 5]:
            position = example[key].tolist().index(word)
            changed, after = predict(index, word)
            assert changed[key][position] == unknown_id
            moved.append(not torch.equal(before[head][0, position], after[head][0, position]))
    if any(key != "class" for _, key in predictions):
        assert np.mean(moved) == pytest.approx(
            VISIBLE.get(name, 0), abs=0.1 if name in VISIBLE else 0
        )


@pytest.mark.integration
@on_text
def test_every_record_is_used_or_counted(name):
    records = distinct_corpus(name)
    Path("held").write_text(re.sub(r"w(?=\d)", "v", Path("distinct").read_text()))
    args = [f"objective={name}", *DISTINCT, "data.valid=held", "train.steps=1"]
    args += ["data.long_records=truncate"]
    counted = train("distinct", "run", *args)
    _, objective, source = objective_on("distinct", *TINY, *args)

    def epoch(seed):
        rngs = ((n, np.random.default_rng([seed, n])) for n in range(len(source)))
        examples = (objective.example(source, n, rng) for n, rng in rngs)
        arrays = (x for example in examples for key, x in example.items() if key != "reference")
        ids = {number for x in arrays if np.ndim(x) for number in x.tolist() if number >= 0}
        return set(map(objective.tokenizer.id_to_token, ids))

    first, ever = epoch(0), set().union(*map(epoch, range(16)))
    assert sum(not record & first for record in records) == counted["skipped"]
    assert (
        sum(not record <= ever for record in records) == counted["skipped"] + counted["truncated"]
    )


@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_corpus_fails_at_once(name, content):
    Path("a.txt").write_text(content)
    assert refused(*train_args("a.txt", "run", f"objective={name}")).startswith("a.txt is empty")
    assert not Path("run").exists()
