"""Shared test helpers: running the command, tiny training runs and small reference models."""

import io
import json
import os
import random
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pretrainer.cli.main import main
from pretrainer.data.schemas import schema_of
from pretrainer.models.build import build_initialized
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from pictures import media_corpus

FAMILIES = ["nanochat", "llama", "gpt2", "qwen3_moe"]
ENCODERS = ["modernbert", "bert", "roberta", "xlm-roberta", "albert"]
SEQ2SEQ = ["t5", "t5-v1_1", "bart", "pegasus"]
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


def thorough(*cases):
    """Mark further cases of a slow test, which run with `-m thorough`."""
    cases = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*case, marks=pytest.mark.thorough) for case in cases]


def with_thorough(cases, further):
    """Return all of `cases`, with those that are also in `further` marked as thorough."""
    return [thorough(case)[0] if case in further else case for case in cases]


def command(*args):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(arg) for arg in args])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*args):
    result = command(*args, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def refused(*args):
    """Return the one message of a command that must exit with 2 before its first step."""
    result = command(*args)
    assert result.status == 2, result.err
    assert result.out == "" and result.err.count("Error: ") == 1
    assert "step 1/" not in result.err
    return result.err.partition("Error: ")[2]


def with_few_open_files(limit, args, *_rank_args):
    """Permanently lower the limit on open files and run the command. Pass this to `run_ranks`."""
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return command(*args, "--json")


def spawn(*args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, args)], **pipes | options)


def tiny(*extra):
    """Return the overrides for a tiny run, followed by `extra`."""
    overrides = list(TINY)
    without_attention = r"objective=bilm|model\.encoder=(?!transformer|dual)"
    if any(re.match(without_attention, str(arg)) for arg in extra):
        overrides.append("model.heads=auto")
    if "objective=prefixlm" in extra:  # a quarter of its records are too long
        overrides.append("data.long_records=truncate")
    return [*overrides, *extra]


def train_args(corpus, out, *extra):
    return ["train", f"data.train={corpus}", f"out={out}", *tiny(*extra)]


def train(corpus, out, *extra):
    return succeed(*train_args(corpus, out, *extra))


def step_lines(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def untimed(line):
    """Return a line of metrics.jsonl without the speed and memory measurements."""
    measured = ("seconds", "tokens_per_second", "mfu", "peak_memory_bytes", "data_wait_seconds")
    return {key: value for key, value in line.items() if key not in measured}


def losses(run):
    return [line["loss"] for line in step_lines(run)]


def final_weights(run):
    return load_file(run / "model" / "model.safetensors")


def training_curve(run):
    columns = ("step", "loss", "lr", "tokens", "grad_norm")
    return [[line[key] for key in columns] for line in step_lines(run)]


def assert_same_run(run, reference):
    torch.testing.assert_close(final_weights(run), final_weights(reference), rtol=0, atol=0)
    assert training_curve(run) == training_curve(reference)


def stories(count, seed=0):
    """Return numbered documents from a small grammar."""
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


def corpus_for(objective, count=120, seed=0):
    """Write the stories in the layout that an objective reads, and return the file."""
    texts, layout = stories(count, seed), OBJECTIVES[objective].layout
    if schema_of(layout).is_media:
        return media_corpus(layout, count // 3, seed)
    if layout == "pairs":
        sentences = [text.split(". ")[1].partition(": ")[2] for text in texts]
        texts = [f"{text}\t{' '.join(reversed(text.split()))}" for text in sentences]
    elif layout in ("conversations", "preferences"):
        halves = [
            text.split(". ")[1].partition(": ")[2].rstrip(".").rsplit(" ", 2) for text in texts
        ]
        replies = [{"completion": f"{b} {c}"} for _, b, c in halves]
        if layout == "preferences":
            replies = [{"chosen": f"{b} {c}", "rejected": f"{c} {b}"} for _, b, c in halves]
        texts = [json.dumps({"prompt": x[0], **y}) for x, y in zip(halves, replies, strict=True)]
    elif layout == "labelled":
        texts = [f"{'wet' if 'tide' in x or 'harbour' in x else 'dry'}\t{x}" for x in texts]
    path = Path(f"{layout}-{seed}.{'jsonl' if texts[0][0] == '{' else 'txt'}")
    path.write_text("\n".join(texts) + "\n", encoding="utf-8")
    return path


def randomized(model):
    """Add noise to the weights, so that none is zero or one and each affects the output."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.weights().values():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def arch_of(family, layers, width, vocab_size, seq_len, /, targets=None, **settings):
    targets = targets or (("mlm",) if family in ENCODERS else ("lm",))
    labels = ("a", "b", "c") if "cls" in targets else ()
    requirements = ModelRequirements(
        "test", vocab_size, seq_len, targets, family in SEQ2SEQ, labels, dual_encoder=True
    )
    if settings.get("mask") == "causal_with_prefix":
        requirements = replace(requirements, mask="causal_with_prefix")
    return compose(ModelConfig.parse({"family": family} | settings), requirements, layers, width)


def random_model(family, seq_len=48, vocab_size=96, **settings):
    grouped = {"kv_heads": 2} if family in ("nanochat", "llama") else {}
    heads = {"heads": 4} if settings.get("encoder") in (None, "dual") else {}
    arch = arch_of(family, 2, 32, vocab_size, seq_len, **heads | grouped | settings)
    return randomized(build_initialized(arch, seed=0))


def logits(model, tokens, head=None, **more):
    return model({"inputs": tokens, **more}, returns="logits")[head or model.arch.head.kinds[0]]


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
    from huggingface_hub import model_info

    from pretrainer.core.hub import fetch_folder

    patterns = ["*.json", "*.txt", "*.model"]
    if weights:
        patterns.append("model.safetensors")
    try:
        model_info(name, timeout=20)
        return fetch_folder(name, patterns)
    except Exception as error:
        unavailable(f"needs {name} from the Hugging Face Hub: {error}")


def objective_on(corpus, *args):
    """Return the config, the objective and the training source of a run, without training."""
    config = load_config(None, [f"data.train={corpus}", "train.batch_size=1", *args])
    inputs = prepare_data(config)
    batches = inputs.batch_sampler(inputs.with_options(config))
    return config, batches.objective, batches.sources[0]


def examples_of(corpus, count, *args):
    """Return a run's first examples, and its tokenizer."""
    tokenizer = objective_on(corpus, *args)[1].tokenizer
    examples = succeed("preview", f"data.train={corpus}", *args, "--count", count)["examples"]
    return examples, tokenizer


def random_hf_model(model_type, folder, tokenizer=None, kind="CausalLM", **settings):
    """Save and return a small `transformers` model, with noise added to every weight."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": 64}
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {default.attribute_map.get(k, k): v for k, v in sizes.items() if hasattr(default, k)}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    sizes |= ids | {"vocab_size": tokenizer.size if tokenizer else 96}
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes | settings))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(Path(folder))
    return model.eval()


def continue_args(base, corpus, out, *extra):
    sizes = ["data.seq_len=32", "train.batch_size=4", "train.precision=fp32", "train.device=cpu"]
    return ["train", f"model.path={base}", f"data.train={corpus}", f"out={out}", *sizes, *extra]


def continued(*args):
    return succeed(*continue_args(*args))


def write_jsonl(name, records):
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    Path(name).write_text("".join(lines), encoding="utf-8")
    return name
