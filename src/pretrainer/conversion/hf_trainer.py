"""What a checkpoint of the `transformers` Trainer leaves unsaid."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pretrainer.pickles.tree import Tree

STATE, OPTIMIZER, SCHEDULER = "trainer_state.json", "optimizer.pt", "scheduler.pt"
_BUFFER = re.compile(
    r"(^|\.)(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|running_mean|running_var)$"
)
# Who is spared weight decay depends on the Trainer's version, and on the class of the norms.
_SPARED: list[Callable[[str, tuple[int, ...]], bool]] = [
    lambda name, shape: "bias" in name,
    lambda name, shape: "bias" in name or len(shape) == 1,
]


def _slots(optimizer: Any) -> tuple[list[list[Any]], dict[int, Any]] | None:
    """Return each group's slot numbers, and the shape of each slot that has a first moment."""
    try:
        groups = [list(group["params"]) for group in optimizer["param_groups"]]
        states = optimizer["state"]["$dict"]
        shapes = {slot: tuple(x["exp_avg"]["shape"]) for slot, x in states if "exp_avg" in x}
    except (KeyError, TypeError, ValueError):
        return None
    whole = all(isinstance(slot, int) for group in groups for slot in group)
    return (groups, shapes) if whole and shapes else None


def float_shapes(trees: Iterable[Tree]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of pickled weights in their order, with each tied one once."""
    return {
        key: tensor.shape
        for tree in trees
        for key, tensor in tree.tensors.items()
        if key not in tree.ties and "float" in tensor.dtype.name and "/" not in key
    }


def parameter_names(
    optimizer: Any, weights: Mapping[str, tuple[int, ...]]
) -> list[list[str]] | None:
    """Name the slots of each group of an Adam-like optimizer, if that can be done safely.

    Slots follow the model's own order, which only its pickled weights keep: today's classes may
    order their layers otherwise. `weights` holds their shapes.
    """
    if (slots := _slots(optimizer)) is None:
        return None
    groups, shapes = slots
    names = [x for x in weights if not _BUFFER.search(x)]
    guesses = [[names]] + [
        [[x for x in names if spared(x, weights[x]) == side] for side in (False, True)]
        for spared in _SPARED
    ]
    for guess in guesses:
        if list(map(len, guess)) == list(map(len, groups)) and all(
            shapes.get(slot, weights[name]) == weights[name]
            for group, named in zip(groups, guess, strict=True)
            for slot, name in zip(group, named, strict=True)
        ):
            return guess
    return None


def resume_lacks(files: Collection[str], slots_named: bool) -> list[str]:
    lacks = []
    if OPTIMIZER not in files:
        lacks.append("the optimizer's state")
    elif not slots_named:
        lacks.append(
            "the weight that each optimizer slot belongs to (the state may be one FSDP rank's, or "
            "some weights were frozen, or their order is lost)"
        )
    if not any(name.startswith("rng_state") for name in files):
        lacks.append("the random states")
    schedule = "the schedule's function" if SCHEDULER in files else "the schedule"
    named = " (training_args names it)" * ("training_args.bin" in files)
    return [*lacks, schedule + named, "the training data"]
