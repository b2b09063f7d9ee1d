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


def _inherited_prefix(base: PretrainedSource, settings: SentenceSettings, key: str) -> str:
    """Return the base's prompt for the option `key`, or refuse one that training would misread."""
    prefix = getattr(settings, key)
    if not (settings.query_prefix or settings.passage_prefix):  # a default prompt serves both
        prefix = settings.prompts.get(settings.default_prompt_name or "", "")
    if prefix and settings.parses_special_tokens:
        tokenizer = base.require_tokenizer()
        if any(str(tokenizer.id_to_token(x)) in prefix for x in tokenizer.all_special_ids):
            raise UserError(
                f"objective.{key}: the prompt {prefix!r} of {base.name} holds a special token, "
                "but a prefix is read as ordinary text. Set this key to a plain prefix."
            )
    return prefix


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
    pooling = "last" if base and base.arch.mask == "causal" else "mean"
    changes = {"pooling": value_or(options.pooling, settings.pooling if settings else pooling)}
    for key in ("query_prefix", "passage_prefix"):
        if getattr(options, key) == "auto":
            changes[key] = _inherited_prefix(base, settings, key) if base and settings else ""
    return options.replace(**changes)
