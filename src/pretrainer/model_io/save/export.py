"""Exports a model folder, in the `transformers` format if an equivalent class exists.

Any other model is written in Pretrainer's own format.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.files import new_folder, write_files, write_json, write_versioned
from pretrainer.core.safetensors_header import layer_order
from pretrainer.model_io import weight_writer
from pretrainer.model_io.generation_config import GENERATION_CONFIG
from pretrainer.model_io.hf_wrapper import write_wrapped_model
from pretrainer.model_io.inherited_files import POOLER, Inheritance, token_ids
from pretrainer.model_io.load.pretrained import ARCHITECTURE_VERSION, PretrainedSource
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.mapping.hf_config import (
    merge_into_base,
    to_hf_config,
    why_no_hf_class,
    with_dtype,
)
from pretrainer.model_io.mapping.state_dict import from_hf_weights, to_hf_weights
from pretrainer.model_io.parity.logits import check_configs, check_logits
from pretrainer.model_io.parity.read_back import SampledReader
from pretrainer.model_io.parity.token_ids import check_tokenizer, would_be_replaced
from pretrainer.model_io.save.model_card import model_card
from pretrainer.model_io.training_metadata import write_metadata
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader
from pretrainer.models.build import build_on_meta
from pretrainer.models.hf_wrapper.model import quiet_transformers
from pretrainer.parallel.device import DTYPES
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

Ids = Mapping[str, int | None]  # special token ids, by their keys in a config.json
# `save_pretrained` records under these keys where it found a tokenizer's files.
_LOCAL_PATHS = re.compile(r"name_or_path|\w+_file")


def exported_architecture(arch: Architecture, processor: Processor) -> Architecture:
    """Return an equivalent architecture for which `AutoTokenizer` keeps the tokenizer unchanged.

    A Qwen2 is exported as a Llama with attention biases, whose output bias is zero. Any other model
    whose tokenizer would be replaced is marked for export in Pretrainer's own format.
    """
    tokenizer = processor.tokenizer
    if not tokenizer or why_no_hf_class(arch) or not would_be_replaced(tokenizer, arch.family):
        return arch
    heads_divide = arch.hidden_size % arch.attention.num_heads == 0  # as LlamaConfig requires
    if arch.family == "qwen2" and not arch.hf_model and heads_divide:
        notice(
            "transformers would replace this tokenizer with Qwen2's, so the model is exported as "
            "the equal LlamaForCausalLM."
        )
        return arch.with_settings(family="llama", attention_output_bias=True)
    return arch.with_settings(unequal="this tokenizer")


def exported_tokenizer(arch: Architecture, tokenizer: Tokenizer, base: Inheritance) -> Tokenizer:
    """Return the tokenizer with the model's input names and length, and without local paths."""
    settings = {
        key: value for key, value in tokenizer.settings.items() if not _LOCAL_PATHS.fullmatch(key)
    }
    segments = ["token_type_ids"] if arch.embedding.segments > 1 else []
    settings["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    if length := base.model_max_length(arch, tokenizer):
        settings["model_max_length"] = length
    if base.sentence_files and "pad" not in tokenizer.special_ids and tokenizer.end_id is not None:
        settings["pad_token"] = tokenizer.id_to_token(tokenizer.end_id)  # texts come in batches
    files = tokenizer.files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}
    if re.search(rb'"dropout"\s*:\s*\d', files["tokenizer.json"]):  # parsing may take seconds
        description = json.loads(files["tokenizer.json"])
        if description["model"].get("dropout"):  # training splits text without BPE's dropout
            description["model"]["dropout"] = None
            files["tokenizer.json"] = json.dumps(description).encode()
    return Tokenizer(files, lazy=True)


def write_auxiliary_files(
    arch: Architecture,
    processor: Processor,
    training: Mapping[str, Any],
    base: Inheritance,
    folder: Path,
    name: str,
) -> None:
    """Write the processor, the generation config and the base's files beside a config.json.

    Then check that `transformers` reads the configs and the tokenizer as Pretrainer does.
    """
    for_transformers = not why_no_hf_class(arch)
    if processor.tokenizer:
        tokenizer = exported_tokenizer(arch, processor.tokenizer, base)
        files = replace(processor, tokenizer=tokenizer).files
    else:
        files = processor.media_files
    write_files(base.copied_files(processor) | base.sentence_files | files, folder)
    if "lm" in arch.head.kinds and (for_transformers or base.generation):
        generation = base.generation_config(arch, processor, trained="step" in training)
        write_json(folder / GENERATION_CONFIG, generation)
    if for_transformers:
        with quiet_transformers():
            config = check_configs(arch, folder)
            if processor.tokenizer:
                embeds = base.sentence_settings(processor.tokenizer) is not None
                check_tokenizer(processor.tokenizer, folder, config, name, embeds)


