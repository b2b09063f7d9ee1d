"""Generation by encoder-decoders and prefix models."""

import re

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from pretrainer.inference.decode_state import DecodeState, encode_sources

from support import (
    SEQ2SEQ,
    command,
    corpus_for,
    hub_model,
    logits,
    random_model,
    refused,
    succeed,
    thorough,
    train,
)

PROMPTS = ["The ferry counts nine stones", "A heron", "The night clerk mends the long road"]


def generate_with_transformers(folder, prompts, beams, new_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    search = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    rows = [
        model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=new_tokens, **search)[
            0
        ]
        for text in prompts
    ]
    return [tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]


@pytest.mark.integration
@pytest.mark.parametrize("family", ["t5", "bart", *thorough("t5-v1_1", "pegasus")])
def test_a_batch_is_translated_as_transformers_translates_each_prompt(family):
    train(corpus_for("mt"), "run", "objective=mt", f"model.family={family}", "train.steps=60")
    for beams in (1, 3):
        actual = succeed("generate", "run", *PROMPTS, "--beams", beams, "--max-new-tokens", 20)
        assert actual["texts"] == generate_with_transformers("run/model", PROMPTS, beams, 20)
        assert any(actual["texts"])


@pytest.mark.integration
@pytest.mark.parametrize("beams", thorough(4, 1))
def test_real_t5_translates(beams):
    name, prompts = "google-t5/t5-small", [f"translate English to German: {x}." for x in PROMPTS]
    expected = generate_with_transformers(hub_model(name), prompts, beams, 24)
    assert (
        succeed("generate", name, *prompts, "--beams", beams, "--max-new-tokens", 24)["texts"]
        == expected
    )


@pytest.mark.integration
def test_real_t5_fills_its_sentinels():
    folder = hub_model("google-t5/t5-small")
    prompt = "The <extra_id_0> walks in <extra_id_1> park"
    text = succeed("generate", folder, prompt, "--max-new-tokens", 8)["text"]
    (expected,) = generate_with_transformers(folder, [prompt], 1, 8)
    assert (
        text.startswith("<extra_id_0>")
        and re.sub(r"<extra_id_\d+>", "", text).split() == expected.split()
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in SEQ2SEQ],
        ("bart", {"encoder": "bilstm"}),
        ("nanochat", {"mask": "causal_with_prefix", "segments": 2}),
        ("bloom", {"mask": "causal_with_prefix"}),
    ],
)
@torch.no_grad()
def test_the_kv_cache_gives_the_logits_of_a_full_forward_pass(family, settings):
    model = random_model(family, **settings).eval()
    sources, generated = [[3, 4, 5, 6, 7], [3, 4, 5, 6, 7], [8, 9]], [[], [], []]
    if model.arch.decoder_layers:
        decoder = DecodeState(
            model, [[1]] * 3, range(96), 20, source=encode_sources(model, sources)
        )
    else:
        decoder = DecodeState(model, sources, range(96), 20, answers=True)
    for token in range(10, 25, 3):
        for source, row, cached in zip(sources, generated, decoder.logits, strict=True):
            if model.arch.decoder_layers:
                whole = logits(
                    model, torch.tensor([source]), decoder_inputs=torch.tensor([[1, *row]])
                )
            else:
                segments = torch.tensor([[0] * len(source) + [1] * len(row)])
                whole = logits(model, torch.tensor([source + row]), segments=segments)
            torch.testing.assert_close(cached, whole[0, -1], rtol=2e-4, atol=2e-4)
        generated = [[*generated[parent], token + n] for n, parent in enumerate([1, 0, 2])]
        decoder.append(token + torch.arange(3), parents=torch.tensor([1, 0, 2]))


@pytest.mark.integration
def test_a_prefix_model_answers_without_repeating_the_prompt():
    args = ["objective=prefixlm", "train.steps=300", "train.batch_size=8", "data.seq_len=64"]
    train(corpus_for("prefixlm", 600), "run", *args)
    for beams in (1, 3):
        shown = command("generate", "run", PROMPTS[0], "--beams", beams).out
        assert shown == "stones nine counts ferry The\n"
    assert "Use another model, or `pretrainer generate`" in refused("fill-mask", "run", "[MASK]")
