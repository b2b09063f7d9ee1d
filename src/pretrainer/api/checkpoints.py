"""Exporting, averaging, inspecting, converting and uploading models and checkpoints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pretrainer.api import Name
from pretrainer.api.objects import Model, takes_objects
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import require_unused, user_path


@takes_objects(model="run")
def export(
    run: Model,
    out: Name,
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    adapter: bool = False,
    rope_scaling: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    shard_size: int | str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a run's latest weights, or any checkpoint, for `transformers` or for llama.cpp.

    Args:
        run: A run folder, a checkpoint, a model folder or a Hub name.
        out: A new or empty folder, or a new file whose name ends in `.gguf`.
        dtype: "fp32", "bf16" or "fp16". "auto" is the base model's dtype, or else fp32.
        quantize: The type of a GGUF file's matrices: "f16" (the default), "bf16", "f32", "q8_0",
            "q5_1", "q5_0", "q4_1" or "q4_0".
        adapter: Write only the LoRA weights, in the format of `peft`.
        rope_scaling: The RoPE scaling that the model was trained with, if its config omits it, such
            as `{"type": "linear", "factor": 8}`.
        tokenizer: The tokenizer to include, for a model that was saved without one.
        shard_size: The maximum size of a weights file, in bytes or as a string such as "2GB".

    Returns:
        A dict with `path`, the training `step`, and `logit_difference`, which measures how far the
            exported model's logits are from the original's, or is None if they were not compared.
            For a GGUF file it has `path`, `step`, `modelfile`, llama.cpp's `architecture`, `type`,
            `bytes`, `context_length`, and `notes` on anything that the runtime does differently.
    """
    from pretrainer.core.config import value_or
    from pretrainer.model_io.config import ShardSizeConfig
    from pretrainer.model_io.load.locate import adapter_checkpoint, unrounded_weights
    from pretrainer.model_io.load.pretrained import find_model
    from pretrainer.models.config import ModelConfig

    name = os.fspath(run)
    folder = user_path(out)
    config = ModelConfig.parse({"path": name, "rope_scaling": rope_scaling}, "model.")
    shard_bytes = ShardSizeConfig.parse({"shard_size": shard_size}).shard_size
    tokenizer_name = None if tokenizer is None else os.fspath(tokenizer)
    if folder.suffix.lower() == ".gguf":
        from pretrainer.model_io.gguf.export import export_gguf
        from pretrainer.model_io.gguf.file_types import choose_file_type

        if adapter:
            raise UserError("A GGUF file holds the model with LoRA merged. Remove --adapter.")
        if shard_bytes:
            raise UserError("A GGUF export is one file. Remove --shard-size.")
        file_type = choose_file_type(quantize, dtype, folder)
        return export_gguf(name, out, file_type, config, tokenizer_name, trust_remote_code)
    if quantize is not None:
        raise UserError("--quantize is for GGUF files. Name an output that ends in .gguf.")
    if adapter and shard_bytes:
        raise UserError("--adapter writes one file. Remove --shard-size.")
    if adapter and (rope_scaling or tokenizer):
        raise UserError(
            "--adapter leaves the base as it is. Remove --rope-scaling and --tokenizer."
        )
    if adapter:
        name = adapter_checkpoint(name)
    elif dtype != "auto":
        name = unrounded_weights(name, dtype)
    source = find_model(name, True, trust_remote_code)
    require_unused(folder)
    from pretrainer.model_io.save.export import export_pretrained
    from pretrainer.model_io.save.peft import export_adapter
    from pretrainer.models.compose import apply_position_keys
    from pretrainer.parallel.device import DTYPES

    if dtype not in ("auto", *DTYPES):
        raise UserError(f"dtype: {dtype!r} is not a choice. {suggest(dtype, DTYPES)}")
    difference = None
    if adapter:
        export_adapter(source, folder, DTYPES[value_or(dtype, "fp32")])
    else:
        processor = source.require_processor(tokenizer_name)
        arch = apply_position_keys(config, source.arch)
        difference = export_pretrained(
            source, folder, DTYPES.get(dtype), arch, processor, shard_bytes
        )
    step = source.training.get("step")
    return {"path": str(folder), "step": step, "logit_difference": difference}


def average(
    models: Sequence[Name], out: Name, *, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Average the weights of two or more models, and write the result to the new folder `out`.

    The models must have the same architecture and vocabulary. Returns a dict with `path`, and the
    number of `models`.
    """
    from pretrainer.model_io.load.pretrained import find_model

    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise UserError("Name two models or more to average.")
    sources = [find_model(os.fspath(name), True, trust_remote_code) for name in models]
    folder = user_path(out)
    require_unused(folder)

    from pretrainer.model_io.edit.average import export_average

    export_average(sources, folder)
    return {"path": str(folder), "models": len(sources)}


def _patterns(exclude: str | Sequence[str]) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude)


def inspect(
    path: Name, *, verify: bool = False, exclude: str | Sequence[str] = ()
) -> dict[str, Any]:
    """List the tensors and pickle imports of a checkpoint, without running any of its code.

    Args:
        path: A file, a folder or a Hub name.
        verify: Also verify the tensor checksums of local files larger than 128 MiB.
        exclude: Glob patterns of files or folders to skip.

    Returns:
        A dict with the overall `verdict`, the number of `pickles`, and details under `files`. An
            unreadable file does not raise an exception: `error` then says what is wrong.
    """
    from pretrainer.conversion import inspection

    return inspection.inspect(os.fspath(path), verify, _patterns(exclude))


def convert(source: Name, out: Name, *, exclude: str | Sequence[str] = ()) -> dict[str, Any]:
    """Copy a checkpoint, converting its pickles to safetensors and JSON without executing them.

    Args:
        source: A file, a folder or a Hub name.
        out: A new or empty folder.
        exclude: Glob patterns of files or folders to skip.

    Returns:
        A dict with `path`, `files` (what each source file became), `notes`, and the numbers of
            `pickles`, `tensors` and `bytes`.
    """
    from pretrainer.conversion import convert

    return convert.convert(os.fspath(source), user_path(out), _patterns(exclude))


def push(
    model: Name, repo: str, *, private: bool = True, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Upload a model and its model card to the Hugging Face Hub repository `repo` ("OWNER/NAME").

    `model` is a run folder, a checkpoint, a model folder or a Hub name. An existing private
    repository stays private. Returns a dict with `repo`, `url` and `private`.
    """
    from pretrainer.model_io.config import HubConfig

    HubConfig.parse({"repo": repo})
    from pretrainer.model_io.save import push

    return push.push(os.fspath(model), repo, private, trust_remote_code)


def replace_pickles(repo: str) -> dict[str, Any]:
    """Open a pull request that replaces the pickles in a Hub repository with converted files.

    Returns a dict with `repo`, the pull request's `url`, and the files `added` and `removed`.
    """
    from pretrainer.model_io.config import HubConfig

    HubConfig.parse({"repo": repo})
    from pretrainer.model_io.save import push

    return push.replace_pickles(repo)
