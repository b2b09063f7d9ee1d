"""The values of anyone's config.json, as a config class of `transformers` may be given them."""

import re
from typing import Any

# How a class runs is ours to say. An implementation can name code on the Hub, which `transformers`
# would fetch and import without `trust_remote_code`.
RUNTIME_KEYS = re.compile(
    r"_?(attn|experts)_implementation(_internal)?|return_dict|output_(attentions|hidden_states)"
    r"|transformers_weights|configuration_files"
)


def usable(value: Any) -> Any:
    """Return a copy without those keys, in which a number that JSON cannot spell is a number."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as number}:
            return float(number)
        case dict():
            return {k: usable(x) for k, x in value.items() if not RUNTIME_KEYS.fullmatch(str(k))}
        case list():
            return list(map(usable, value))
    return value
