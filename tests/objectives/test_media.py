"""Tests that are specific to the image and audio objectives."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import CLIPModel

from pretrainer.core.errors import PretrainerError
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights
from pretrainer.models.build import build_initialized
from pretrainer.models.compose import compose
from pretrainer.nn.config import IGNORE
from pretrainer.nn.contrastive_loss import retrieval_sums
from pretrainer.objectives.beit import block_mask
from pretrainer.parallel.device import to_device
from pretrainer.training.checkpointer import open_shards
from pretrainer.training.dataloader import Loader

from support import (
    assert_same_run,
    corpus_for,
    objective_on,
    randomized,
    refused,
    spawn,
    succeed,
    tiny,
    train,
    train_args,
)

CPU = torch.device("cpu")


def prepared(name, *args):
    """Return an objective, its source, some examples and a model in which every weight matters."""
    config, objective, source = objective_on(corpus_for(name), *tiny(f"objective={name}", *args))
    examples = [objective.example(source, n, np.random.default_rng(n)) for n in range(len(source))]
    model = randomized(
        build_initialized(compose(config.model, objective.model_requirements(name), 2, 32), 0)
    )
    return objective, source, examples, model


def gradients(objective, model, parts):
    model.zero_grad()
    batches = [to_device(objective.collate(part), CPU) for part in parts]
    sums = objective.step(model, batches, {"loss": sum(map(len, parts))}, torch.Tensor.backward)
    return sums["loss"], {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.integration
def test_clip_in_micro_batches_matches_transformers_on_the_whole_batch():
    train(corpus_for("clip"), "run", "objective=clip", "train.steps=8")
    objective, _, examples, _ = prepared("clip")
    loss, actual = gradients(
        objective, load_weights(find_model("run")), [examples[:5], examples[5:8]]
    )
    hf_model, batch = (
        CLIPModel.from_pretrained("run/model"),
        to_device(objective.collate(examples[:8]), CPU),
    )
    pixels = (batch["pixels"] * batch["pixels.scale"] + batch["pixels.shift"]).movedim(-1, 1)
    (expected := hf_model(batch["inputs"], pixels, return_loss=True).loss).backward()
    torch.testing.assert_close(loss / 8, expected)
    patches = hf_model.vision_model.embeddings.patch_embedding
    for name, weight in {
        "heads.clr.logit_scale": hf_model.logit_scale,
        "embedding.tokens.weight": hf_model.text_model.embeddings.token_embedding.weight,
        "second.embedding.patches.projection.weight": patches.weight,
    }.items():
        torch.testing.assert_close(
            actual[name], weight.grad.view_as(actual[name]), rtol=1e-3, atol=1e-6
        )


def test_clips_two_forward_passes_use_the_same_dropout():
    objective, _, examples, model = prepared("clip", "model.dropout=0.3")
    parts = [examples[:3], examples[3:6], examples[6:8]]
    torch.manual_seed(0)
    _, actual = gradients(objective, model, parts)
    torch.manual_seed(0)
    model.zero_grad()
    outputs = [model(to_device(objective.collate(part), CPU))["clr"] for part in parts]
    texts, images = torch.cat([vectors for vectors, _ in outputs]).unbind(1)
    logits = outputs[0][1] * texts @ images.T
    (-(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.integration
def test_clip_gradients_on_two_ranks_match_one_process():
    """After one step, Adam's first moment is a tenth of the gradient. One rank idles in a pass."""
    train(corpus_for("clip"), "base", "objective=clip", "train.steps=5", "model.init=normal")
    args = [
        "objective=clip",
        "model.path=base",
        "train.steps=9",
        "optim.clip=null",
        "optim.warmup=0",
    ]
    args += ["train.batch_size=7", "tokenizer.vocab_size=auto"]
    train(corpus_for("clip"), "first", *args, "train.stop_at=1")
    moments = {}
    for name, layout in {
        "one": "{}",
        "two": "{processes: 2}",
        "sharded": "{processes: 2, shard: true}",
    }.items():
        shutil.copytree("first", name)
        more = [] if name == "one" else [f"parallel={layout}", "train.micro_batch_size=3"]
        train(corpus_for("clip"), name, *args, "train.stop_at=2", *more)
        slots = open_shards(Path(name, "checkpoints/step-2"), "optimizer")
        moments[name] = {key: slots[key] for key in slots if key.endswith("exp_avg")}
    for name in ("two", "sharded"):
        torch.testing.assert_close(moments[name], moments["one"], rtol=1e-3, atol=1e-6)


