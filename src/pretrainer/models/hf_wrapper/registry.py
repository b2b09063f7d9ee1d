"""Which classes of `transformers`, or of the user's own, serve a model type."""

import pkgutil
from typing import Any

from pretrainer.core.errors import UserError, suggest
from pretrainer.core.registry import Registry
from pretrainer.models.families.presets import FAMILIES
from pretrainer.models.hf_wrapper.hub_kernels import without_hub_kernels

CONFIGS: Registry[Any] = Registry("model_config")
BASE_MODELS: Registry[Any] = Registry("base_model")
CAUSAL_LMS: Registry[Any] = Registry("causal_lm")
CUSTOM = {"config": CONFIGS, "model": BASE_MODELS, "causal_lm": CAUSAL_LMS}
# Ours serve `init_model` and `load_model`, after the user's. Training has no need of them.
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
    """Put your config class, base model or causal model before the stock ones of `model_type`.

    Each is a class, or a `module:Class` string that is imported on first use. A config with a
    name that `transformers` lacks makes a new type.
    """
    for kind, entry in {"config": config, "model": model, "causal_lm": causal_lm}.items():
        if entry is not None:
            CUSTOM[kind].add(model_type, entry)


def custom(kind: str, model_type: str) -> Any:
    table = CUSTOM.get(kind)
    return table[model_type] if table and model_type in table.names() else None


def uses_hf_implementation(model_type: str, implementation: str) -> bool:
    ours = model_type in ("auto", *FAMILIES) and model_type not in CAUSAL_LMS.names()
    return implementation == "transformers" or not ours


def model_types() -> list[str]:
    from transformers import CONFIG_MAPPING

    return [*CONFIGS.names(), *CONFIG_MAPPING.keys()]


def known_family(name: str) -> str:
    """Return `name`, or raise the ValueError that a config validator reports."""
    if name in ("auto", *FAMILIES) or name in model_types():
        return name
    hint = suggest(name, [*FAMILIES, *model_types()], suggest(name, FAMILIES))
    raise ValueError(f"{name!r} is not a family, nor a model type of transformers. {hint}")


def config_class(model_type: str) -> Any:
    from transformers import CONFIG_MAPPING

    if found := custom("config", model_type):
        return found
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, model_types())
        raise UserError(
            f"There is no model type {model_type!r}. {hint * hint.startswith('Did')} Upgrade "
            "transformers, add its classes with pretrainer.register_model or, if they come with "
            "the model and you trust them, set trust_remote_code.".replace("  ", " ")
        )
    return CONFIG_MAPPING[model_type]


def stock(kind: str, model_type: str) -> Any:
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return None
    with without_hub_kernels():  # this imports the class
        found = getattr(transformers, _MAPPINGS[kind]).get(
            transformers.CONFIG_MAPPING[model_type], None
        )
    return found[0] if isinstance(found, tuple | list) else found


def any_class(model_type: str) -> Any:
    """Take a custom causal model, a custom base model, a stock causal or a stock base model."""
    shipped = _SHIPPED.get(model_type)
    found = (
        custom("causal_lm", model_type)
        or custom("model", model_type)
        or (shipped and pkgutil.resolve_name(shipped))
        or stock("causal_lm", model_type)
        or stock("model", model_type)
    )
    if not found:
        raise UserError(
            f"The type {model_type!r} has a config and no model class. Add one with "
            "pretrainer.register_model."
        )
    return found
