"""The commands as functions. Each returns what its command prints with `--json`.

Imports are inside the functions, so that a mistake is reported before torch has loaded.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import new_folder, require_unused, user_path

if TYPE_CHECKING:
    from pretrainer.hf.locate import Saved
    from pretrainer.models.model import Model
    from pretrainer.tokenization.tokenizer import Tokenizer
    from pretrainer.training.config import Config, ConfigSource

Name = str | os.PathLike[str]
USES = {"lm": "generate", "mlm": "fill-mask"}  # the command for each head


def _settings(config: "ConfigSource", overrides: Sequence[str]) -> "Config":
    from pretrainer.training.config import load_config

    return load_config(config, overrides)


def train(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Prepare the data, train, validate and export. Calling it again resumes.

    `config` is a Config, a mapping, a YAML file or a recipe's name; `overrides` are `key=value`.
    Under a launcher, every rank makes this call.
    """
    from pretrainer.parallel.launchers import told_once

    with told_once():
        settings = _settings(config, overrides)
        if settings.out is None:
            raise UserError(
                "out: this key is required. Name the run's folder, as in out=runs/first"
            )
    from pretrainer.training.launch import launch

    return launch(settings)


def plan(config: "ConfigSource" = None, *overrides: str, **cluster: Any) -> dict[str, Any]:
    """Forecast a run's size, memory and time, without reading its data or allocating its model.

    `cluster` takes devices, gpu, per_node, memory (GB) and teraflops.
    """
    from pretrainer.training.clusters import Cluster
    from pretrainer.training.config import load_config

    settings, machines = load_config(config, overrides, data=False), Cluster.parse(cluster)
    from pretrainer.training.forecast import forecast

    return forecast(settings, machines)


def prepare(config: "ConfigSource" = None, *overrides: str) -> dict[str, Any]:
    """Train or load the tokenizer and tokenize the data, into the cache that `train` uses."""
    settings = _settings(config, overrides)
    from pretrainer.training.inputs import load_inputs

    inputs = load_inputs(settings)
    inputs.with_options(settings)  # which checks what no length can mend
    return inputs.summary()


def preview(config: "ConfigSource" = None, *overrides: str, count: int = 3) -> dict[str, Any]:
    """Return the first `count` examples of the run."""
    settings = _settings(config, overrides)
    from pretrainer.training import preview

    return preview.preview(settings, count)


def evaluate(
    model: Name,
    data: Name | Sequence[Name],
    *,
    seq_len: int | None = None,
    objective: str | Mapping[str, Any] | None = None,
    device: str = "auto",
    **reading: Any,
) -> dict[str, Any]:
    """Score a model on held-out data, by its own objective unless another is given.

    `reading` takes the keys of `data`, such as `encoding`.
    """
    from pretrainer.data.config import DataConfig

    keys = {"valid": data, "seq_len": "auto" if seq_len is None else seq_len, **reading}
    config = DataConfig.parse(keys, "data.")
    from pretrainer.evaluation.evaluate import evaluate_model

    given = {"name": objective} if isinstance(objective, str) else objective or {}
    return evaluate_model(os.fspath(model), config, given, device)


def _texts(given: str | Sequence[str]) -> list[str]:
    from pretrainer.data.lines import find_damage

    texts = [given] if isinstance(given, str) else list(given)
    if not texts or any(map(find_damage, texts)):
        raise UserError("Give at least one text, in your terminal's encoding.")
    return texts


def _load(name: Name, head: str | None, device: str) -> tuple["Saved", "Tokenizer", "Model"]:
    from pretrainer.hf.locate import find_model

    saved = find_model(os.fspath(name))
    if head and head not in saved.shape.targets:
        others = [USES[other] for other in saved.shape.targets if other in USES]
        raise UserError(
            f"{saved.name} has no {head} head, which `{USES[head]}` needs. "
            f"Use another model, or `pretrainer {[*others, 'embed'][0]}`."
        )
    tokenizer = saved.own_tokenizer()
    from pretrainer.hf.load import load_weights
    from pretrainer.parallel.device import pick_device

    return saved, tokenizer, load_weights(saved, pick_device(device, "device"))


def generate(
    model: Name, prompts: str | Sequence[str], *, device: str = "auto", **decoding: Any
) -> dict[str, Any]:
    """Continue, translate or answer each prompt. `texts` holds the results, and `text` the first.

    `decoding` takes max_new_tokens, temperature, top_k, top_p, beams, seed and batch_size.
    """
    from pretrainer.inference.config import Decoding

    options, texts = Decoding.parse(decoding), _texts(prompts)
    saved, tokenizer, loaded = _load(model, "lm", device)
    from pretrainer.inference.generate import continue_texts
    from pretrainer.inference.prompts import answers

    answering = answers(saved.shape, saved.training)
    texts = continue_texts(loaded, tokenizer, texts, options, answering)
    return {"text": texts[0], "texts": texts, "continues": not answering}


