"""Finds out whether a model can isolate the documents that are packed into one sequence."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.models.hf_wrapper.model import HFModel, quiet_transformers

STAND_IN_VOCABULARY = 32


def can_isolate(arch: Architecture) -> bool:
    """Return whether each packed document can get the same outputs as it would alone.

    Recurrent and convolutional encoders carry their state along the sequence. A `transformers`
    class does not declare whether it can, so a cheap stand-in for the model is tested.
    """
    if not arch.is_causal_lm:
        return False
    if not arch.hf_model:
        return arch.encoder == "transformer"
    try:
        with quiet_transformers():
            return _stand_in(arch).keeps_documents_apart()
    except Exception:  # a class that does not take packed rows may fail in any way
        return False


def _stand_in(arch: Architecture) -> HFModel:
    """Build a cheap version of the model, with a tiny vocabulary and each type of block.

    All its weights are views of the same random numbers, so they take little memory.
    """
    assert arch.hf_model is not None
    config = json.dumps(_with_few_tokens(json.loads(arch.hf_model.config)))
    spec = arch.hf_model.replace(config=config)
    model = HFModel(arch.merged.with_settings(foreign=spec, vocab_size=STAND_IN_VOCABULARY))
    model.inner.set_experts_implementation("eager")  # which reads one expert's matrix at a time
    _drop_repeated_blocks(model.inner)
    largest = max(weight.shape[-2:].numel() for weight in model.parameters())
    noise = torch.randn(largest, generator=torch.Generator().manual_seed(0))
    matrices = noise * arch.hidden_size**-0.5
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            values = _view(matrices, weight) if weight.ndim > 1 else 1 + _view(noise, weight) / 10
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    return model


def _view(numbers: Tensor, like: Tensor) -> Tensor:
    """View `numbers` in the shape of `like`. A stack of matrices repeats one matrix."""
    size = like.shape[-2:]
    return numbers[: size.numel()].view(size).expand(like.shape)


def _with_few_tokens(config: dict[str, Any]) -> dict[str, Any]:
    changed = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            changed[key] = _with_few_tokens(value)
        elif key == "vocab_size":
            changed[key] = STAND_IN_VOCABULARY
        elif key == "pad_token_id" and value is not None and value >= STAND_IN_VOCABULARY:
            changed[key] = 0
    return changed


def _drop_repeated_blocks(model: Any) -> None:
    """Delete the blocks after the last one of a new type, but keep at least two."""
    config = model.config.get_text_config()
    count = getattr(config, "num_hidden_layers", None)
    stacks = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    ]
    if len(stacks) == 1:
        block_types = [tuple(map(type, block.modules())) for block in stacks[0]]
        del stacks[0][max(1, *map(block_types.index, block_types)) + 1 :]