def exported_config(
    arch: Architecture, ids: Ids, base: Inheritance, dtype: torch.dtype
) -> dict[str, Any]:
    """Return a native model's config.json, with the base's keys that still apply."""
    config = merge_into_base(arch, to_hf_config(arch, ids), base.config, base.token_ids)
    return with_dtype(config, str(dtype).removeprefix("torch."))


def _rounded(read: WeightReader, dtype: torch.dtype, name: str) -> Tensor:
    return read(name).to(dtype)


def write_weights(
    model: ModelBase,
    read: WeightReader,
    ids: Ids,
    base: Inheritance,
    dtype: torch.dtype,
    folder: Path,
    name: str,
    shard_bytes: int,
    read_once: bool = False,
) -> float | None:
    """Write the weights and the config.json.

    Return the logit check's largest difference, if `transformers` has a class to check with.
    """
    arch = model.arch
    if why_no_hf_class(arch):
        weights = {
            key: LazyTensor(tuple(weight.shape), dtype, partial(read, key))
            for key, weight in model.weights().items()
        }
        write_shards(weights, folder, shard_bytes)
        content = {"architecture": arch.model_dump(mode="json")}
        write_versioned(folder / "config.json", "architecture", ARCHITECTURE_VERSION, content)
        return None
    if arch.hf_model:
        written = write_wrapped_model(arch, read, base.changed_ids(ids), dtype, folder, shard_bytes)
        return check_logits(written, folder, name)
    config = exported_config(arch, ids, base, dtype)
    rounded: WeightReader = partial(_rounded, read, dtype)
    sampled = SampledReader(rounded)
    weights = to_hf_weights(arch, config, sampled if read_once else rounded, dtype)
    if POOLER in base.other_files and not arch.head.kinds:
        pooler = load(base.other_files[POOLER]).items()
        weights |= {key: LazyTensor(tuple(part.shape), dtype, part.clone) for key, part in pooler}
    # A checkpoint is read fastest in the order of its layers.
    write_shards({x: weights[x] for x in sorted(weights, key=layer_order)}, folder, shard_bytes)
    write_json(folder / "config.json", config)
    if read_once:
        stored = FolderWeights(folder, name)
        rounded = sampled.compared_with(from_hf_weights(arch, stored, config, name))
    return check_logits(model, folder, name, read=rounded)


def _with_zero_biases(old: ModelBase, read: WeightReader, new: ModelBase) -> WeightReader:
    """Extend `read` with zeros for the biases that `new` has and `old` lacks."""
    old_weights, new_weights = old.weights(), new.weights()
    return lambda name: read(name) if name in old_weights else torch.zeros(new_weights[name].shape)


def export_model(
    model: ModelBase,
    processor: Processor,
    out: Path,
    training: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    read: WeightReader | None = None,
    shard_bytes: int | None = None,
    base: Inheritance | None = None,
    read_once: bool = False,
) -> float | None:
    """Write the folder `out` atomically, and return the logit check's largest difference, if any.

    With `read`, `model` is a meta model, and a native text model is never held in memory whole.
    `base` is what the model inherits from its base model, including the default `dtype`. With
    `read_once`, the logit check reads the written files instead of calling `read` again.
    """
    base = base or Inheritance()
    read = read or model.weights().__getitem__
    if (arch := exported_architecture(model.arch, processor)) != model.arch:
        old, model = model, build_on_meta(arch)
        read = _with_zero_biases(old, read, model)
    dtype = dtype or DTYPES[base.dtype]
    shard_bytes = shard_bytes or weight_writer.SHARD_BYTES
    with new_folder(out) as folder:
        card = model_card(arch, model.num_parameters, training, processor, base)
        (folder / "README.md").write_text(card, encoding="utf-8")
        ids = token_ids(arch, processor)
        difference = write_weights(
            model, read, ids, base, dtype, folder, str(out), shard_bytes, read_once
        )
        write_auxiliary_files(arch, processor, training, base, folder, str(out))
        write_metadata(folder, arch, training)
    return difference


def export_pretrained(
    source: PretrainedSource,
    out: Path,
    dtype: torch.dtype | None = None,
    arch: Architecture | None = None,
    processor: Processor | None = None,
    shard_bytes: int | None = None,
) -> float | None:
    """Export a stored model, optionally with another `arch` that has the same weights."""
    processor = processor or source.require_processor()
    model, read = open_weights(source)
    model = build_on_meta(arch) if arch else model
    return export_model(
        model, processor, out, source.training, dtype, read, shard_bytes, source.inheritance
    )
