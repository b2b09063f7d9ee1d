"""Exports a checkpoint's LoRA weights as a folder that `peft` loads."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.checkpoint.sharded import StoredShards
from pretrainer.checkpoint.tensors import save_tensors
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import new_folder, write_files, write_json
from pretrainer.core.hub import split_revision
from pretrainer.model_io.load.pretrained import PretrainedSource, find_base_model
from pretrainer.model_io.mapping.hf_config import why_no_hf_class
from pretrainer.model_io.mapping.state_dict import weight_links
from pretrainer.model_io.save.export import exported_tokenizer
from pretrainer.model_io.save.model_card import adapter_card
from pretrainer.models.architecture import Architecture
from pretrainer.models.build import build_on_meta
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.hf_wrapper.model import INNER_PREFIX
from pretrainer.nn.config import TASK_HEADS
from pretrainer.nn.lora import LORA_A, LORA_B, is_transposed

# The HF module's name, the down and up matrices, and whether the module's weight is transposed.
Adapter = tuple[str, Tensor, Tensor, bool]


def _wrapped_adapters(arch: Architecture, stored: Mapping[str, Tensor]) -> Iterator[Adapter]:
    for name, layer in build_on_meta(arch).named_modules():
        if f"{name}.{LORA_A}" in stored:
            matrices = stored[f"{name}.{LORA_A}"], stored[f"{name}.{LORA_B}"]
            yield name.removeprefix(INNER_PREFIX), *matrices, is_transposed(layer)


def _native_adapters(arch: Architecture, stored: Mapping[str, Tensor]) -> Iterator[Adapter]:
    """Yield a native model's adapters under their HF names.

    Where an HF layer fuses several native ones, their adapters become one of a higher rank.
    """
    # A model without a head is loaded by `AutoModel`, whose names lack the prefix.
    prefix = "" if arch.head.kinds else HF_FAMILIES[arch.family].base_prefix
    for link in weight_links(arch.merged, {}):
        layers = {name: name.removesuffix("weight") for name in link.parts}
        downs = [stored[key] for layer in layers.values() if (key := layer + LORA_A) in stored]
        if not downs:
            continue
        ups = [
            stored.get(layers[name] + LORA_B, torch.empty(len(weight), 0))
            for name, weight in link.parts.items()
        ]
        rows = torch.block_diag(*ups).split([len(up) for up in ups])
        fan_in_fan_out = link.storage == "transposed"
        untransposed = replace(link, storage=None) if fan_in_fan_out else link
        up = untransposed.to_hf(dict(zip(link.parts, rows, strict=True)).__getitem__)
        name = link.name.removeprefix(prefix).removesuffix(".weight")
        yield name, torch.cat(downs), up, fan_in_fan_out


def _require_adapter_alone(
    source: PretrainedSource, model_config: Mapping[str, Any]
) -> Architecture:
    """Return the unmerged architecture, or raise if more than the adapters differs from the base.

    `model_config` is the run's `model` section.
    """
    arch = source.unmerged
    if arch is None or arch.finetuning.lora is None:
        raise UserError(f"--adapter: {source.name} is no run or checkpoint with model.lora.")
    changed = any(model_config[key] for key in ("rope_scaling", "rope_base", "mask", "config"))
    trains_head = {"sp", *TASK_HEADS} & set(arch.head.kinds)
    if arch.finetuning.trainable != "adapters" or trains_head or changed:
        raise UserError(
            f"--adapter: {source.name} differs from its base in more than its adapters. "
            "Export it merged, without --adapter."
        )
    if reason := why_no_hf_class(arch):
        raise UserError(f"--adapter: transformers has no class for {reason}. Export it merged.")
    return arch


def export_adapter(source: PretrainedSource, out: Path, dtype: torch.dtype) -> None:
    """Write a checkpoint's adapters, their `peft` config, the tokenizer and a card to `out`."""
    is_run = store.is_checkpoint(source.folder)
    model_config = store.read_run_json(source.folder)["config"]["model"] if is_run else {}
    arch = _require_adapter_alone(source, model_config)
    lora = arch.finetuning.lora
    assert lora is not None
    stored = StoredShards(store.tensor_files(source.folder, store.WEIGHTS))
    adapters = list((_wrapped_adapters if arch.hf_model else _native_adapters)(arch, stored))
    rank, scale = lora.rank, lora.scale
    fused_ranks = {re.escape(name): len(down) for name, down, _, _ in adapters if len(down) != rank}
    task = None
    if arch.decoder_layers:
        task = "SEQ_2_SEQ_LM"
    elif "lm" in arch.head.kinds:
        task = "CAUSAL_LM"
    elif not arch.head.kinds:
        task = "FEATURE_EXTRACTION"
    if not (origin := find_base_model(source)):
        base = model_config["path"]
        warn(f"{base} no longer has the weights that this adapter goes with.")
    repo, revision = split_revision(origin) if origin else (None, None)
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": repo,
        "revision": revision,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": lora.dropout,
        "target_modules": [name for name, *_ in adapters],
        "rank_pattern": fused_ranks,
        "alpha_pattern": {name: scale * fused_rank for name, fused_rank in fused_ranks.items()},
        "fan_in_fan_out": any(fan_in_fan_out for *_, fan_in_fan_out in adapters),
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{name}.{part}.weight": matrix.to(dtype)
        for name, down, up, _ in adapters
        for part, matrix in ((LORA_A, down), (LORA_B, up))
    }
    with new_folder(out) as folder:
        save_tensors(tensors, folder / "adapter_model.safetensors", {})
        processor, settings = source.require_processor(), source.sentence_settings
        processor.save(folder)
        if settings:
            inheritance = source.inheritance
            exported_tokenizer(source.arch, processor.input_tokenizer, inheritance).save(folder)
            write_files(inheritance.sentence_files, folder)
        (folder / "README.md").write_text(adapter_card(source.training, settings), encoding="utf-8")
        write_json(folder / "adapter_config.json", config)
