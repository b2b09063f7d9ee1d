"""Combines the options of `embed` with the model's own way of embedding a text."""

from dataclasses import replace

from pretrainer.core.errors import UserError
from pretrainer.inference.config import EmbedOptions
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.sentence_settings import SentenceSettings, default_pooling


def embedding_settings(source: PretrainedSource, options: EmbedOptions) -> SentenceSettings:
    """Return the model's own settings or, if the options name a pooling, only its prompts."""
    own = source.sentence_settings
    if options.pooling != "auto":
        prompts = own.prompts if own else {}
        return SentenceSettings(options.pooling, options.normalize, prompts=prompts)
    if own and own.unsupported:
        raise UserError(
            f"{source.name} makes its vectors with {own.unsupported}, which `embed` lacks. Use "
            "sentence-transformers, or set --pooling to pool its states otherwise."
        )
    settings = own or SentenceSettings(default_pooling(source.arch))
    return replace(settings, normalize=True) if options.normalize else settings


def chosen_prompt(settings: SentenceSettings, options: EmbedOptions, model_name: str) -> str:
    """Return the prefix that the options choose, or else the model's default prompt."""
    if options.prompt is not None:
        return options.prompt
    name = settings.default_prompt_name if options.prompt_name is None else options.prompt_name
    if name is None:
        return ""
    # In sentence-transformers every model has these two prompts, which may be empty. A model that
    # calls its document prompt `passage` must not go without it unnoticed.
    implied = {"query": ""} if settings.passage_prefix else {"query": "", "document": ""}
    prompts = implied | dict(settings.prompts)
    if name not in prompts:
        raise UserError(
            f"{model_name} has no prompt named {name!r}. Set --prompt-name to one of "
            f"{', '.join(prompts)}, or give the prefix itself with --prompt."
        )
    return prompts[name]
