"""Makes the values of an untrusted config.json safe to pass to a `transformers` config class."""

import re
from typing import Any

# Pretrainer decides how a class runs, so these keys are dropped. An `*_implementation` can name
# code on the Hub, which `transformers` would fetch and import without `trust_remote_code`.
RUNTIME_KEYS = re.compile(
    r"_?(attn|experts)_implementation(_internal)?|return_dict|output_(attentions|hidden_states)"
    r"|transformers_weights|configuration_files"
)


def sanitize_config(value: Any) -> Any:
    """Return a copy without the `RUNTIME_KEYS`, and with encoded infinities and NaNs as floats."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as number}:
            return float(number)
        case dict():
            return {
                key: sanitize_config(item)
                for key, item in value.items()
                if not RUNTIME_KEYS.fullmatch(str(key))
            }
        case list():
            return list(map(sanitize_config, value))
    return value
