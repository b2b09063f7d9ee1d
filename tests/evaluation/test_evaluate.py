"""The validation loss, perplexity and bits per byte that `eval` reports."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import command, stories, succeed, train

pytestmark = pytest.mark.integration


def test_bits_per_byte_follow_their_definition(trained):
    documents = [*stories(9, seed=4), "夜市 " * 30]
    Path("held.txt").write_text("\n".join(documents), encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(trained / "model")
    model = AutoModelForCausalLM.from_pretrained(trained / "model")
    nats = hits = tokens = 0
    for text in documents:
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
        for inputs, labels in zip(ids[:-1].split(32), ids[1:].split(32), strict=True):
            logits = model(inputs[None]).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
            hits += (logits.argmax(-1) == labels).sum().item()
            tokens += len(labels)
    expected = {
        "loss": nats / tokens,
        "acc": hits / tokens,
        "perplexity": math.exp(nats / tokens),
        "bits_per_byte": nats / math.log(2) / sum(len(text.encode()) for text in documents),
        "tokens": tokens,
    }
    for name in (trained, trained / "model", trained / "checkpoints" / "step-150"):
        assert succeed("eval", name, "--data", "held.txt") == pytest.approx(expected, rel=1e-4)


def test_validation_during_training_matches_eval(corpus):
    Path("held.txt").write_text("\n".join(stories(9, seed=4)), encoding="cp1252")
    args = [
        "data.valid=[{path: held.txt, encoding: cp1252}]",
        "train.steps=9",
        "model.dropout=0.2",
    ]
    valid = train(corpus, "run", *args)["valid"]
    assert "read as cp1252" in command("eval", "run", "--data", "held.txt").err
    scored = succeed("eval", "run", "--data", "held.txt", "data.encoding=cp1252")
    assert scored == pytest.approx(valid, rel=1e-5)
