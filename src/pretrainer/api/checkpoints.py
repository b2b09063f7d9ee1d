"""Writing, examining and publishing models and checkpoints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pretrainer.api import Name
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import require_unused, user_path


def export(
    run: Name,
    out: Name,
    *,
    dtype: str = "auto",
    adapter: bool = False,
    rope_scaling: Mapping[str, Any] | None = None,
    tokenizer: Name | None = None,
    shard_size: int | str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a run's newest weights, or any checkpoint, as a folder that `transformers` loads.

    `adapter` writes LoRA's weights alone, for `peft`. `rope_scaling` and `tokenizer` supply what a
    stored model was trained with and does not record. `shard_size` is in bytes, or as in "2GB".
    """
    from pretrainer.core.config import value_or
    from pretrainer.model_io.config import Sharding
    from pretrainer.model_io.load.locate import adapters_of
    from pretrainer.model_io.load.pretrained import find_model
    from pretrainer.models.config import ModelConfig

    name, folder = os.fspath(run), user_path(out)
    config = ModelConfig.parse({"path": name, "rope_scaling": rope_scaling}, "model.")
    shard_bytes = Sharding.parse({"shard_size": shard_size}).shard_size
    if adapter and shard_bytes:
        raise UserError("--adapter writes one file. Remove --shard-size.")
    if adapter and (rope_scaling or tokenizer):
        raise UserError(
            "--adapter leaves the base as it is. Remove --rope-scaling and --tokenizer."
        )
    saved = find_model(adapters_of(name) if adapter else name, True, trust_remote_code)
    require_unused(folder)
    from pretrainer.model_io.save.export import export_saved
    from pretrainer.model_io.save.peft import export_adapter
    from pretrainer.models.compose import repositioned
    from pretrainer.parallel.device import DTYPES

    if dtype not in ("auto", *DTYPES):
        raise UserError(f"dtype: {dtype!r} is not a choice. {suggest(dtype, DTYPES)}")
    difference = None
    if adapter:
        export_adapter(saved, folder, DTYPES[value_or(dtype, "fp32")])
    else:
        named = saved.require_tokenizer(None if tokenizer is None else os.fspath(tokenizer))
        arch = repositioned(config, saved.arch)
        difference = export_saved(saved, folder, DTYPES.get(dtype), arch, named, shard_bytes)
    return {"path": str(folder), "step": saved.training.get("step"), "logit_difference": difference}


def average(
    models: Sequence[Name], out: Name, *, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Write the model whose every weight is the mean of those of `models`."""
    from pretrainer.model_io.load.pretrained import find_model

    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise UserError("Name two models or more to average.")
    found = [find_model(os.fspath(name), True, trust_remote_code) for name in models]
    require_unused(folder := user_path(out))

    from pretrainer.model_io.edit.average import export_mean

    export_mean(found, folder)
    return {"path": str(folder), "models": len(found)}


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


def push(
    model: Name, repo: str, *, private: bool = True, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Upload a model with its card to the repository `repo` on the Hugging Face Hub."""
    from pretrainer.model_io.config import HubConfig

    HubConfig.parse({"repo": repo})
    from pretrainer.model_io.save import push

    return push.push(os.fspath(model), repo, private, trust_remote_code)


def replace_pickles(repo: str) -> dict[str, Any]:
    """Open a pull request on the Hub that replaces the pickles of `repo` with converted copies."""
    from pretrainer.model_io.config import HubConfig

    HubConfig.parse({"repo": repo})
    from pretrainer.model_io.save import push

    return push.replace_pickles(repo)
