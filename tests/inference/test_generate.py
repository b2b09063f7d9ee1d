"""Greedy decoding, sampling and beam search by causal language models."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import logits_process

import pretrainer
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.decode_state import DecodeState
from pretrainer.inference.generate import next_token_distribution

from support import FAMILIES, command, logits, random_model, refused, succeed

PROMPTS = ["The ferry", "No. 7: A heron counts", "My aunt paints the tide.", "O"]


@pytest.mark.integration
@pytest.mark.parametrize("beams", [1, 2, 5])
def test_a_batch_continues_as_transformers_continues_each_prompt(trained, beams):
    tokenizer = AutoTokenizer.from_pretrained(trained / "model")
    model, expected = AutoModelForCausalLM.from_pretrained(trained / "model"), []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt")
        search = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
        row = model.generate(**ids, max_new_tokens=14, do_sample=False, **search)[0]
        expected.append(
            tokenizer.decode(row[ids["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    actual = succeed("generate", trained, *PROMPTS, "--beams", beams, "--max-new-tokens", 14)
    assert actual["texts"] == expected and actual["text"] == expected[0] != ""


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in [*FAMILIES, "bloom"]],
        ("gpt2", {"positions": "relative", "residual_attention": True, "share_layers": True}),
        *[("plain", {"encoder": name, "positions": "learned"}) for name in ("lstm", "gatedcnn")],
    ],
)
@torch.no_grad()
def test_the_kv_cache_gives_the_logits_of_a_full_forward_pass(family, settings):
    model, rows = random_model(family, seq_len=12, **settings).eval(), [[3, 4, 5, 6, 7], [8]]
    decoder = DecodeState(model, rows, range(96), new_tokens=20)
    for token in range(10, 18):
        for row, cached in zip(rows, decoder.logits, strict=True):
            whole = logits(model, torch.tensor([row]))[0, -1]
            torch.testing.assert_close(cached, whole, rtol=1e-4, atol=1e-4)
        rows = [[*row, token] for row in reversed(rows)]
        decoder.append(torch.tensor([token, token]), parents=torch.tensor([1, 0]))
    newer_half = logits(model, torch.tensor([rows[0][-6:]]))[0, -1]  # the context was full
    torch.testing.assert_close(decoder.logits[0], newer_half, rtol=1e-4, atol=1e-4)


def test_temperature_top_k_and_top_p_match_transformers():
    scores = expected = 3 * torch.randn(8, 50, generator=torch.Generator().manual_seed(0))
    for warper in (
        logits_process.TemperatureLogitsWarper(1.7),
        logits_process.TopKLogitsWarper(20),
        logits_process.TopPLogitsWarper(0.8),
    ):
        expected = warper(None, expected)
    actual = next_token_distribution(
        scores, GenerationOptions(temperature=1.7, top_k=20, top_p=0.8)
    )
    torch.testing.assert_close(actual, expected.softmax(-1))


@pytest.mark.integration
def test_sampling_varies_and_is_reproducible_with_a_seed(trained):
    def sample(**options):
        return pretrainer.generate(trained, ["The ferry"] * 8, max_new_tokens=8, **options)["texts"]

    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1)
    assert len(Counter(sample(temperature=1, seed=1))) > 1
    assert sample(top_k=1) == sample(temperature=0) == sample()


@pytest.mark.integration
def test_empty_dashed_and_long_prompts_are_handled(trained):
    assert succeed("generate", trained, "")["text"].startswith("No")
    assert command("generate", trained, "--", "-x=1").out.startswith("-x=1")
    assert "longer than the model's context" in command("generate", trained, "tide " * 99).err
    assert "beams do not sample" in refused("generate", trained, "a", "--beams", 2, "--top-k", 3)
