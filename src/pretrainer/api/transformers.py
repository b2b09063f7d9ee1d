"""Plain `transformers` objects, with custom classes before the stock ones."""

import os
from typing import Any

from pretrainer.api import Name


def init_model(model_name: str, **config: Any) -> Any:
    """Build a model type, such as `gpt2`, with random weights. `config` overrides its defaults."""
    from pretrainer.model_io.load import auto_classes

    return auto_classes.init_model(model_name, config)


def load_model(name_or_path: Name, *, trust_remote_code: bool = False) -> Any:
    """Load a Hub model, a folder or a finished run, in fp32. Pickles are never executed."""
    from pretrainer.model_io.load import auto_classes

    return auto_classes.load_model(os.fspath(name_or_path), trust_remote_code)


def load_tokenizer(name_or_path: Name, *, trust_remote_code: bool = False) -> Any:
    """Load a tokenizer that pads on the left, with its EOS token if it has no pad token."""
    from pretrainer.model_io.load import auto_classes

    return auto_classes.load_tokenizer(os.fspath(name_or_path), trust_remote_code)
