"""Checks that come before a run. They need no torch, so they fail fast."""

import importlib.util
import inspect
from collections.abc import Sequence

from pretrainer.core.errors import UserError, missing_extra, suggest
from pretrainer.core.files import user_path, value_digest
from pretrainer.parallel.comm import Comm
from pretrainer.tokenization.processor import Processor
from pretrainer.training.callbacks.base import BuiltinCallback, Callback
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.inputs.tokenizer import named_tokenizers
from pretrainer.training.run_dir.manifest import describe_data


def require_extras(config: Config) -> None:
    """Raise if the config asks for an experiment tracker or for float8 without its package."""
    for name in ("tensorboard", "wandb"):
        if getattr(config.log, name) and importlib.util.find_spec(name) is None:
            raise missing_extra(f"log.{name}", name)
    require_float8_extra(config)


def require_float8_extra(config: Config) -> None:
    if config.train.fp8 and importlib.util.find_spec("torchao") is None:
        raise missing_extra("train.fp8", "fp8")


def _check_hooks(callback: Callback) -> None:
    """Raise for a method that looks like a hook but would never be called, or could not be."""
    base = BuiltinCallback if isinstance(callback, BuiltinCallback) else Callback
    prefixes = ("on_", "before_", "after_")
    hooks = [name for name in dir(base) if name.startswith(prefixes)]
    for name in dir(type(callback)):
        if not name.startswith(prefixes) or not callable(getattr(type(callback), name)):
            continue
        method = f"{type(callback).__name__}.{name}"
        if name not in hooks:
            raise UserError(
                f"callbacks: {method} is not a hook, and would never be called. "
                f"{suggest(name, hooks)} If it is a helper, give it another prefix."
            )
        arguments = list(inspect.signature(getattr(base, name)).parameters)
        try:
            inspect.signature(getattr(callback, name)).bind(*arguments[1:])
        except TypeError:
            raise UserError(f"callbacks: {method} must take ({', '.join(arguments)}).") from None


def require_callbacks(callbacks: Sequence[Callback]) -> None:
    """Raise unless `callbacks` is a list of `Callback` instances with valid hooks."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(x, Callback) for x in callbacks):
        raise UserError(
            "callbacks: expected a list of pretrainer.Callback instances, as in "
            f"callbacks=[MyCallback()], not {callbacks!r:.200}."
        )
    for callback in callbacks:
        _check_hooks(callback)


def require_same_vocabulary(config: Config, stored: Processor) -> None:
    """Raise if the files at `tokenizer.path` no longer match the checkpoint's tokenizer.

    The files may be gone, since a resumed run uses the checkpoint's copy.
    """
    path = config.tokenizer.path
    current = named_tokenizers(config.tokenizer) if path and user_path(path).exists() else None
    if current is None or stored.tokenizer is None:
        return
    if not current.input_tokenizer.vocabulary.items() <= stored.tokenizer.vocabulary.items():
        raise UserError(
            f"tokenizer.path: the vocabulary in {path} has changed since the run in "
            f"{config.out} began. Restore it, or name a new `out` to start another run."
        )


def require_same_data_on_all_ranks(data: PreparedData, comm: Comm) -> None:
    digests = comm.all_gather_object(value_digest(describe_data(data)))
    what = "other text or another objective.teacher" if data.teacher else "other text"
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise UserError(
                f"data: rank {rank} finds {what} than rank 0 does. "
                "Give every machine the same files."
            )
