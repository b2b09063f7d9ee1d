"""Pairs a mixture's native expert weights with those of `transformers`. This does not import torch.

A file has either a matrix for each expert, or the fused tensors that the class holds in memory:
`gate_up_proj` of (experts, 2 * inner, hidden), and `down_proj` of (experts, hidden, inner).
"""

from collections.abc import Collection
from typing import NamedTuple

from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES


class ExpertNames(NamedTuple):
    """One native weight, which has all experts' matrices below each other, and its HF names."""

    native: str
    shape: tuple[int, int]  # of one expert's matrix
    separate: tuple[str, ...]  # by expert
    fused: str
    part: int = 0  # each expert's rows in the fused tensor are cut into `parts`, and this is one
    parts: int = 1

    @property
    def fused_shape(self) -> tuple[int, int, int]:
        return len(self.separate), self.parts * self.shape[0], self.shape[1]

    @property
    def fused_rows(self) -> slice:
        return slice(self.part * self.shape[0], (self.part + 1) * self.shape[0])

    def in_file(self, stored: Collection[str]) -> tuple[str, ...]:
        """Return the names that a file with the weights `stored` must have."""
        return (self.fused,) if self.fused in stored else self.separate


def expert_names(arch: Architecture) -> list[ExpertNames]:
    """List the model's expert weights. The HF names are those that `current_names` gives."""
    names = HF_FAMILIES[arch.family].experts
    if names is None:
        return []
    hidden, inner = arch.hidden_size, arch.moe.intermediate_size
    weights = []
    for layer in arch.sparse_layers:
        prefix = f"model.layers.{layer}.mlp.experts"
        for key, shape, fused, *place in (
            ("gate", (inner, hidden), "gate_up_proj", 0, 2),
            ("up", (inner, hidden), "gate_up_proj", 1, 2),
            ("output", (hidden, inner), "down_proj", 0, 1),
        ):
            experts = range(arch.moe.num_experts)
            separate = tuple(f"{prefix}.{x}.{getattr(names, key)}.weight" for x in experts)
            native = f"encoder.blocks.{layer}.ffn.experts.{key}"
            weights.append(ExpertNames(native, shape, separate, f"{prefix}.{fused}", *place))
    return weights


def name_in_memory(arch: Architecture, name: str) -> str:
    """Give a mixture's feed-forward layer the name that it has in the HF class."""
    names = HF_FAMILIES[arch.family].experts
    return name.replace(f".{names.module}.", ".mlp.") if names else name


def name_in_file(arch: Architecture, name: str) -> str:
    """Undo `name_in_memory`, as `save_pretrained` does."""
    names = HF_FAMILIES[arch.family].experts
    return name.replace(".mlp.", f".{names.module}.") if names else name
