"""What the tests share: the command, tiny runs, and small reference models."""

import io
import json
import os
import random
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pretrainer.cli.main import main
from pretrainer.models.config import ModelConfig
from pretrainer.models.model import Model

FAMILIES = ["nanochat", "llama", "gpt2"]
COMMAND = [sys.executable, "-m", "pretrainer"]
TINY = [
    *("tokenizer.vocab_size=320", "data.seq_len=32", "train.batch_size=4", "train.precision=fp32"),
    *("model.layers=2", "model.width=32", "model.heads=2", "train.device=cpu"),
]


@dataclass
class Result:
    status: int
    out: str
    err: str


def command(*words):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    result = command(*words, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def refused(*words):
    """Return the one message of a command that must exit with 2 before its first step."""
    result = command(*words)
    assert result.status == 2, result.err
    assert result.out == "" and result.err.count("Error: ") == 1
    assert "step 1/" not in result.err
    return result.err.partition("Error: ")[2]


def spawn(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, words)], **pipes | options)


def train_words(corpus, out, *extra):
    return ["train", f"data.train={corpus}", f"out={out}", *TINY, *extra]


def train(corpus, out, *extra):
    return succeed(*train_words(corpus, out, *extra))


def step_lines(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def losses(run):
    return [line["loss"] for line in step_lines(run)]


def final_weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_run(run, reference):
    torch.testing.assert_close(final_weights(run), final_weights(reference), rtol=0, atol=0)
    columns = ("step", "loss", "lr", "tokens", "grad_norm")
    ours, theirs = ([[x[key] for key in columns] for x in step_lines(r)] for r in (run, reference))
    assert ours == theirs


def stories(count, seed=0):
    """Documents from a small grammar, each with a marker of its own."""
    rng = random.Random(seed)
    who = ["The ferry", "A heron", "My aunt", "The night clerk", "Every lantern", "Old Tomás"]
    does = ["crosses", "counts", "forgets", "paints", "follows", "mends"]
    what = ["the harbour", "nine stones", "a blue kite", "the long road", "her maps", "the tide"]

    def sentence():
        return f"{rng.choice(who)} {rng.choice(does)} {rng.choice(what)}."

    return [
        f"No. {number}: " + " ".join(sentence() for _ in range(rng.randint(1, 6)))
        for number in range(count)
    ]


def random_model(family, seq_len=48, vocab_size=96, **settings):
    """A small model with no zero or unit weights, so that every one of them matters."""
    grouped = {} if family == "gpt2" else {"kv_heads": 2}
    config = ModelConfig.parse({"family": family, "heads": 4} | grouped | settings)
    model = Model.initialized(config.architecture(family, 2, 32, vocab_size, seq_len), seed=0)
    generator = torch.Generator().manual_seed(1)
    for weight in model.weights().values():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def unavailable(reason):
    """Skip a test whose data or network is missing. CI has both, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(name):
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        unavailable(f"needs ../shared/{name}")
    return path


def hub_model(name, weights=True):
    from huggingface_hub import model_info, snapshot_download

    patterns = ["*.json", "*.txt", "*.model"] + ["model.safetensors"] * weights
    try:
        model_info(name, timeout=20)
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        unavailable(f"needs {name} from the Hugging Face Hub: {type(error).__name__}")
