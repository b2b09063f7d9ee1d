"""Reading and writing the folder of a model that runs as its own class."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import write_json
from pretrainer.model_io.mapping.hf_config import with_dtype
from pretrainer.model_io.mapping.state_dict import OLD_NAMES
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import WeightReader
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.hf_wrapper.model import INNER, config_of, kind_of, model_class, quietly

_OTHER_HEADS = re.compile(r"(^|\.)(pooler|seq_relationship)\.")


def from_weights(
    kind: Any, config: Any, stored: Mapping[str, Tensor], place: str, dtype: Any = None
) -> Any:
    """Let a class load `stored`, which it may rename and join, and refuse a loose fit.

    In their own dtype, weights from safetensors stay mapped from their files.
    """
    weights = dict(stored)
    dtype = dtype or next(
        (x.dtype for x in weights.values() if x.is_floating_point()), torch.float32
    )
    options = {"dtype": dtype, "key_mapping": OLD_NAMES, "ignore_mismatched_sizes": True}
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            model, found = kind.from_pretrained(
                None, config=config, state_dict=weights, output_loading_info=True, **options
            )
    except Exception as error:  # each class has checks of its own
        raise UserError(
            f"{kind.__name__} cannot load {place}: {first_line(error)}. Check its files."
        ) from None
    faults = {
        "it lacks": found["missing_keys"],
        "it has another shape of": [entry[0] for entry in found["mismatched_keys"]],
        "it has the unexpected": [
            x for x in found["unexpected_keys"] if not _OTHER_HEADS.search(x)
        ],
    }
    for fault, names in faults.items():
        if names:
            raise UserError(
                f"{place} does not match its config.json: {fault} {', '.join(sorted(names)[:3])}"
                f"{' and more' * (len(names) > 3)}. Use the config and the weights of one and the "
                "same language model."
            )
    return model


def read_foreign(arch: Architecture, stored: Mapping[str, Tensor], place: str) -> WeightReader:
    kind, model = model_class(arch.family, kind_of(arch)), build_on_meta(arch)
    loaded = from_weights(kind, config_of(arch), stored, place)
    weights, ours = loaded.state_dict(), dict(model.named_parameters(remove_duplicate=False))
    first = {id(weight): name.removeprefix(INNER) for name, weight in model.named_parameters()}
    buffers = dict(model.named_buffers())
    for name, tensor in weights.items():
        if INNER + name not in ours and not torch.equal(tensor, buffers.get(INNER + name, tensor)):
            raise UserError(
                f"{place} stores whole numbers in {name}, which Pretrainer's checkpoints cannot "
                "hold. Use another model."
            )
        twin = weights[first[id(ours[INNER + name])]] if INNER + name in ours else tensor
        if twin.data_ptr() != tensor.data_ptr() and not torch.equal(twin, tensor):
            raise UserError(
                f"{place}: config.json ties {name} to the embeddings, but they differ. "
                "Set tie_word_embeddings to false there."
            )
    return lambda name: weights[name.removeprefix(INNER)]


def write_foreign(
    arch: Architecture,
    read: WeightReader,
    ids: Mapping[str, Any],
    dtype: torch.dtype,
    folder: Path,
    shard_bytes: int,
) -> Any:
    """Let the class save itself, under the names that it stores. Return the rounded model.

    `ids` are the special tokens that its config does not have yet.
    """
    model: Any = build_with_weights(arch, read)
    exact = list(model.inner._keep_in_fp32_modules_strict or ())  # `transformers` never rounds them
    with quietly():
        weights = model.inner.state_dict()
        for name, tensor in weights.items():
            if tensor.is_floating_point() and not any(part in name for part in exact):
                weights[name] = tensor.to(dtype)
                tensor.copy_(weights[name])
        for name in model.inner.all_tied_weights_keys:
            weights.pop(name, None)
        stock = type(model.inner).__module__.startswith("transformers.")
        if "auto_map" in vars(model.inner.config) and not stock:  # its code goes with it
            type(model.inner).register_for_auto_class("AutoModelForCausalLM")
        model.inner.save_pretrained(folder, state_dict=weights, max_shard_size=shard_bytes)
    config = json.loads((folder / "config.json").read_bytes())
    # Its pad token may decide the positions, so it stays the one that it was trained with.
    config |= {key: ids[key] for key in ids.keys() & config.keys() - {"pad_token_id"}}
    classes = config.pop("auto_map", None) or {}
    files = {auto: folder / f"{str(x).partition('.')[0]}.py" for auto, x in classes.items()}
    if kept := {auto: classes[auto] for auto, file in files.items() if file.is_file()}:
        config["auto_map"] = kept
    write_json(folder / "config.json", with_dtype(config, str(dtype).removeprefix("torch.")))
    return model.eval()
