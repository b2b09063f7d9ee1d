"""Reads a stored model's weights, either into a model or one tensor at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.checkpoint.sharded import StoredShards
from pretrainer.model_io.hf_wrapper import read_wrapped_weights
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.state_dict import from_hf_weights
from pretrainer.model_io.mapping.weight_names import current_names
from pretrainer.model_io.parity.logits import check_logits
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, SliceReader
from pretrainer.models.build import build_on_meta, build_with_weights, inherited_weights
from pretrainer.models.compose import with_vocab_size
from pretrainer.models.families import HF_FAMILIES
from pretrainer.nn.lora import merging_reader
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm


def with_adapters_merged(arch: Architecture, stored: Mapping[str, Tensor]) -> SliceReader:
    """Return a reader of `stored` that merges any LoRA adapters into their base weights."""
    model = build_on_meta(arch)
    return merging_reader(model, model.checked_reader(stored))


def _open(source: PretrainedSource, comm: Comm) -> tuple[Mapping[str, Tensor], SliceReader]:
    """Return the tensors as they are stored, and a reader of them under their native names."""
    if store.is_checkpoint(source.folder):
        stored: Mapping[str, Tensor] = StoredShards(
            store.tensor_files(source.folder, store.WEIGHTS), comm
        )
    else:
        stored = FolderWeights(source.folder, source.name)
    if source.hf_config is None:
        return stored, with_adapters_merged(source.unmerged or source.arch, stored)
    if source.arch.hf_model:
        return stored, read_wrapped_weights(source.arch, stored, source.name, comm.is_main)
    return stored, from_hf_weights(source.arch, stored, source.hf_config, source.name, comm.is_main)


def open_weights(
    source: PretrainedSource, comm: Comm = SINGLE_PROCESS
) -> tuple[ModelBase, SliceReader]:
    """Return a meta model and a reader of its weights. All ranks of `comm` must call this.

    If Pretrainer did not export the model, its logits are first compared with those of
    `transformers`. That check holds one block in memory at a time. Only rank 0 makes the checks
    that read whole weights.
    """
    model = build_on_meta(source.arch)
    stored, read = _open(source, comm)
    if comm.is_main and not source.checked:
        check_logits(model, source.folder, source.name, stored, read)
    return model, read


def unused_pooler(source: PretrainedSource) -> dict[str, Tensor]:
    """Return the `weight` and `bias` of a pooler that is stored without a head to use it."""
    family = HF_FAMILIES.get(source.arch.family)
    pooler = family.pooler if family else None
    used = {"sp", "cls", "choice"} & set(source.arch.head.kinds)
    if not pooler or used or source.hf_config is None or source.arch.hf_model:
        return {}
    stored = FolderWeights(source.folder, source.name)
    names = current_names(source.arch, stored)
    keys = {part: f"{pooler}.{part}" for part in ("weight", "bias")}
    return {part: stored[names[key]] for part, key in keys.items() if key in names}


def load_weights(
    source: PretrainedSource, device: torch.device | str = "cpu", rows: int = 0
) -> ModelBase:
    """Return the model in evaluation mode, with at least `rows` tokens in its vocabulary."""
    arch = with_vocab_size(source.arch, rows)
    return build_with_weights(arch, inherited_weights(*open_weights(source), arch), device).eval()
