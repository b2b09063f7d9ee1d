"""Tests adversarial training with FGM and PGD."""

from pathlib import Path

import pytest
import torch
import transformers

from support import (
    continue_args,
    continued,
    random_hf_model,
    refused,
    step_lines,
    succeed,
    train,
    untimed,
)

pytestmark = pytest.mark.integration

STEP = ["train.steps=1", "model.dropout=0"]


@pytest.mark.parametrize(("name", "rounds", "stride"), [("fgm", 1, 0.5), ("pgd", 3, 0.3)])
def test_the_gradient_is_the_sum_of_the_clean_and_the_last_perturbed_gradient(
    name, rounds, stride, corpus, tokenizer
):
    model = random_hf_model("gpt2", "base", tokenizer)
    keys = [*STEP, f"train.adversarial={name}", "train.adversarial.epsilon=0.5", "optim.lr=1e-12"]
    continued("base", corpus, "run", *keys, "data.isolate_documents=false")
    examples = succeed("preview", "run", "--count", 4)["examples"]
    inputs, labels = (torch.tensor([x[key] for x in examples]) for key in ("inputs", "labels"))

    def gradient():
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.mT, labels)
        return dict(
            zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True)
        )

    origins = {
        x.weight: x.weight.data.clone() for x in (model.transformer.wte, model.transformer.wpe)
    }
    clean = last = gradient()
    for _ in range(rounds):
        for weight, origin in origins.items():
            shift = weight.data + stride * last[weight] / last[weight].norm() - origin
            weight.data = origin + shift * min(1, 0.5 / shift.norm())
        last = gradient()
    norm = torch.cat([(clean[x] + last[x]).flatten() for x in clean]).norm().item()
    assert step_lines(Path("run"))[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    after = transformers.AutoModelForCausalLM.from_pretrained("run/model").transformer.wte.weight
    torch.testing.assert_close(after.data, origins[model.transformer.wte.weight])


@pytest.mark.parametrize(
    ("objective", "layout"), [("mlm", "shard: true"), ("lm", "shard: false"), ("lm", "pipeline: 2")]
)
def test_adversarial_training_is_unaffected_by_accumulation_and_parallelism(
    objective, layout, corpus
):
    keys = [f"objective={objective}", *STEP, "train.steps=3", "train.adversarial=pgd"]
    keys += ["optim.name=adamw", "model.init=normal", "model.tie_embeddings=true"]
    train(corpus, "whole", *keys)
    train(
        corpus, "split", *keys, "train.micro_batch_size=1", f"parallel={{processes: 2, {layout}}}"
    )
    for actual, expected in zip(step_lines(Path("split")), step_lines(Path("whole")), strict=True):
        assert untimed(actual) == pytest.approx(untimed(expected), rel=1e-3)


def test_frozen_embeddings_are_refused(trained, corpus):
    args = continue_args(trained, corpus, "run", "train.adversarial=fgm", "model.lora=2")
    assert "model.trainable=embeddings" in refused(*args)
