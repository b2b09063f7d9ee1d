"""Lets the functions of the API take Python objects in place of the names of data and models."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pretrainer.core.cache_usage import releases_cache

if TYPE_CHECKING:
    from pretrainer.data.objects.corpora import Use

P = ParamSpec("P")
R = TypeVar("R")
# A name, a `transformers` model, or a pair of a model and its tokenizer.
Model = Any
# Anything that `data.train` takes.
Data = str | os.PathLike[str] | Iterable[Any]


def _is_object(value: object) -> bool:
    return value is not None and not isinstance(value, str | os.PathLike)


def _store_model(value: Any, tokenizer: Any, key: str) -> str:
    from pretrainer.model_io.objects.model import store_model

    if isinstance(value, tuple) and len(value) == 2:
        return store_model(value[0], value[1], key)
    return store_model(value, tokenizer if _is_object(tokenizer) else None, key)


def takes_objects(
    model: str | None = "model", data: str | None = None, use: "Use" = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function receive references in place of the objects that it is called with.

    `model` and `data` name its parameters. `use` is the split of a `DatasetDict` to read.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            call = inspect.signature(function).bind(*args, **kwargs)
            arguments = call.arguments
            with releases_cache():
                if data and _is_object(arguments.get(data)):
                    from pretrainer.data.objects.corpora import store_corpora

                    arguments[data] = store_corpora(arguments[data], data, use)
                tokenizer = arguments.get("tokenizer")
                if model and _is_object(arguments.get(model)):
                    arguments[model] = _store_model(arguments[model], tokenizer, model)
                if _is_object(tokenizer):
                    from pretrainer.model_io.objects.tokenizer import store_tokenizer

                    arguments["tokenizer"] = store_tokenizer(tokenizer, "tokenizer")
                return function(*call.args, **call.kwargs)

        return wrapper

    return decorate
