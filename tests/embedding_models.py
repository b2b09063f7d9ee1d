"""Tiny embedding models, and the real sentence-transformers to compare their vectors with."""

import json
from pathlib import Path

import numpy as np
import torch

from pretrainer.tokenization.pipelines import without_prefix_space
from pretrainer.tokenization.train import train_tokenizer

from support import random_hf_model, stories, succeed, write_jsonl

TEXTS = [
    "The ferry crosses the harbour.",
    "A heron",
    "  Old Tomás MENDS her maps. \n",
    "滷肉飯 costs 35 😀",
    " ".join(stories(12)),  # longer than any of the models' contexts
]


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def assert_same_vectors(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def saved_by_the_library(base, out, *modules, pooling="mean", length=24, **options):
    """Have sentence-transformers save `base` with a pooling and further `modules`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    body = Transformer(str(base), max_seq_length=length)
    head = Pooling(body.get_embedding_dimension(), pooling)
    model = SentenceTransformer(modules=[body, head, *modules], device="cpu", **options)
    model.save(str(out), create_model_card=False)
    return Path(out)


def noisy_base(model_type, folder, kind="bpe", **settings):
    """Save a random `transformers` model with a new tokenizer of this `kind`."""
    is_causal = "bert" not in model_type
    roles = ["eos"] if is_causal else ["cls", "sep", "pad", "mask", "unk"]
    tokenizer = train_tokenizer(stories(120), kind, 320, roles, pipeline=without_prefix_space())
    if not is_causal:
        settings["pad_token_id"] = tokenizer.special_ids["pad"]
    with torch.random.fork_rng():
        head = "CausalLM" if is_causal else "MaskedLM"
        random_hf_model(model_type, folder, tokenizer, head, **settings)
    return Path(folder)


def finetuned(task, base, out, *keys):
    """Train an embedding model for two steps, on texts of at most 20 tokens."""
    names = ("text_a", "text_b") if task == "simcse" else ("query", "passage")
    pairs = zip(stories(24), stories(24, seed=1), strict=True)
    data = write_jsonl(f"{out}.jsonl", [dict(zip(names, x, strict=True)) for x in pairs])
    sizes = ["data.seq_len=20", "train.steps=2", "train.batch_size=4", "optim.lr=0.01"]
    files = [f"model.path={base}", f"data.train={data}", f"out={out}"]
    succeed("finetune", task, *files, *sizes, "train.precision=fp32", "train.device=cpu", *keys)
    return Path(out)
