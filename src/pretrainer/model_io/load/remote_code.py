"""Classes that come with a model. They are imported only where the user has asked for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError, first_line
from pretrainer.models.hf_wrapper import registry

_KINDS = {"AutoConfig": "config", "AutoModel": "model", "AutoModelForCausalLM": "causal_lm"}


def settle_code(config: Mapping[str, Any], folder: Path, name: str, trusted: bool) -> None:
    """Register a model's own classes if they are `trusted`; else it must do without them."""
    classes, model_type = config.get("auto_map"), str(config.get("model_type"))
    if not isinstance(classes, dict):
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
        found = {
            kind: get_class_from_dynamic_module(classes[auto], str(folder))
            for auto, kind in _KINDS.items()
            if auto in classes
        }
    except Exception as error:  # it is anyone's code
        raise UserError(
            f"The code of {name} does not load: {first_line(error)}. It may need other packages, "
            "or another version of transformers."
        ) from None
    if "config" in found:
        found["config"].register_for_auto_class()
    registry.register_model(model_type, **found)
