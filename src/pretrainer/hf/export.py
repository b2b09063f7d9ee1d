"""Writing a model folder: for plain `transformers` if that has an equal class, else for us."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.files import file_digest, new_folder, write_json, write_record
from pretrainer.hf import shards
from pretrainer.hf.card import model_card
from pretrainer.hf.configs import to_hf_config, without_equal
from pretrainer.hf.families import HF_FAMILIES
from pretrainer.hf.foreign import write_foreign
from pretrainer.hf.load import open_weights
from pretrainer.hf.parity import check_logits
from pretrainer.hf.saved import ARCHITECTURE_VERSION, Saved
from pretrainer.hf.shards import Promised, write_shards
from pretrainer.hf.stamp import STAMP, STAMP_VERSION
from pretrainer.hf.weights import to_hf_weights
from pretrainer.models.base import Network, WeightReader
from pretrainer.models.build import outline
from pretrainer.nn.config import Architecture
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.tokenizer import MEDIA_FILES, Tokenizer


def _token_ids(shape: Architecture, tokenizer: Tokenizer) -> dict[str, int | None]:
    start, end, special = tokenizer.start_id, tokenizer.end_id, tokenizer.special
    ids = tokenizer.config_ids
    if (family := HF_FAMILIES.get(shape.family)) and family.names_cls_and_sep:
        ids |= {"cls_token_id": special.get("cls", start), "sep_token_id": special.get("sep", end)}
    if shape.decoder_layers:
        ids["decoder_start_token_id"] = tokenizer.decoder_opening[0]
    return ids


def _write_generation_config(shape: Architecture, tokenizer: Tokenizer, folder: Path) -> None:
    ids: dict[str, Any] = _token_ids(shape, tokenizer)
    if ids["pad_token_id"] is None:
        ids["pad_token_id"] = tokenizer.end_id
    if len(stops := stop_ids(tokenizer)) > 1:
        ids["eos_token_id"] = stops
    if shape.decoder_layers and len(opening := tokenizer.decoder_opening) > 1:
        ids["forced_bos_token_id"] = opening[1]
    write_json(folder / "generation_config.json", ids)


def _rounded(read: WeightReader, dtype: torch.dtype, name: str) -> Tensor:
    return read(name).to(dtype)


def _write_weights(
    model: Network,
    tokenizer: Tokenizer,
    read: WeightReader,
    dtype: torch.dtype,
    folder: Path,
    name: str,
    shard_bytes: int,
) -> float | None:
    """Return the logit check's largest difference, if `transformers` has a class to check with."""
    shape = model.shape
    if without_equal(shape):
        likes = model.weights().items()
        write_shards(
            {k: Promised(tuple(x.shape), dtype, partial(read, k)) for k, x in likes},
            folder,
            shard_bytes,
        )
        content = {"architecture": shape.model_dump(mode="json")}
        write_record(folder / "config.json", "architecture", ARCHITECTURE_VERSION, content)
        return None
    ids = _token_ids(shape, tokenizer)
    if shape.foreign:
        difference = check_logits(
            write_foreign(shape, read, ids, dtype, folder, shard_bytes), folder, name
        )
    else:
        config = to_hf_config(shape, ids)
        write_shards(to_hf_weights(shape, config, read, dtype), folder, shard_bytes)
        write_json(folder / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
        difference = check_logits(model, folder, name, read=read)
    if "lm" in shape.targets:
        _write_generation_config(shape, tokenizer, folder)
    return difference


def export_model(
    model: Network,
    tokenizer: Tokenizer,
    out: Path,
    training: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
    read: WeightReader | None = None,
    shard_bytes: int | None = None,
) -> float | None:
    """Write `out` whole or not at all, and return the logit check's largest difference, if any.

    Given `read`, `model` is only an outline. One of our own is then never held whole.
    """
    shape, read = model.shape, partial(_rounded, read or model.weights().__getitem__, dtype)
    inputs = ["input_ids", *["token_type_ids"] * (shape.segments > 1), "attention_mask"]
    settings: dict[str, Any] = {"model_input_names": inputs}
    if "model_max_length" in tokenizer.settings and shape.positions == ("rotary",):
        settings["model_max_length"] = shape.max_positions
    with new_folder(out) as folder:
        for name, content in tokenizer.with_settings(**settings).files.items():
            if tokenizer.size or name in MEDIA_FILES:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
        card = model_card(shape, model.size, training, tokenizer)
        (folder / "README.md").write_text(card, encoding="utf-8")
        difference = _write_weights(
            model, tokenizer, read, dtype, folder, str(out), shard_bytes or shards.SHARD_BYTES
        )
        stamp = {
            "config_sha256": None if shape.foreign else file_digest(folder / "config.json"),
            "first_new_token": shape.first_new_token,
            "training": dict(training),
        }
        write_record(folder / STAMP, "model", STAMP_VERSION, stamp)
    return difference


def export_saved(
    saved: Saved,
    out: Path,
    dtype: torch.dtype = torch.float32,
    shape: Architecture | None = None,
    tokenizer: Tokenizer | None = None,
    shard_bytes: int | None = None,
) -> float | None:
    """Export a stored model, perhaps under another `shape` of the same weights."""
    tokenizer, (model, read) = tokenizer or saved.own_tokenizer(), open_weights(saved)
    return export_model(
        outline(shape) if shape else model, tokenizer, out, saved.training, dtype, read, shard_bytes
    )
