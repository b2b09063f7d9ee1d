"""TencentPretrain's command lines, its files, and the objects of its `utils` under their names.

The names in `__all__` are the public interface. Each is imported on first use.
"""

from importlib import import_module
from typing import Any

_PROCESSORS = (
    "Bert Lm Mlm Bilm Albert Mt T5 Gsg Bart Cls Prefixlm ClsMlm Vit Vilt Clip S2t Beit Dalle "
    "LlmSft LlmPretrain"
)
_TOKENIZERS = "Char Space Bert BPE XLMRoberta Image TextImage Virtual HFPreTrained"
_WARMED = "constant linear cosine cosine_with_hard_restarts polynomial_decay inverse_square_root"
_HOMES = {
    "tokenizers": ["str2tokenizer", *(f"{x}Tokenizer" for x in ["", *_TOKENIZERS.split()])],
    "loaders": [
        *("str2dataset", "str2dataloader"),
        *(x + kind for x in ["", *_PROCESSORS.split()] for kind in ("Dataset", "Dataloader")),
    ],
    "activations": ["str2act", "gelu", "gelu_fast", "relu", "silu", "linear"],
    "optimizers": [
        *("str2optimizer", "AdamW", "Adafactor"),
        *("str2scheduler", "get_constant_schedule", "get_tri_stage_schedule"),
        *(f"get_{x}_schedule_with_warmup" for x in _WARMED.split()),
    ],
    "adversaries": ["str2adv", "FGM", "PGD"],
}
_BASES = ("Tokenizer", "Dataset", "Dataloader")  # which must not hide those of torch
__all__ = [name for names in _HOMES.values() for name in names if name not in _BASES]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
