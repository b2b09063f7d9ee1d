"""Runs TencentPretrain's command lines, reads its files, and provides `tencentpretrain.utils`.

`scripts` maps each script's name to a function in `commands/`. `flags` and `settings` parse the
script's flags, and the `*_keys` modules translate them into Pretrainer config keys. `formats/`
reads checkpoints and datasets. `objects/` defines the names in `__all__`, which are imported on
first use.
"""

from importlib import import_module
from typing import Any

_PROCESSORS = (
    "Bert Lm Mlm Bilm Albert Mt T5 Gsg Bart Cls Prefixlm ClsMlm Vit Vilt Clip S2t Beit Dalle "
    "LlmSft LlmPretrain"
)
_TOKENIZERS = "Char Space Bert BPE XLMRoberta Image TextImage Virtual HFPreTrained"
_SCHEDULES = "constant linear cosine cosine_with_hard_restarts polynomial_decay inverse_square_root"
_NAMES_BY_MODULE = {
    "tokenizer_classes": [
        *("str2tokenizer", "Tokenizer"),
        *(f"{name}Tokenizer" for name in _TOKENIZERS.split()),
    ],
    "dataloaders": [
        *("str2dataset", "str2dataloader", "Dataset", "Dataloader"),
        *(name + base for name in _PROCESSORS.split() for base in ("Dataset", "Dataloader")),
    ],
    "activations": ["str2act", "gelu", "gelu_fast", "relu", "silu", "linear"],
    "optimizers": [
        *("str2optimizer", "AdamW", "Adafactor"),
        *("str2scheduler", "get_constant_schedule", "get_tri_stage_schedule"),
        *(f"get_{name}_schedule_with_warmup" for name in _SCHEDULES.split()),
    ],
    "adversarial": ["str2adv", "FGM", "PGD"],
}
# `import *` leaves out the base classes, so that they do not shadow torch's.
_BASES = ("Tokenizer", "Dataset", "Dataloader")
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names if name not in _BASES]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.objects.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
