"""Trained models behave in llama.cpp, with its default options, as they do in `transformers`."""

import math
import subprocess
from pathlib import Path

import pytest
import torch
from gguf_support import EXACT, hf_logits, largest_difference, served_log_probs
from transformers import AutoModelForCausalLM, AutoTokenizer

import pretrainer

from llama_cpp_server import llama_server, program
from support import continued, hub_model, stories, train

pytestmark = pytest.mark.integration
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["No. 7: The ferry crosses the harbour. A heron", "No. 31: Old Tomás mends her"]


def assert_served_in_f16(folder, prompts):
    """Compare the ids, the ten likeliest tokens' log-probabilities, and the greedy text."""
    pretrainer.export(folder, "f16.gguf")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with llama_server("f16.gguf", "--ctx-size", 256) as server:
        for prompt in prompts:
            ids = tokenizer(prompt).input_ids
            assert server.tokenize(prompt, add_special=True) == ids
            logits, lengths = model(torch.tensor([ids])).logits[0], range(1, len(ids) + 1)
            assert largest_difference(server, ids, logits, lengths, count=10) < 0.02
            greedy = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)
            options = {"n_predict": 6, "temperature": 0, "return_tokens": True}
            served = server.post("/completion", prompt=prompt, **options)["tokens"]
            assert served == greedy[0, len(ids) :].tolist()


def test_the_default_model_has_its_probabilities_and_greedy_text_in_f16(trained):
    assert_served_in_f16(trained / "model", PROMPTS)


def test_the_default_model_keeps_its_perplexity_in_q8_0(trained):
    assert pretrainer.export(trained, "q8.gguf", quantize="q8_0")["notes"] == []
    tokenizer = AutoTokenizer.from_pretrained(trained / "model")
    model = AutoModelForCausalLM.from_pretrained(trained / "model")
    served, expected = [], []
    with llama_server("q8.gguf") as server:
        for text in stories(8, seed=1):
            ids = torch.tensor([tokenizer(text).input_ids[:30]])
            expected += [model(ids, labels=ids).loss.item()] * (ids.shape[1] - 1)
            for length in range(1, ids.shape[1]):
                tokens, log_probs = served_log_probs(
                    server, ids[0, :length].tolist(), len(tokenizer)
                )
                served.append(-log_probs[tokens.index(ids[0, length])].item())
    assert abs(math.exp((sum(served) - sum(expected)) / len(served)) - 1) < 0.01


@pytest.mark.thorough
def test_llama_quantize_makes_a_k_type_from_the_file(corpus):
    train(corpus, "run", "train.steps=60", "model.width=256", "model.heads=4")
    pretrainer.export("run", "f16.gguf")
    argv = [program("llama-quantize"), "f16.gguf", "k.gguf", "Q4_K_M", "1"]
    subprocess.run(argv, check=True, capture_output=True, timeout=120)
    assert Path("k.gguf").stat().st_size < 0.4 * Path("f16.gguf").stat().st_size
    ids = AutoTokenizer.from_pretrained("run/model")(PROMPTS[0]).input_ids
    with llama_server("k.gguf") as server:
        assert largest_difference(server, ids, hf_logits("run/model", ids), [len(ids)], 3) < 0.3


@pytest.mark.thorough
def test_a_lora_run_is_served_with_its_adapters(trained, corpus):
    continued(trained, corpus, "lora", "model.lora=4", "train.steps=30", "optim.lr=0.01")
    assert_served_in_f16("lora/model", PROMPTS)


@pytest.mark.thorough
def test_a_published_model_has_its_probabilities_and_greedy_text_in_f16():
    assert_served_in_f16(hub_model(SMOLLM), ["The capital of France is", "def add(a, b):\n"])


@pytest.mark.thorough
def test_the_published_gpt2_has_its_probabilities_in_f32():
    """In f16, rounding alone moves its log-probabilities by up to 0.04."""
    folder = hub_model("openai-community/gpt2")
    pretrainer.export(folder, "f32.gguf", quantize="f32")
    ids = AutoTokenizer.from_pretrained(folder)("def add(a, b):\n").input_ids
    with llama_server("f32.gguf", *EXACT) as server:
        lengths = range(1, len(ids) + 1)
        assert largest_difference(server, ids, hf_logits(folder, ids), lengths, 10) < 0.005
