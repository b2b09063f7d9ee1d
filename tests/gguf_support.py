"""Compares a GGUF file's probabilities in llama.cpp with those of a reference model."""

import gguf
import torch

# These keep llama.cpp's attention in fp32, so that a wrong layout cannot hide in rounding errors.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def served_log_probs(server, ids, count):
    """Return the `count` likeliest next tokens, and their log-probabilities before any sampling."""
    # The server fails if its reply is a part of a UTF-8 character, so make it say a letter.
    letter = server.tokenize("e")[-1]
    options = {"n_predict": 1, "n_probs": count, "temperature": 0, "cache_prompt": False}
    reply = server.post("/completion", prompt=ids, logit_bias=[[letter, 1000]], **options)
    top = reply["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == count
    return [entry["id"] for entry in top], torch.tensor([entry["logprob"] for entry in top])


def largest_difference(server, ids, logits, lengths, count=20):
    """Compare the server with `logits`, which are for `ids`, after prefixes of some `lengths`."""
    expected, differences = logits.detach().float().log_softmax(-1), []
    for length in lengths:
        tokens, served = served_log_probs(server, ids[:length], count)
        differences.append((served - expected[length - 1, tokens]).abs().max())
        differences.append((served - expected[length - 1].topk(count).values).abs().max())
    return float(torch.stack(differences).max())


def hf_logits(folder, ids):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def read_tensors(path):
    """Return a file's tensors in fp32, by name."""
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }
