"""Reads and writes the weights of a model that uses the `transformers` implementation."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import write_json
from pretrainer.model_io.lazy_concatenation import LazyConcatenation, read_box
from pretrainer.model_io.mapping.hf_config import with_dtype
from pretrainer.model_io.mapping.weight_names import OLD_NAMES, list_names
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import SliceReader, WeightReader
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.hf_wrapper.model import (
    INNER_PREFIX,
    hf_config_of,
    hf_model_kind,
    model_class,
    quiet_transformers,
)

_OTHER_HEADS = re.compile(r"(^|\.)(pooler|seq_relationship)\.")
_EXPERT = re.compile(r"\.experts\.\d+\.")


def load_hf_model(
    hf_class: Any, config: Any, stored: Mapping[str, Tensor], place: str, dtype: torch.dtype
) -> Any:
    """Load `stored` into a `transformers` class, and raise a UserError unless they match.

    The class may rename and fuse weights as it loads them. Those that are stored in `dtype` stay
    memory-mapped. `place` names the model in errors.
    """
    weights = dict(stored)
    options = {"dtype": dtype, "key_mapping": OLD_NAMES, "ignore_mismatched_sizes": True}
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            model, info = hf_class.from_pretrained(
                None, config=config, state_dict=weights, output_loading_info=True, **options
            )
    except Exception as error:  # each class raises its own kinds of error
        raise UserError(
            f"{hf_class.__name__} cannot load {place}: {first_line(error)}. Check its files."
        ) from None
    faults = {
        "it lacks": info["missing_keys"],
        "it has another shape of": [entry[0] for entry in info["mismatched_keys"]],
        "it has the unexpected": [
            key for key in info["unexpected_keys"] if not _OTHER_HEADS.search(key)
        ],
    }
    for fault, names in faults.items():
        if names:
            raise UserError(
                f"{place} does not match its config.json: {fault} {list_names(names)}. Use the "
                "config and the weights of one and the same language model."
            )
    return model


def _state_dict(arch: Architecture, stored: Mapping[str, Tensor], place: str) -> dict[str, Tensor]:
    """Return the weights as the `transformers` class names and fuses them, unread and unrounded."""
    hf_class = model_class(arch.family, hf_model_kind(arch))
    tensors = dict(stored)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    sizes = Counter[torch.dtype]()
    for tensor in floats.values():
        sizes[tensor.dtype] += tensor.numel()
    dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    tensors |= {name: LazyConcatenation.of(x) for name, x in floats.items() if _EXPERT.search(name)}
    model = load_hf_model(hf_class, hf_config_of(arch), tensors, place, dtype)
    weights = model.state_dict()
    for name, tensor in floats.items():
        if tensor.dtype == dtype or name.endswith(".inv_freq"):  # classes recompute that buffer
            continue
        # The class has cast this one, so put it back. If it has been renamed, only fp32 is safe.
        spellings = [x for x in (name, f"{model.base_model_prefix}.{name}") if x in weights]
        if not spellings or weights[spellings[0]].shape != tensor.shape:
            if torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
                continue
            return load_hf_model(
                hf_class, hf_config_of(arch), stored, place, torch.float32
            ).state_dict()
        cast = weights[spellings[0]]
        weights |= {key: tensor for key, x in weights.items() if _is_same_memory(x, cast)}
    return weights


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    return first is second or first.data_ptr() == second.data_ptr() != 0  # 0 if it is lazy


def read_wrapped_weights(
    arch: Architecture, stored: Mapping[str, Tensor], place: str, check_ties: bool = True
) -> SliceReader:
    """Return a reader of a wrapped model's weights, after checking its buffers and ties."""
    model = build_on_meta(arch)
    weights = _state_dict(arch, stored, place)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A tied weight has several names, of which `named_parameters` yields the first.
    first_name = {
        id(weight): name.removeprefix(INNER_PREFIX) for name, weight in model.named_parameters()
    }
    buffers = dict(model.named_buffers())
    for name, tensor in weights.items():
        parameter = parameters.get(INNER_PREFIX + name)
        if parameter is None and not torch.equal(tensor, buffers.get(INNER_PREFIX + name, tensor)):
            raise UserError(
                f"{place} stores integers in {name}, which Pretrainer's checkpoints cannot "
                "hold. Use another model."
            )
        tied = tensor if parameter is None else weights[first_name[id(parameter)]]
        if check_ties and not _is_same_memory(tied, tensor) and not torch.equal(tied, tensor):
            raise UserError(
                f"{place}: config.json ties {name} to the embeddings, but they differ. "
                "Set tie_word_embeddings to false there."
            )
    return lambda name, box=None: read_box(weights[name.removeprefix(INNER_PREFIX)], box)


def write_wrapped_model(
    arch: Architecture,
    read: WeightReader,
    ids: Mapping[str, Any],
    dtype: torch.dtype,
    folder: Path,
    shard_bytes: int,
) -> Any:
    """Save a wrapped model with `save_pretrained`, and return it with weights rounded to `dtype`.

    `ids` are the special token ids that its config does not have yet.
    """
    model: Any = build_with_weights(arch, read)
    fp32_modules = list(model.inner._keep_in_fp32_modules_strict or ())  # these are never cast
    with quiet_transformers():
        weights = model.inner.state_dict()
        for name, tensor in weights.items():
            if tensor.is_floating_point() and not any(part in name for part in fp32_modules):
                weights[name] = tensor.to(dtype)
                tensor.copy_(weights[name])
        for name in model.inner.all_tied_weights_keys:
            weights.pop(name, None)
        is_stock = type(model.inner).__module__.startswith("transformers.")
        if "auto_map" in vars(model.inner.config) and not is_stock:  # also save its Python code
            type(model.inner).register_for_auto_class("AutoModelForCausalLM")
        model.inner.save_pretrained(folder, state_dict=weights, max_shard_size=shard_bytes)
    config = json.loads((folder / "config.json").read_bytes())
    # The pad token may determine the positions, so keep the one that the model was trained with.
    config |= {key: ids[key] for key in ids.keys() & config.keys() - {"pad_token_id"}}
    classes = config.pop("auto_map", None) or {}
    files = {
        auto: folder / f"{str(target).partition('.')[0]}.py" for auto, target in classes.items()
    }
    if kept := {auto: classes[auto] for auto, file in files.items() if file.is_file()}:
        config["auto_map"] = kept
    write_json(folder / "config.json", with_dtype(config, str(dtype).removeprefix("torch.")))
    return model.eval()