def fill_mask(
    model: Name, texts: str | Sequence[str], *, top_k: int = 5, device: str = "auto"
) -> dict[str, Any]:
    """Guess the token behind each `[MASK]`. `masks[text][mask]` lists the `top_k` guesses."""
    from pretrainer.inference.config import Filling

    options, texts = Filling.parse({"top_k": top_k}), _texts(texts)
    _, tokenizer, loaded = _load(model, "mlm", device)
    tokenizer.require(["mask"], "mlm")
    from pretrainer.inference.encoders import fill_masks

    return fill_masks(loaded, tokenizer, texts, options.top_k)


def embed(
    model: Name,
    texts: str | Sequence[str],
    *,
    pooling: str = "auto",
    normalize: bool = False,
    out: Name | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Pool the encoder's last states into a vector for each text. `out` is a .npy file to write."""
    from pretrainer.inference.config import Embedding

    options, texts = Embedding.parse({"pooling": pooling, "normalize": normalize}), _texts(texts)
    path = None if out is None else user_path(out)
    if path and (path.suffix != ".npy" or path.exists() or not path.parent.is_dir()):
        raise UserError(f"out: cannot write {path}. Name a new .npy file in a folder that exists.")
    _, tokenizer, loaded = _load(model, None, device)
    from pretrainer.inference.encoders import embed_texts, save_vectors

    vectors = embed_texts(loaded, tokenizer, texts, options)
    result = {"count": len(vectors), "width": vectors.shape[1]}
    if path is None:
        return result | {"embeddings": vectors.tolist()}
    save_vectors(vectors, path)
    return result | {"path": str(path)}


def export(run: Name, out: Name, *, dtype: str = "fp32") -> dict[str, Any]:
    """Write a run's newest weights, or any checkpoint, as a folder that `transformers` loads."""
    from pretrainer.hf.locate import find_model

    saved, folder = find_model(os.fspath(run)), user_path(out)
    require_unused(folder)
    from pretrainer.hf.export import export_model
    from pretrainer.hf.load import fits_twice, load_weights, open_weights
    from pretrainer.parallel.device import DTYPES

    if dtype not in DTYPES:
        raise UserError(f"dtype: {dtype!r} is not a choice. {suggest(dtype, DTYPES)}")
    tokenizer = saved.own_tokenizer()
    model, read = (load_weights(saved), None) if fits_twice(saved.shape) else open_weights(saved)
    difference = export_model(model, tokenizer, folder, saved.training, DTYPES[dtype], read)
    return {"path": str(folder), "step": saved.training.get("step"), "logit_difference": difference}


def _patterns(exclude: str | Sequence[str]) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude)


def inspect(
    path: Name, *, verify: bool = False, exclude: str | Sequence[str] = ()
) -> dict[str, Any]:
    """Say what a file, a folder or a Hub model holds and imports, without executing any of it.

    An unreadable file is a finding and not an exception: `error` then says what is wrong.
    """
    from pretrainer.conversion import inspection

    return inspection.inspect(os.fspath(path), verify, _patterns(exclude))


def convert(source: Name, out: Name, *, exclude: str | Sequence[str] = ()) -> dict[str, Any]:
    """Copy a file, a folder or a Hub model into `out`, its pickles as safetensors and JSON."""
    from pretrainer.conversion import convert

    return convert.convert(os.fspath(source), user_path(out), _patterns(exclude))


def train_tokenizer(
    data: Name | Sequence[Name],
    out: Name,
    *,
    kind: str = "bpe",
    vocab_size: int | str = "auto",
    objective: str = "lm",
    **reading: Any,
) -> dict[str, Any]:
    """Train a tokenizer into the folder `out`, with the special tokens that `objective` needs.

    `reading` takes the keys of `data`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
    from pretrainer.tokenization.config import TokenizerConfig

    config = TokenizerConfig.parse({"kind": kind, "vocab_size": vocab_size}, "tokenizer.")
    served = OBJECTIVES[ObjectiveConfig.parse({"name": objective}, "objective.").name]
    corpora = DataConfig.parse({"train": data, **reading}, "data.").corpora("train")
    from pretrainer.data.locate import locate
    from pretrainer.data.vocabulary import learn_tokenizer

    located = [locate(corpus, "data") for corpus in corpora]
    require_unused(folder := user_path(out))
    tokenizer = learn_tokenizer(located, config, served.roles(), layout=served.layout)
    with new_folder(folder) as temporary:
        tokenizer.save(temporary)
    return {"path": str(folder), "vocab_size": tokenizer.size}
