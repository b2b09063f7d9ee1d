"""Pairs the weight names of `transformers` with native ones. This does not import torch."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.model_io.mapping.expert_names import name_in_memory
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES

OLD_NAMES = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}  # of LayerNorm in early checkpoints


def list_names(names: Collection[str]) -> str:
    """List the first three weight names for an error message."""
    return ", ".join(sorted(names)[:3]) + (" and more" if len(names) > 3 else "")


def candidate_names(arch: Architecture) -> Iterator[tuple[str, list[str]]]:
    """Yield each HF weight name that the model could have, with its native names."""
    family = HF_FAMILIES[arch.family]
    pairs = [*family.modules.items(), *family.extra_modules(arch).items()]
    for head in arch.head.kinds:
        pairs += family.heads[head].modules.items()
    depth = max(2, arch.layers, arch.decoder_layers, arch.second.layers if arch.second else 0)
    for hf_module, native in pairs:
        modules = [native] if isinstance(native, str) else native
        for layer in range(depth if "{}" in hf_module else 1):
            for suffix in (".weight", ".bias", ""):
                names = [module.format(layer) + suffix for module in modules]
                yield hf_module.format(layer) + suffix, names


def first_match(by_pattern: Mapping[str, Any], name: str) -> Any:
    return next((value for pattern, value in by_pattern.items() if re.search(pattern, name)), None)


def current_names(arch: Architecture, stored: Iterable[str]) -> dict[str, str]:
    """Map each weight's current HF name to the name that it is stored under.

    They differ in old checkpoints, in Mixtral's, and in those of a base model without its head.
    """
    family = HF_FAMILIES[arch.family]
    keys = list(stored)
    head_prefixes = tuple(
        module.partition(".")[0] for head in family.heads.values() for module in head.modules
    )
    headless = not any(key.startswith(family.base_prefix) for key in keys)
    names = {}
    for key in keys:
        name = family.base_prefix + key if headless and not key.startswith(head_prefixes) else key
        for old, new in OLD_NAMES.items():
            name = re.sub(old, new, name)
        names[name_in_memory(arch, name)] = key
    return names


def match_names(arch: Architecture, stored: Iterable[str], expected: set[str]) -> dict[str, str]:
    """Map HF names to stored names, resolving aliases and dropping known unused tensors."""
    family = HF_FAMILIES[arch.family]
    names = current_names(arch, stored)
    for name, alias in family.aliases.items():
        if alias in names and name in expected:
            names.setdefault(name, names.pop(alias))
    return {
        name: key
        for name, key in names.items()
        if name in expected or not re.search(family.unused, name)
    }


def pop_tied_head(arch: Architecture, names: dict[str, str]) -> str | None:
    """Remove a tied head's copy of the embeddings from `names`, and return its stored name."""
    if not arch.head.tied:
        return None
    for head, hf_head in HF_FAMILIES[arch.family].heads.items():
        for hf_name, native in hf_head.modules.items():
            if head in ("lm", "mlm") and native in (f"heads.{head}", f"heads.{head}.weight"):
                return names.pop(hf_name.removesuffix(".weight") + ".weight", None)
    return None


def require_matching_names(missing: Collection[str], extra: Collection[str], place: str) -> None:
    """Raise a UserError if the model `place` lacks weights, or has some that no layer takes."""
    if missing or extra:
        faults = [
            f"{fault} {list_names(keys)}"
            for fault, keys in (("it lacks", missing), ("it has the unexpected", extra))
            if keys
        ]
        raise UserError(
            f"{place} does not match its config.json: {'; '.join(faults)}. Use the config and the "
            "weights of one and the same model, with a head that Pretrainer has."
        )


def untied_head_error(head: str, place: str) -> UserError:
    return UserError(
        f"{place}: config.json ties {head} to the embeddings, but they differ. "
        "Set tie_word_embeddings to false there."
    )
