"""Pretrainer: raw files go in, and a model that `transformers` loads comes out.

The names in `__all__` are the public interface. Each is imported on first use.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pretrainer.api import (
        convert,
        embed,
        evaluate,
        export,
        fill_mask,
        generate,
        inspect,
        plan,
        prepare,
        preview,
        train,
        train_tokenizer,
    )
    from pretrainer.core.errors import PretrainerError, UserError
    from pretrainer.objectives.base import Objective
    from pretrainer.objectives.config import register_objective
    from pretrainer.training.config import Config

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Objective",
    "PretrainerError",
    "UserError",
    "convert",
    "embed",
    "evaluate",
    "export",
    "fill_mask",
    "generate",
    "inspect",
    "plan",
    "prepare",
    "preview",
    "register_objective",
    "train",
    "train_tokenizer",
]
_HOMES = {
    "Config": "training.config",
    "PretrainerError": "core.errors",
    "UserError": "core.errors",
    "Objective": "objectives.base",
    "register_objective": "objectives.config",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module 'pretrainer' has no attribute {name!r}")
    return getattr(import_module(f"pretrainer.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
