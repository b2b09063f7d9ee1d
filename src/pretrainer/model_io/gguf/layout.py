"""Describes what a GGUF file holds, and which settings of a model it can hold."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.arrays import LazyArray
from pretrainer.model_io.mapping.hf_config import TRAINING_SETTINGS
from pretrainer.models.architecture import Architecture

Metadata = dict[str, bool | int | float | str | list[float]]
SIZES = ("vocab_size", "max_positions", "width", "layers", "heads", "kv_heads", "head_width")
# Every file can hold any value of these settings. The last ones only act in layers that it lacks.
_ALWAYS_FREE = {
    *(*SIZES, *TRAINING_SETTINGS, "family", "ffn_width", "norm_eps", "unequal"),
    *("sinusoids", "relative_buckets", "relative_distance", "local_rope_base", "local_distance"),
    *("kernel_size", "block_size", "share_embedding", "head_transform", "classifier", "pooling"),
}


@dataclass
class Layout:
    """A model as one of llama.cpp's architectures. Its tensors have not been read yet."""

    architecture: str  # llama.cpp's name for it
    context_length: int
    # Each key goes below the architecture's name, unless it starts with a slash.
    metadata: Metadata = field(default_factory=dict)
    tensors: dict[str, LazyArray] = field(default_factory=dict)
    # The shape in the file of each tensor whose array has the first two axes flattened.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what users should know, in whole sentences

    def limit_context(self, length: int, reason: str) -> None:
        """Shorten the context to the length within which the runtime computes the same model."""
        if length < self.context_length:
            self.notes.append(
                f"{reason}, so the file's context is {length:,} tokens instead of "
                f"{self.context_length:,}. Within it, the model is unchanged."
            )
            self.context_length = length


def refusal(reason: str, fix: str = "Export it to a folder instead.") -> UserError:
    return UserError(f"This model cannot be written as GGUF: {reason}. {fix}")


def _spelled(value: Any) -> str:
    """Write a setting's value as in a config."""
    if isinstance(value, tuple) and len(value) < 2:
        value = value[0] if value else "none"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def require_settings(
    arch: Architecture, runtime: str, fixed: Mapping[str, Any], free: Collection[str]
) -> None:
    """Refuse a model that llama.cpp's architecture `runtime` does not compute.

    The settings in `free` may have any value, and those in `fixed` must have the one given there.
    Every other setting must have its default, so a new one is refused until it is listed.
    """
    expected = Architecture.default_settings() | dict(fixed)
    for key, value in arch.settings().items():
        if key not in _ALWAYS_FREE and key not in free and value != expected.get(key):
            raise refusal(
                f"it has model.{key}={_spelled(value)}, and the nearest architecture in llama.cpp, "
                f"{runtime}, needs {_spelled(expected.get(key))}"
            )
