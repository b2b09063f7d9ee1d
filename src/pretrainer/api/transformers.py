"""Creates and loads plain `transformers` objects, preferring classes from `register_model`."""

import os
from typing import Any

from pretrainer.api import Name


def init_model(model_name: str, **config: Any) -> Any:
    """Return a randomly initialized `transformers` model of a model type, such as "gpt2".

    Keyword arguments override the defaults of the type's config class, as in `hidden_size=256`.
    """
    from pretrainer.model_io.load import auto_classes

    return auto_classes.init_model(model_name, config)


def load_model(name_or_path: Name, *, trust_remote_code: bool = False) -> Any:
    """Return a `transformers` model in fp32, from a Hub name, a model folder or a finished run.

    Pickled weights are read without executing them. `trust_remote_code` allows running the Python
    code that comes with the model.
    """
    from pretrainer.model_io.load import auto_classes

    return auto_classes.load_model(os.fspath(name_or_path), trust_remote_code)


def load_tokenizer(name_or_path: Name, *, trust_remote_code: bool = False) -> Any:
    """Return a `transformers` tokenizer, from a Hub name, a model folder or a finished run.

    It pads on the left, using the EOS token if it has no padding token.
    """
    from pretrainer.model_io.load import auto_classes

    return auto_classes.load_tokenizer(os.fspath(name_or_path), trust_remote_code)
