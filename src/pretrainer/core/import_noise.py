"""Drops the warnings that importing torchao logs.

Wherever torchao is installed, `transformers` imports it with its first model, whether or not the
run uses float8. The warnings are about quantization kernels, which Pretrainer never calls.
"""

import logging

_NOISE = {  # a logger, and parts of the messages to drop
    "torchao": ("Failed to load", "Skipping import of cpp extensions"),
    "torchao.kernel.intmm": ("Detected no triton",),
    "torch.utils._pytree": ("Calling register_constant() on Enum subclasses",),
}


def _is_wanted(record: logging.LogRecord) -> bool:
    return not any(part in record.getMessage() for part in _NOISE[record.name])


def silence_torchao_import() -> None:
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_wanted)
