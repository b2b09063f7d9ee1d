"""Pretrainer: raw files go in, and a model that `transformers` loads comes out.

The names in `__all__` are the public interface. Each is imported on first use.
"""

from typing import TYPE_CHECKING, Any

from pretrainer.core.version import __version__ as __version__

if TYPE_CHECKING:
    from pretrainer.api.branch import branch
    from pretrainer.api.cache import list_cache, prune_cache
    from pretrainer.api.checkpoints import average, convert, export, inspect, push, replace_pickles
    from pretrainer.api.comparison import compare
    from pretrainer.api.curation import curate
    from pretrainer.api.evaluation import evaluate, write_cases
    from pretrainer.api.inference import chat, embed, fill_mask, generate
    from pretrainer.api.prediction import predict
    from pretrainer.api.sweep import sweep
    from pretrainer.api.tokenizers import extend_tokenizer, train_tokenizer
    from pretrainer.api.training import doctor, finetune, plan, prepare, preview, train
    from pretrainer.api.transformers import init_model, load_model, load_tokenizer
    from pretrainer.api.vocab import (
        adapt_vocabulary,
        build_vocabulary,
        compare_vocabularies,
        nearest_words,
        write_vectors,
    )
    from pretrainer.core.errors import PretrainerError, UserError
    from pretrainer.models.hf_wrapper.registry import register_model
    from pretrainer.objectives.base import Objective
    from pretrainer.objectives.config import register_objective
    from pretrainer.training.callbacks.base import Callback, RunContext
    from pretrainer.training.config import Config

__all__ = [
    "Callback",
    "Config",
    "Objective",
    "PretrainerError",
    "RunContext",
    "UserError",
    "adapt_vocabulary",
    "average",
    "branch",
    "build_vocabulary",
    "chat",
    "compare",
    "compare_vocabularies",
    "convert",
    "curate",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "extend_tokenizer",
    "fill_mask",
    "finetune",
    "generate",
    "init_model",
    "inspect",
    "list_cache",
    "load_model",
    "load_tokenizer",
    "nearest_words",
    "plan",
    "predict",
    "prepare",
    "preview",
    "prune_cache",
    "push",
    "register_model",
    "register_objective",
    "replace_pickles",
    "sweep",
    "train",
    "train_tokenizer",
    "write_cases",
    "write_vectors",
]
_MODULES = {
    "api.branch": "branch",
    "api.cache": "list_cache prune_cache",
    "api.checkpoints": "average convert export inspect push replace_pickles",
    "api.comparison": "compare",
    "api.curation": "curate",
    "api.transformers": "init_model load_model load_tokenizer",
    "api.prediction": "predict",
    "api.training": "doctor finetune plan prepare preview train",
    "api.sweep": "sweep",
    "api.evaluation": "evaluate write_cases",
    "api.inference": "chat embed fill_mask generate",
    "api.tokenizers": "extend_tokenizer train_tokenizer",
    "api.vocab": (
        "adapt_vocabulary build_vocabulary compare_vocabularies nearest_words write_vectors"
    ),
    "core.errors": "PretrainerError UserError",
    "models.hf_wrapper.registry": "register_model",
    "objectives.base": "Objective",
    "objectives.config": "register_objective",
    "training.callbacks.base": "Callback RunContext",
    "training.config": "Config",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module 'pretrainer' has no attribute {name!r}")
    defined_in = next(module for module, names in _MODULES.items() if name in names.split())
    return getattr(import_module(f"pretrainer.{defined_in}"), name)


def __dir__() -> list[str]:
    return __all__
