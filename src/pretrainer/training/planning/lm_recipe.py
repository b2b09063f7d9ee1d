"""The rules by which `auto` suits a new language model to a short run, or to many epochs.

docs/reference/auto.md states them with their evidence.
"""

import math
from typing import Any, cast

from pretrainer.core.config import value_or
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.models import init_bigrams
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters
from pretrainer.nn.config import MAX_REGULARIZATION
from pretrainer.objectives.config import SmoothingOptions
from pretrainer.training.config import Config
from pretrainer.training.planning.scaling_rules import AUTO_SIZES, MAX_SHORT_RUN_TOKENS

MAX_SHORT_EPOCHS = 2
MIN_COUNTED_TOKENS = 100_000
MAX_SAMPLED_VOCAB_SIZE = 2**15  # most tokens of a larger one are too rare to be worth sampling
MIN_SAMPLED_VOCAB_SIZE = 2**12
SAMPLED_BATCH_FACTOR = 1.4  # a cheaper head leaves the optimizer a larger share of a step
MIN_REGULARIZED_TOKENS = 20_000  # a smaller text is a trial, which is meant to be memorised
PLAIN_EPOCHS, REGULARIZED_EPOCHS = 4, 80  # the most that improve a model
# When the text is scarcer than the time, depth gains more than it costs.
REGULARIZED_SIZES = [
    *[(2, 64), (3, 96), (4, 128), (4, 192), (5, 256), (6, 384)],
    *(size for size in AUTO_SIZES if size[1] > 384),
]


def plain_recipe(config: Config) -> Config:
    """Turn off whichever of this module's techniques is left to `auto`.

    A ladder's runs must all learn in one way, and take the FLOPs that it counts.
    """
    if config.objective.name != "lm":
        return config
    model, train = config.model, config.train
    return config.replace(
        model=model.replace(bigram_init=value_or(model.bigram_init, False)),
        train=train.replace(
            sampled_softmax=value_or(train.sampled_softmax, False),
            regularization=value_or(train.regularization, 0.0),
        ),
    )


def recipe_settings(config: Config) -> dict[str, Any]:
    """Return this module's keys that are not `auto`."""
    settings = {
        "model.bigram_init": config.model.bigram_init,
        "train.sampled_softmax": config.train.sampled_softmax,
        "train.regularization": config.train.regularization,
    }
    return {key: value for key, value in settings.items() if value != "auto"}


def _is_new_default_model(config: Config, arch: Architecture) -> bool:
    return config.objective.name == "lm" and not config.model.path and init_bigrams.applies(arch)


def _can_start_from_bigrams(config: Config, arch: Architecture) -> bool:
    return _is_new_default_model(config, arch) and not arch.head.tied


def _can_regularize(config: Config, arch: Architecture) -> bool:
    return _is_new_default_model(config, arch) and arch.family == "qwen3"


def _can_sample(config: Config, arch: Architecture) -> bool:
    if config.objective.name != "lm" or arch.hf_model or arch.head.logit_cap:
        return False
    return not cast(SmoothingOptions, config.objective.options()).label_smoothing


def check_recipe(config: Config, arch: Architecture) -> None:
    """Refuse a technique that the user asks for, if it does not suit the run."""
    asked = [key for key, value in recipe_settings(config).items() if value]
    if asked and config.objective.name != "lm":
        raise UserError(f"{asked[0]} needs objective=lm, not {config.objective.name}. Remove it.")
    if config.model.bigram_init is True and not _can_start_from_bigrams(config, arch):
        raise UserError(
            "model.bigram_init needs a new model like the default qwen3, with "
            "init=zero_output, an untied head and heads of width 16 or more. Set "
            "model.bigram_init=false."
        )
    if config.train.sampled_softmax is True and not _can_sample(config, arch):
        raise UserError(
            "train.sampled_softmax needs objective=lm without label smoothing, and a built-in "
            "model without a logit cap. Set train.sampled_softmax=false."
        )
    if config.train.regularization not in ("auto", 0) and not _can_regularize(config, arch):
        raise UserError(
            "train.regularization needs a new qwen3 with init=zero_output and "
            "heads of width 16 or more. Set train.regularization=0. Any model can be regularised "
            "with model.dropout and optim.weight_decay."
        )


