"""Renaming weights through a family's table. A weight that the table leaves out is an error."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.hf.families import HF_FAMILIES
from pretrainer.models.model import Model

OLD_NAMES = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}


def _links(model: Model) -> Iterator[tuple[str, list[Tensor], bool]]:
    """Yield their name, our tensors that it joins, and whether it is transposed."""
    family, left = HF_FAMILIES[model.shape.family], model.weights()
    for theirs, ours in family.modules.items():
        for layer in range(model.shape.layers if "{}" in theirs else 1):
            for kind in ("weight", "bias"):
                modules = [ours] if isinstance(ours, str) else ours
                names = [f"{module.format(layer)}.{kind}" for module in modules]
                if names[0] in left:
                    parts = [left.pop(name) for name in names]
                    flipped = family.transposed and "{}" in theirs and parts[0].ndim == 2
                    yield f"{theirs.format(layer)}.{kind}", parts, flipped
    if left:
        raise PretrainerError(
            f"{family.class_name} has no place for the weight {next(iter(left))}."
        )


def to_hf_weights(model: Model) -> dict[str, Tensor]:
    weights = {}
    for name, parts, flipped in _links(model):
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        weights[name] = joined.T if flipped else joined
    return weights


def _their_names(model: Model, stored: Mapping[str, Tensor]) -> dict[str, str]:
    """Map today's name of each stored weight to the name it is stored under."""
    family = HF_FAMILIES[model.shape.family]
    names = {}
    for key in stored:
        name = key
        for old, new in OLD_NAMES.items():
            name = re.sub(old, new, name)
        if not name.startswith((family.base_prefix, "lm_head.")):
            name = family.base_prefix + name
        if not re.search(family.derived, name):
            names[name] = key
    return names


def load_hf_weights(model: Model, stored: Mapping[str, Tensor], place: str) -> None:
    names = _their_names(model, stored)
    links = list(_links(model))
    head = names.pop("lm_head.weight", None) if model.shape.tie_embeddings else None
    expected = {name for name, _, _ in links}
    missing, extra = expected - names.keys(), {names[name] for name in names.keys() - expected}
    if missing or extra:
        faults = [
            f"{what} {', '.join(sorted(found)[:3])}" + (" and more" if len(found) > 3 else "")
            for what, found in (("it lacks", missing), ("it has the unexpected", extra))
            if found
        ]
        raise UserError(
            f"{place} does not match its config.json: {'; '.join(faults)}. "
            "Use the config and the weights of one and the same model."
        )
    for name, parts, flipped in links:
        tensor = stored[names[name]]
        wanted = (sum(len(part) for part in parts), *parts[0].shape[1:])
        wanted = wanted[::-1] if flipped else wanted
        if tensor.shape != wanted or not tensor.is_floating_point():
            raise UserError(
                f"{place}: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but "
                f"config.json implies floats of shape {wanted}. Use the config of these weights."
            )
        pieces = (tensor.T if flipped else tensor).split([len(part) for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece)
    if head and not torch.equal(stored[head].float(), model.embedding.tokens.weight.cpu()):
        raise UserError(
            f"{place}: config.json ties {head} to the embeddings, but they differ. "
            "Set tie_word_embeddings to false there."
        )
