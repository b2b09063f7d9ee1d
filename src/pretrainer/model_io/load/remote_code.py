"""Imports the Python classes that come with a model, but only under `trust_remote_code`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError, first_line
from pretrainer.models.hf_wrapper import registry

_KINDS = {"AutoConfig": "config", "AutoModel": "model", "AutoModelForCausalLM": "causal_lm"}


def resolve_remote_code(config: Mapping[str, Any], folder: Path, name: str, trusted: bool) -> None:
    """Register the classes in a config's `auto_map` if `trusted`.

    Otherwise, raise a UserError if the model type cannot be loaded without them.
    """
    auto_map = config.get("auto_map")
    model_type = str(config.get("model_type"))
    if not isinstance(auto_map, dict):
        return
    if not trusted:
        if model_type not in registry.model_types():
            raise UserError(
                f"{name} needs Python code of its own, which has not been run. If you have read "
                "and trust it, set model.trust_remote_code=true (--trust-remote-code for a command "
                "without keys, trust_remote_code=True in Python)."
            )
        return
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        classes = {
            kind: get_class_from_dynamic_module(auto_map[auto], str(folder))
            for auto, kind in _KINDS.items()
            if auto in auto_map
        }
    except Exception as error:  # third-party code may raise anything
        raise UserError(
            f"The code of {name} does not load: {first_line(error)}. It may need other packages, "
            "or another version of transformers."
        ) from None
    if "config" in classes:
        classes["config"].register_for_auto_class()
    registry.register_model(model_type, **classes)
