"""What the logit check needs for a mixture of experts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pretrainer.model_io.mapping.expert_names import expert_names
from pretrainer.model_io.mapping.expert_weights import fuse_experts
from pretrainer.model_io.mapping.weight_names import current_names
from pretrainer.models.architecture import Architecture

TIE = 1e-4  # router logits that are this close may be ordered either way by rounding


def weights_in_memory(
    arch: Architecture, stored: Mapping[str, Tensor]
) -> dict[str, Callable[[], Tensor]]:
    """Return a reader for each weight by its name in the HF class, in which experts are fused."""
    keys = current_names(arch, stored)
    readers: dict[str, Any] = {name: partial(stored.__getitem__, key) for name, key in keys.items()}
    by_fused_name = defaultdict(list)
    for names in expert_names(arch):
        by_fused_name[names.fused].append(names)
    for name, parts in by_fused_name.items():
        readers.setdefault(name, partial(fuse_experts, parts, lambda x: stored[keys[x]]))
    return readers


@contextmanager
def ties_broken_alike(model: Any, reference: Any) -> Iterator[None]:
    """Where two experts score almost the same, let `model` choose as `reference` did before it.

    A large model has such a tie for some token of the probe, and the other expert would change that
    token's logits by more than the tolerance.
    """
    chosen: dict[int, Tensor] = {}

    def record(layer: int, router: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        chosen[layer] = outputs[2]

    def favour(layer: int, router: Any, inputs: Any, logits: Tensor) -> Tensor:
        expected = chosen[layer].to(logits.device)
        own = logits.topk(expected.shape[1]).indices
        zeros = torch.zeros_like(logits)
        return logits + (zeros.scatter(1, expected, TIE) - zeros.scatter(1, own, TIE))

    with ExitStack() as hooks:
        for layer in model.arch.sparse_layers:
            hf_router = reference.base_model.layers[layer].mlp.gate
            router = model.encoder.blocks[layer].ffn.router
            hooks.enter_context(hf_router.register_forward_hook(partial(record, layer)))
            hooks.enter_context(router.register_forward_hook(partial(favour, layer)))
        yield
