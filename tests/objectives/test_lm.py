"""Tests causal language modelling: packing, document isolation, mixtures and `preview`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from pretrainer.data.config import Corpus, DataConfig
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.train import train_tokenizer

from support import FAMILIES, TINY, command, logits, random_model, stories, succeed

CPU = torch.device("cpu")


@pytest.fixture(params=["bpe", "wordpiece"], ids=["bos is eos", "bos and eos"])
def vocabulary(request):
    return train_tokenizer(stories(40), request.param, 320)


def setup(documents, tokenizer, seq_len, isolate=False):
    Path("a.txt").write_text("\n".join(documents), encoding="utf-8")
    store = prepare_corpus(locate(Corpus(path="a.txt"), ""), Processor(tokenizer)).main
    data = DataConfig(isolate_documents=isolate)
    return LanguageModeling(LanguageModeling.Options(), Processor(tokenizer), seq_len, data), store


def wrapped(text, tokenizer):
    return [tokenizer.start_id, *tokenizer.encode(text), tokenizer.end_id]


@pytest.mark.parametrize("seq_len", [2, 7, 32, 100])
def test_windows_are_the_documents_end_to_end(vocabulary, seq_len):
    objective, store = setup(stories(12), vocabulary, seq_len)
    end = -1 if vocabulary.start_id == vocabulary.end_id else None  # one token serves as both
    stream = [token for text in stories(12) for token in wrapped(text, vocabulary)[:end]]
    source = objective.source(store)
    examples = [objective.example(source, index, None) for index in range(len(source))]
    size = len(source) * seq_len
    assert len(stream) <= size < len(stream) + seq_len
    assert np.concatenate([x["inputs"] for x in examples]).tolist() == (stream * 2)[:size]
    assert np.concatenate([x["labels"] for x in examples]).tolist() == (stream * 2)[1 : size + 1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_isolated_packing_equals_documents_one_by_one(vocabulary, family, attention):
    documents = [wrapped(text, vocabulary) for text in stories(5)]
    length = sum(len(ids) - (vocabulary.start_id == vocabulary.end_id) for ids in documents)
    objective, store = setup([*stories(5), "more " * 30], vocabulary, length, isolate=True)
    model = random_model(family, length, vocabulary.size)
    model.set_kernels(Kernels(attention=attention))
    batch = objective.collate([objective.example(objective.source(store), 0, None)])
    alone = sum(
        model({"inputs": torch.tensor([ids[:-1]]), "labels": torch.tensor([ids[1:]])})["lm"].loss
        for ids in documents
    )
    assert objective.counts(batch)["loss"] == sum(len(ids) - 1 for ids in documents)
    torch.testing.assert_close(objective.loss(model, to_device(batch, CPU))["loss"], alone)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_editing_one_document_leaves_the_next_unchanged(attention):
    model = random_model("llama", 130).requires_grad_(False)
    tokens = torch.randint(96, (1, 130), generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    tokens[1, :70] = 5
    documents = (torch.arange(130) >= 70).long().repeat(2, 1)
    plain = logits(model, tokens, documents=documents)
    model.set_kernels(Kernels(attention=attention))
    actual = logits(model, tokens, documents=documents)
    torch.testing.assert_close(actual[0, 70:], actual[1, 70:], rtol=0, atol=1e-6)
    torch.testing.assert_close(actual, plain, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(*logits(model, tokens)[:, 70:], atol=1e-3)


def test_padding_is_never_scored_and_every_real_eos_is(tokenizer):
    assert tokenizer.end_id == 0  # also the value that pads
    objective, store = setup(stories(8), tokenizer, 48)
    model, source = random_model("llama", 48, 320), objective.validation_source(store)
    examples = [objective.example(source, index, None) for index in range(len(source))]
    together = objective.collate(examples)
    assert objective.counts(together)["loss"] == store.tokens < together["labels"].size
    apart = sum(
        objective.loss(model, to_device(objective.collate([x]), CPU))["loss"] for x in examples
    )
    torch.testing.assert_close(objective.loss(model, to_device(together, CPU))["loss"], apart)
    packed = objective.source(store)
    labels = np.concatenate(
        [objective.example(packed, i, None)["labels"] for i in range(len(packed))]
    )
    assert IGNORE not in labels and (labels[: packed.positions] == 0).sum() == 8


def test_ranks_split_each_batch_without_overlap(tokenizer):
    objective, store = setup(stories(60), tokenizer, 16)
    source = objective.source(store)
    batches = BatchSampler(objective, [source], None, len(source), seed=3)

    def rows(*layout):
        return [tuple(row) for part in batches.load(1, 5, *layout) for row in part["inputs"]]

    everything = Counter(tuple(source[index].tokens[:-1]) for index in range(len(source)))
    assert Counter(rows(0, 2) + rows(1, 2)) == Counter(rows()) == everything


@pytest.mark.integration
def test_a_mixture_is_weighted_in_tokens():
    Path("long.txt").write_text("\n".join(["lengthy " * 300] * 40))
    Path("short.txt").write_text("\n".join(["brief"] * 900))
    mixture = "data.train=[{path: long.txt, weight: 7}, {path: short.txt, weight: 3}]"
    tokens = Counter()
    for example in succeed("preview", mixture, "data.seq_len=32", "--count", 100)["examples"]:
        assert ("lengthy" in example["text"]) == (example["source"] == "long.txt")
        tokens[example["source"]] += len(example["inputs"])
    assert tokens == {"long.txt": 70 * 32, "short.txt": 30 * 32}
    log = command("train", mixture, "out=run", *TINY, "train.steps=5").err
    assert "long.txt: 70.0% of the tokens" in log


@pytest.mark.integration
def test_preview_shows_the_batch_of_step_one(corpus, monkeypatch):
    args = [f"data.train={corpus}", *TINY, "data.isolate_documents=true", "train.steps=1"]
    args += ["tokenizer.kind=wordpiece"]
    examples = succeed("preview", *args, "--count", 4)["examples"]
    seen, loss = [], LanguageModeling.loss
    monkeypatch.setattr(LanguageModeling, "loss", lambda *x: seen.append(x[2]) or loss(*x))
    succeed("train", *args, "out=run", "validation.every=null")
    for name in ("inputs", "labels", "positions"):
        assert seen[0][name].tolist() == [example[name] for example in examples]
    assert "[SEP]⟧·⟦ [CLS]⟧|" in command("preview", *args, "--count", 4).out


def test_preview_keeps_characters_whole_and_text_as_text():
    Path("a.jsonl").write_text((json.dumps({"text": "𠊎 \x1b[2J [red] a|b"}) + "\n") * 40)
    Path("b.txt").write_text("Other text")
    shown = command(
        "preview", "data={train: a.jsonl, valid: b.txt}", "tokenizer.vocab_size=257"
    ).out
    assert "𠊎| |\\x1b|[|2|J| |[|r|e|d|]| |a|\\||b|⟦<\\|endoftext\\|>⟧|" in shown