@pytest.mark.integration
def test_clips_scale_starts_at_14_and_cannot_pass_100():
    train(corpus_for("clip"), "run", "objective=clip", "train.steps=1", "optim.lr=1e-9")
    scale = load_file("run/model/model.safetensors")["logit_scale"].exp()
    assert scale.item() == pytest.approx(1 / 0.07)
    objective, _, examples, model = prepared("clip")
    losses = []
    for value in (100.0, 300.0):
        model.heads["clr"].logit_scale.data.fill_(np.log(value))
        losses.append(gradients(objective, model, [examples[:6]])[0].item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_perfect_clip_finds_images_that_have_several_texts():
    images = torch.arange(12) // 3
    vectors = torch.eye(4)[images][:, None].expand(-1, 2, -1)
    marks = torch.stack([torch.arange(12), images], 1)[..., None]
    sums = retrieval_sums(vectors, torch.tensor(10.0), marks)
    assert (sums["acc"], sums["acc_image_to_text"], sums["candidates"]) == (12, 12, 4 * 12)
    assert retrieval_sums(0 * vectors, torch.tensor(10.0), marks)["acc"] == 0


def test_block_masks_have_the_right_size_and_are_contiguous():
    masks = [
        block_mask((14, 14), 78, 16, np.random.default_rng(n)).reshape(14, 14) for n in range(200)
    ]
    assert {mask.sum() for mask in masks} == {78} and np.any(masks, 0).all()
    beside = np.mean([(mask[1:] & mask[:-1]).sum() / mask[1:].sum() for mask in masks])
    assert beside > 0.7  # 0.4 if patches were chosen singly


@torch.no_grad()
def test_beit_sees_nothing_of_a_masked_patch_and_predicts_its_vq_token():
    objective, source, examples, model = prepared("beit")
    example, vq_tokens = examples[0], source.dataset.features[source[0][0]]
    masked = example["inputs"][1:] > 0
    assert (
        example["labels"][1:] == np.where(masked, vq_tokens, IGNORE)
    ).all() and masked.sum() == 6
    greyed = example | {"pixels": objective.display_images(example)["masked"]}
    inverted = example | {"pixels": 255 - example["pixels"]}
    logits = model(
        to_device(objective.collate([example, greyed, inverted]), CPU), returns="logits"
    )["mlm"]
    torch.testing.assert_close(logits[0], logits[1])
    assert not torch.allclose(logits[0], logits[2], atol=1e-2)


def test_vilt_scores_words_only_beside_their_own_image():
    objective, source, examples, _ = prepared("vilt", "objective.crop=1")
    for index, example in enumerate(examples):
        own_pixels = objective.pixels(source, source[index][0], None)
        assert np.array_equal(own_pixels, example["pixels"]) == example["class"]
        assert (example["labels"] != IGNORE).any() == example["class"]
    assert 0.3 < np.mean([example["class"] for example in examples]) < 0.7
    held_out, rng = objective.validation_source(source.dataset), np.random.default_rng(0)
    some = [objective.example(held_out, n, rng)["class"] for n in range(0, len(held_out), 2)]
    assert np.mean(some) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", ["dalle", "s2t"])
@torch.no_grad()
def test_generated_tokens_are_hidden_from_earlier_positions(name):
    objective, _, examples, model = prepared(name)
    key = "decoder_inputs" if name == "s2t" else "inputs"
    for example in examples[:8]:
        position = np.flatnonzero(example["labels"] != IGNORE)[1]
        assert example["labels"][position] == example[key][position + 1]
        (changed := example[key].copy())[position + 1 :] = 5
        batch = objective.collate([example, example | {key: changed}])
        before, after = model.eval()(to_device(batch, CPU), returns="logits")["lm"]
        torch.testing.assert_close(before[: position + 1], after[: position + 1])
        assert not torch.allclose(before[position + 1], after[position + 1])


@pytest.mark.parametrize(
    ("name", "key"), [("vit", "pixels"), ("clip", "pixels"), ("s2t", "frames")]
)
def test_only_training_examples_are_augmented(name, key):
    objective, source, _, _ = prepared(name)
    for rows, same in ((source, False), (objective.validation_source(source.dataset), True)):
        first, second = (objective.example(rows, 0, np.random.default_rng(n))[key] for n in (1, 2))
        assert np.array_equal(first, second) == same


@pytest.mark.integration
def test_workers_change_nothing_and_do_not_outlive_a_killed_run():
    corpus, args = corpus_for("vit"), ["objective={name: vit, flip: true}", "train.steps=12"]
    for workers in (0, 3):
        train(corpus, f"run-{workers}", *args, f"data.workers={workers}")
    assert_same_run(Path("run-3"), Path("run-0"))
    process = spawn(*train_args(corpus, "killed", *args, "train.steps=1M", "data.workers=2"))
    while "step 1/" not in (line := process.stderr.readline()):
        assert line
    process.send_signal(signal.SIGKILL)
    process.communicate(timeout=30)  # waits for every process that holds the pipes
    assert train(corpus, "killed", *args)["finished"]


@pytest.mark.integration
def test_workers_ignore_sigterm_and_a_killed_worker_ends_the_run():
    loader = Loader(lambda step: [{"": np.full(2**18, step)}])
    with pytest.raises(PretrainerError, match="has died"), loader.ahead(2, 1000):
        for step in range(1, 1001):
            assert loader(step)[0][""][0] == step
            workers = [child.pid for child in multiprocessing.active_children()]
            if step == 20:
                subprocess.run(["sh", "-c", f"kill {workers[0]} {workers[1]}"], check=True)
            if step == 40:
                os.kill(workers[0], signal.SIGKILL)
    assert step > 40


@pytest.mark.integration
def test_a_worker_that_dies_in_mid_message_ends_the_run_and_its_errors_arrive_whole():
    def half(pipe, message):
        os.write(pipe.fileno(), message[: len(message) // 2])
        os._exit(1)

    def load(step):
        if step == 1:
            raise PretrainerError("a.png: damaged")
        Connection._send = half  # in the worker alone
        return [{"": np.zeros(9)}]

    with (loader := Loader(load)).ahead(1, 2):
        for step, message in ((1, "a.png: damaged"), (2, "has died")):
            with pytest.raises(PretrainerError, match=re.escape(message)):
                loader(step)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("vit", "image.size=18", "does not divide into patches of 4"),
        ("vit", "image_tokenizer.steps=9", "no use for this section"),
        ("s2t", "image.size=32", "no use for this section"),
        ("s2t", "data.max_seconds=0.2", "over 0.2 seconds long"),
        ("vit", "model.family=clip", "Use vit"),
        ("vit", "model.family=gemma2", "Use vit"),
        ("lm", "model.family=vit", "cannot read text"),
        ("vit", "model.encoder=lstm", "need a plain transformer"),
        ("clip", "train.batch_size=1", "none to contrast with"),
        ("beit", "image_tokenizer.path=none.ckpt", "does not exist"),
    ],
)
def test_keys_that_cannot_apply_are_refused(name, args, message):
    assert message in refused(*train_args(corpus_for(name), "run", f"objective={name}", args))


@pytest.mark.parametrize("name", ["vit", "beit", "clip", "vilt", "dalle", "s2t"])
def test_a_run_can_be_planned(name):
    plan = succeed("plan", f"objective={name}", "model.size=124m", "train.steps=1000")
    assert 8e7 < plan["parameters"] < 2.6e8
