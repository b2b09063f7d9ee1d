"""Looks up a model type's config and model classes, in the user's and in `transformers`.

A *kind* says which class of a model type is meant, such as `causal_lm` or `cls`.
"""

import pkgutil
from typing import Any

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.registry import Registry
from pretrainer.models.families import FAMILIES, MIXTURES
from pretrainer.models.hf_wrapper.hub_kernels import without_hub_kernels

CONFIGS: Registry[Any] = Registry("model_config")
BASE_MODELS: Registry[Any] = Registry("base_model")
CAUSAL_LMS: Registry[Any] = Registry("causal_lm")
CUSTOM = {"config": CONFIGS, "model": BASE_MODELS, "causal_lm": CAUSAL_LMS}
# Pretrainer's subclasses, which only `init_model` and `load_model` use. The user's come first.
_SHIPPED = {"gpt2": "pretrainer.models.hf_wrapper.masked_gpt2:GPT2LMHeadModel"}
_MAPPINGS = {
    "causal_lm": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "masked_lm": "MODEL_FOR_MASKED_LM_MAPPING",
    "seq2seq_lm": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "model": "MODEL_MAPPING",
    "cls": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "tag": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "span": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "choice": "MODEL_FOR_MULTIPLE_CHOICE_MAPPING",
}


def register_model(
    model_type: str, *, config: Any = None, model: Any = None, causal_lm: Any = None
) -> None:
    """Register a config class, base model or causal LM, which overrides that of `transformers`.

    Each is a class, or a `module:Class` string that is imported on first use. Registering a config
    under a `model_type` that `transformers` lacks creates a new type.
    """
    for kind, entry in {"config": config, "model": model, "causal_lm": causal_lm}.items():
        if entry is not None:
            CUSTOM[kind].add(model_type, entry)


def custom(kind: str, model_type: str) -> Any:
    """Return the class that the user has registered for this kind and model type, or None."""
    classes = CUSTOM.get(kind)
    return classes[model_type] if classes and model_type in classes.names() else None


def uses_hf_implementation(model_type: str, implementation: str) -> bool:
    """Return whether a model type uses the `transformers` implementation, not the native one.

    `implementation` is that of `ModelConfig.requested_implementation`.
    """
    if implementation == "transformers_for_mixtures" and model_type in MIXTURES:
        return True
    is_native = model_type in ("auto", *FAMILIES) and model_type not in CAUSAL_LMS.names()
    return implementation == "transformers" or not is_native


def model_types() -> list[str]:
    from transformers import CONFIG_MAPPING

    return [*CONFIGS.names(), *CONFIG_MAPPING.keys()]


def check_family(name: str) -> str:
    """Validate `model.family`: return `name`, or raise a ValueError that suggests a similar one."""
    if name in ("auto", *FAMILIES) or name in model_types():
        return name
    hint = suggest(name, [*FAMILIES, *model_types()], suggest(name, FAMILIES))
    raise ValueError(f"{name!r} is not a family, nor a model type of transformers. {hint}")


def config_class(model_type: str) -> Any:
    """Return the config class of a model type, or raise a UserError if the type is unknown."""
    from transformers import CONFIG_MAPPING

    if registered := custom("config", model_type):
        return registered
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, model_types())
        hint = f"{hint} " if hint.startswith("Did") else ""
        raise UserError(
            f"There is no model type {model_type!r}. {hint}Upgrade transformers, add its classes "
            "with pretrainer.register_model or, if they come with the model and you trust them, "
            "set trust_remote_code."
        )
    return CONFIG_MAPPING[model_type]


def stock(kind: str, model_type: str) -> Any:
    """Return the class that `transformers` has for this kind and model type, or None."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return None
    auto_mapping = getattr(transformers, _MAPPINGS[kind])
    with without_hub_kernels():  # the lookup imports the class
        entry = auto_mapping.get(transformers.CONFIG_MAPPING[model_type], None)
    return entry[0] if isinstance(entry, tuple | list) else entry


def default_model_class(model_type: str) -> Any:
    """Return the class that `init_model` and `load_model` use for a model type.

    The user's classes come before those of `transformers`, and a causal LM before a base model.
    """
    shipped = _SHIPPED.get(model_type)
    model_class = (
        custom("causal_lm", model_type)
        or custom("model", model_type)
        or (shipped and pkgutil.resolve_name(shipped))
        or stock("causal_lm", model_type)
        or stock("model", model_type)
    )
    if not model_class:
        raise UserError(
            f"The type {model_type!r} has a config and no model class. Add one with "
            "pretrainer.register_model."
        )
    return model_class