def may_regularize(config: Config, arch: Architecture, corpus_tokens: float) -> bool:
    """Return whether `train.regularization` is `auto`, and would be on given enough epochs."""
    if config.train.regularization != "auto" or config.model.dropout is not None or config.stages:
        return False
    return _can_regularize(config, arch) and corpus_tokens >= MIN_REGULARIZED_TOKENS


def needs_regularization(run_tokens: float, corpus_tokens: float) -> bool:
    return run_tokens > 1.05 * PLAIN_EPOCHS * corpus_tokens  # a last batch may go a little beyond


def regularization(arch: Architecture, run_tokens: float, corpus_tokens: float) -> float:
    """Return the strength, which grows with the epochs and with the weights for each token."""
    doublings = math.log2(run_tokens / corpus_tokens / PLAIN_EPOCHS)
    strength = 0.24 * doublings * (count_block_parameters(arch) / corpus_tokens) ** 0.25
    return round(min(max(strength, 0.1), MAX_REGULARIZATION), 2)


def warn_if_extended_too_far(
    requested: Config, arch: Architecture, run_tokens: float, corpus_tokens: float
) -> None:
    """Warn if a new run of this length would be regularised much more than the extended one is."""
    if not may_regularize(requested, arch, corpus_tokens):
        return
    if not needs_regularization(run_tokens, corpus_tokens):
        return
    needed = regularization(arch, run_tokens, corpus_tokens)
    if needed > 1.25 * arch.regularization + 0.1:
        warn(
            f"train.extend keeps train.regularization={arch.regularization:g}, but "
            f"{run_tokens / corpus_tokens:.0f} epochs need about {needed:g}, so the model may "
            "memorise its text and get worse. A new run with the whole budget would do better."
        )


def bigram_init_pays(
    config: Config, arch: Architecture, run_tokens: float, corpus_tokens: float
) -> bool:
    """Return whether counting the corpus tells a run more than its own first steps would."""
    if config.stages:  # a later stage may bring text that was not counted
        return False
    return (
        _can_start_from_bigrams(config, arch)
        and corpus_tokens >= max(run_tokens / MAX_SHORT_EPOCHS, MIN_COUNTED_TOKENS)
        and run_tokens <= MAX_SHORT_RUN_TOKENS
    )


def vocab_lr_factor(run_tokens: float, corpus_tokens: float) -> float:
    """Return the factor for the learning rate of embeddings and a head that start from counts.

    A run that is short beside the counted text would only add noise to them. A longer one can
    improve on them, the more so if the text is small and its counts are noisy.
    """
    for_length = min(0.33, max(0.03, run_tokens / 2.5e6))
    return round(max(for_length, min(0.6, 0.7 * run_tokens / max(1, corpus_tokens))), 2)


def sampled_share(arch: Architecture, batch_tokens: float) -> float:
    """Estimate the share of the vocabulary that a sampled softmax scores, by Heaps' law."""
    return min(1, 7 * batch_tokens**0.75 / arch.vocab_size)


def sampling_pays(
    config: Config, arch: Architecture, batch_tokens: float, epochs: float, device: str
) -> bool:
    """Return whether a sampled softmax saves a quarter of a step. On a GPU it would not."""
    is_measured = device == "cpu" and _is_new_default_model(config, arch) and not config.stages
    if not is_measured or not _can_sample(config, arch):
        return False
    if epochs > MAX_SHORT_EPOCHS:  # further tokens would not make up for the noise
        return False
    head = arch.vocab_size * (arch.head_input_size or 0)
    saved = head * (1 - sampled_share(arch, batch_tokens))
    in_range = MIN_SAMPLED_VOCAB_SIZE <= arch.vocab_size <= MAX_SAMPLED_VOCAB_SIZE
    return in_range and saved >= max(head / 2, (head + count_block_parameters(arch)) / 4)
