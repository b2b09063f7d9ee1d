"""Writing a model folder: for plain `transformers` if that has an equal class, else for us."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.files import file_digest, new_folder, write_record
from pretrainer.hf.card import model_card
from pretrainer.hf.configs import to_hf_config, without_equal
from pretrainer.hf.locate import ARCHITECTURE_VERSION, STAMP, STAMP_VERSION
from pretrainer.hf.parity import check_logits
from pretrainer.hf.shards import Promised, write_shards
from pretrainer.hf.weights import to_hf_weights
from pretrainer.models.model import Model, Reader
from pretrainer.tokenization.tokenizer import Tokenizer


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _token_ids(model: Model, tokenizer: Tokenizer) -> dict[str, int | None]:
    start, end, special = tokenizer.start_id, tokenizer.end_id, tokenizer.special
    ids = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": special.get("pad")}
    if model.shape.family == "modernbert":
        ids |= {"cls_token_id": special.get("cls", start), "sep_token_id": special.get("sep", end)}
    if model.shape.decoder_layers:
        ids["decoder_start_token_id"] = tokenizer.decoder_opening[0]
    return ids


def _write_for_transformers(
    model: Model, tokenizer: Tokenizer, read: Reader, dtype: torch.dtype, folder: Path
) -> None:
    ids = _token_ids(model, tokenizer)
    config = to_hf_config(model.shape, ids)
    write_shards(to_hf_weights(model.shape, config, read, dtype), folder)
    _write_json(folder / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
    if "lm" in model.shape.targets:
        if ids["pad_token_id"] is None:
            ids["pad_token_id"] = tokenizer.end_id
        if model.shape.decoder_layers and len(opening := tokenizer.decoder_opening) > 1:
            ids["forced_bos_token_id"] = opening[1]
        _write_json(folder / "generation_config.json", ids)


def _rounded(read: Reader, dtype: torch.dtype, name: str) -> Tensor:
    return read(name).to(dtype)


def export_model(
    model: Model,
    tokenizer: Tokenizer,
    out: Path,
    training: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
    read: Reader | None = None,
) -> float | None:
    """Write `out` whole or not at all, and return the logit check's largest difference, if any.

    A narrower `dtype` rounds the weights of `model` too, so that the check stays tight. Given
    `read`, `model` is only an outline, and is never held whole.
    """
    shape, difference = model.shape, None
    weights, source = model.weights(), read
    if source is None:
        read = weights.__getitem__
        for tensor in weights.values() if dtype != torch.float32 else ():
            tensor.copy_(tensor.to(dtype))
    else:
        read = partial(_rounded, source, dtype)
    inputs = ["input_ids", *["token_type_ids"] * (shape.segments > 1), "attention_mask"]
    with new_folder(out) as folder:
        tokenizer.with_settings(model_input_names=inputs).save(folder)
        (folder / "README.md").write_text(model_card(shape, model.size, training), encoding="utf-8")
        if without_equal(shape):
            own = {k: Promised(tuple(x.shape), dtype, partial(read, k)) for k, x in weights.items()}
            write_shards(own, folder)
            content = {"architecture": shape.model_dump(mode="json")}
            write_record(folder / "config.json", "architecture", ARCHITECTURE_VERSION, content)
        else:
            _write_for_transformers(model, tokenizer, read, dtype, folder)
            difference = check_logits(model, folder, str(out), read=source and read)
        stamp = {"config_sha256": file_digest(folder / "config.json"), "training": dict(training)}
        write_record(folder / STAMP, "model", STAMP_VERSION, stamp)
    return difference
