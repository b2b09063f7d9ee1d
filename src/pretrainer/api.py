"""The commands as functions. Each returns what its command prints with `--json`.

Imports are inside the functions, so that a mistake is reported before torch has loaded.
"""

import os
from collections.abc import Sequence
from typing import Any

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import new_folder, require_unused, user_path
from pretrainer.parallel.config import refuse_launcher
from pretrainer.training.config import ConfigSource, load_config

Name = str | os.PathLike[str]


def train(config: ConfigSource = None, *overrides: str) -> dict[str, Any]:
    """Prepare the data, train, validate and export. Calling it again resumes.

    `config` is a Config, a mapping, a YAML file or a recipe's name; `overrides` are `key=value`.
    """
    settings = load_config(config, overrides)
    if settings.out is None:
        raise UserError("out: this key is required. Name the run's folder, as in out=runs/first")
    refuse_launcher()
    from pretrainer.training.start import start

    return start(settings, settings.out)


def prepare(config: ConfigSource = None, *overrides: str) -> dict[str, Any]:
    """Train or load the tokenizer and tokenize the data, into the cache that `train` uses."""
    settings = load_config(config, overrides)
    from pretrainer.training.inputs import load_inputs

    return load_inputs(settings).summary()


def preview(config: ConfigSource = None, *overrides: str, count: int = 3) -> dict[str, Any]:
    """Return the first `count` examples of the run."""
    settings = load_config(config, overrides)
    from pretrainer.training import preview

    return preview.preview(settings, count)


def evaluate(
    model: Name,
    data: Name | Sequence[Name],
    *,
    seq_len: int | None = None,
    device: str = "auto",
    **reading: Any,
) -> dict[str, Any]:
    """Score a model on held-out text. `reading` takes the keys of `data`, such as `encoding`."""
    from pretrainer.data.config import DataConfig

    keys = {"valid": data, "seq_len": "auto" if seq_len is None else seq_len, **reading}
    config = DataConfig.parse(keys, "data.")
    from pretrainer.evaluation.evaluate import evaluate_model

    return evaluate_model(os.fspath(model), config, device)


def generate(
    model: Name, prompts: str | Sequence[str], *, device: str = "auto", **decoding: Any
) -> dict[str, Any]:
    """Continue one prompt or several. `texts` holds every continuation, and `text` the first.

    `decoding` takes max_new_tokens, temperature, top_k, top_p, beams, seed and batch_size.
    """
    from pretrainer.data.lines import find_damage
    from pretrainer.hf.locate import find_model
    from pretrainer.inference.config import Decoding

    options = Decoding.parse(decoding)
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts or any(map(find_damage, texts)):
        raise UserError("Give at least one prompt, as text in your terminal's encoding.")
    saved = find_model(os.fspath(model))
    tokenizer = saved.own_tokenizer()
    from pretrainer.hf.load import load_weights
    from pretrainer.inference.generate import continue_texts
    from pretrainer.parallel.device import pick_device

    loaded = load_weights(saved, pick_device(device, "device"))
    texts = continue_texts(loaded, tokenizer, texts, options)
    return {"text": texts[0], "texts": texts}


def export(run: Name, out: Name, *, dtype: str = "fp32") -> dict[str, Any]:
    """Write a run's newest weights, or any checkpoint, as a folder that `transformers` loads."""
    from pretrainer.hf.locate import find_model

    saved, folder = find_model(os.fspath(run)), user_path(out)
    require_unused(folder)
    from pretrainer.hf.export import export_model
    from pretrainer.hf.load import load_weights
    from pretrainer.parallel.device import DTYPES

    if dtype not in DTYPES:
        raise UserError(f"dtype: {dtype!r} is not a choice. {suggest(dtype, DTYPES)}")
    tokenizer = saved.own_tokenizer()
    difference = export_model(load_weights(saved), tokenizer, folder, saved.training, DTYPES[dtype])
    return {"path": str(folder), "step": saved.training.get("step"), "logit_difference": difference}


def train_tokenizer(
    data: Name | Sequence[Name],
    out: Name,
    *,
    kind: str = "bpe",
    vocab_size: int | str = "auto",
    **reading: Any,
) -> dict[str, Any]:
    """Train a tokenizer into the folder `out`. `reading` takes the keys of `data`."""
    from pretrainer.data.config import DataConfig
    from pretrainer.tokenization.config import TokenizerConfig

    config = TokenizerConfig.parse({"kind": kind, "vocab_size": vocab_size}, "tokenizer.")
    corpora = DataConfig.parse({"train": data, **reading}, "data.").corpora("train")
    from pretrainer.data.locate import locate
    from pretrainer.data.vocabulary import learn_tokenizer

    located = [locate(corpus, "data") for corpus in corpora]
    require_unused(folder := user_path(out))
    tokenizer = learn_tokenizer(located, config)
    with new_folder(folder) as temporary:
        tokenizer.save(temporary)
    return {"path": str(folder), "vocab_size": tokenizer.size}
