"""Lets an objective embed texts as its base model does, unless the user says otherwise."""

from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.sentence_settings import SentenceSettings
from pretrainer.objectives.base import Objective


def inherited_settings(
    objective: type[Objective], base: PretrainedSource | None
) -> SentenceSettings | None:
    """Return the settings of `base`, if it is an embedding model and the objective keeps them."""
    return base.sentence_settings if base and objective.defaults.follows_embedding_model else None


def with_embedding_defaults(
    objective: type[Objective], options: Any, base: PretrainedSource | None
) -> Any:
    """Fill in the options `pooling`, `query_prefix` and `passage_prefix`, where they are `auto`."""
    if not objective.defaults.follows_embedding_model:
        return options
    settings = inherited_settings(objective, base)
    if base and settings and settings.unsupported:
        problem = f"{base.name} makes its vectors with {settings.unsupported}"
        if options.pooling == "auto":
            raise UserError(
                f"{problem}, which Pretrainer lacks. Name another model, or set "
                f"objective.pooling={settings.pooling} to go on without that."
            )
        warn(f"{problem}. That is left out, so the vectors differ from the model's own.")
    if settings:
        prefixes = settings.query_prefix, settings.passage_prefix
        if not any(prefixes) and settings.default_prompt_name:  # it goes before every text
            prefixes = (settings.prompts.get(settings.default_prompt_name, ""),) * 2
        defaults = settings.pooling, *prefixes
    else:
        defaults = "last" if base and base.arch.mask == "causal" else "mean", "", ""
    keys = "pooling", "query_prefix", "passage_prefix"
    pairs = zip(keys, defaults, strict=True)
    return options.replace(**{key: value_or(getattr(options, key), x) for key, x in pairs})
