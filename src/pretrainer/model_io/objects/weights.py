"""Reads the config and the weights of a `transformers` model in memory, without changing it.

`save_pretrained` would edit the model's config, and would save only the adapters of a `peft` model.
So a second model is built from the config on the meta device. It says which weights there must be,
and shows any change to the layers that a config cannot express.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from pretrainer.core.errors import UserError
from pretrainer.core.objects import is_instance
from pretrainer.model_io.weight_writer import LazyTensor

_MERGE_FIRST = "Pass the result of its merge_and_unload()."


class _Layer(NamedTuple):
    """A module without its wrappers."""

    module: Any
    adapted: Any  # the `peft` layer around it, if that has adapters to merge


def unwrap(module: Any) -> Any:
    """Remove the wrappers of `torch.compile`, DDP, activation checkpointing and `peft`."""
    children = getattr(module, "_modules", {})
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in children:
            return unwrap(children[name])
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    if is_instance(module, "peft", "PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise UserError("a learned prompt cannot be merged into weights. Pass its base model.")
        return unwrap(module.get_base_model())
    if is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        is_replaced = active and not module.disable_adapters
        return module.modules_to_save[active[0]] if is_replaced else module.original_module
    return module


def _layers(module: Any, name: str = "") -> Iterator[tuple[str, _Layer]]:
    module, adapted = unwrap(module), None
    if is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        adapted = None if module.merged or module.disable_adapters else module
        module = module.get_base_layer()
    yield name, _Layer(module, adapted)
    for child_name, child in module._modules.items():  # `named_children` omits shared modules
        if child is not None:
            yield from _layers(child, f"{name}.{child_name}".removeprefix("."))


def _require_plain_weights(model: Any) -> None:
    if getattr(model.config, "quantization_config", None):
        raise UserError("it is quantized, and cannot be trained. Load it without quantization.")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise UserError(
                f"{name} has no values, since it is on the meta device or offloaded. Load the "
                "model without a device_map, or pass its name."
            )
        if type(weight.data) is not Tensor or not weight.is_floating_point():
            raise UserError(f"{name} is quantized or sharded. Pass a model with ordinary weights.")


def _build_on_meta(model: Any, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return type(model)(config)


def _require_same_layers(layers: dict[str, _Layer], blank: Any) -> None:
    """Raise unless the config builds the model's layers. BERT's pooler is optional."""
    expected = {name: type(layer.module).__name__ for name, layer in _layers(blank)}
    for name in expected | layers:
        built = expected.get(name, "nothing")
        found = type(layers[name].module).__name__ if name in layers else "nothing"
        if found != built and not (found == "nothing" and "pooler" in name.split(".")):
            is_peft = name in layers and type(layers[name].module).__module__.startswith("peft.")
            fix = _MERGE_FIRST if is_peft else "Change the config to match, or undo the change."
            raise UserError(f"it has {found} as {name}, where its config builds {built}. {fix}")


def _merged_weight(adapted: Any, attribute: str) -> Tensor:
    layer = copy.deepcopy(adapted)
    layer.merge()
    return getattr(layer.get_base_layer(), attribute).detach()


def _current_weights(layers: dict[str, _Layer], blank: Any) -> dict[str, tuple[Tensor, Any]]:
    """Return each weight's tensor, and the function that merges its adapters if it has any."""
    weights = {}
    for name, expected in blank.state_dict().items():
        parent, _, attribute = name.rpartition(".")
        if parent not in layers or name in (blank._keys_to_ignore_on_save or ()):
            continue
        module, adapted = layers[parent]
        tensor = getattr(module, attribute, None)
        if tensor is None or tensor.shape != expected.shape:
            shape = "no values" if tensor is None else f"the shape {list(tensor.shape)}"
            raise UserError(
                f"{name} has {shape}, where its config gives {list(expected.shape)}. Change the "
                "config to match."
            )
        merge = partial(_merged_weight, adapted, attribute) if adapted else None
        weights[name] = (tensor.detach(), merge)
    return weights


def _drop_tied(weights: dict[str, tuple[Tensor, Any]], blank: Any) -> None:
    """Remove the weights that loading ties to others. If they differ, untie the config."""
    ties = {
        target: source
        for target, source in blank.all_tied_weights_keys.items()
        if target in weights and source in weights
    }

    def is_tied(target: str, source: str) -> bool:
        (first, merge_first), (second, merge_second) = weights[target], weights[source]
        if merge_first or merge_second:
            return False
        return first.data_ptr() == second.data_ptr() or torch.equal(first.cpu(), second.cpu())

    tied = [target for target, source in ties.items() if is_tied(target, source)]
    # An encoder-decoder's key also ties its two embedding matrices, and T5's scales the logits.
    if len(tied) < len(ties) and not blank.config.is_encoder_decoder:
        blank.config.tie_word_embeddings = False
        return
    for target in tied:
        del weights[target]


def read_model(model: Any) -> tuple[Any, dict[str, LazyTensor]]:
    """Return a copy of a model's config, and its weights as `save_pretrained` would name them.

    Adapters are merged one layer at a time, when a weight is read.
    """
    _require_plain_weights(model)
    layers = dict(_layers(model))
    blank = _build_on_meta(model, copy.deepcopy(model.config))
    _require_same_layers(layers, blank)
    weights = _current_weights(layers, blank)
    _drop_tied(weights, blank)
    tensors = {name: tensor for name, (tensor, _) in weights.items()}
    merges = {id(tensor): merge for tensor, merge in weights.values() if merge}
    stored = {
        name: LazyTensor(tuple(tensor.shape), tensor.dtype, merges.pop(id(tensor), tensor.detach))
        for name, tensor in sorted(revert_weight_conversion(blank, tensors).items())
    }
    if merges:
        raise UserError(f"it has adapters on weights that are stored in parts. {_MERGE_FIRST}")
    blank.config.dtype = model.dtype
    blank.config.architectures = [type(model).__name__]
    return blank.config, stored
