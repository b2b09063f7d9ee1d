"""Naming the optimizer state in a `transformers` Trainer checkpoint, and listing what it lacks."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pretrainer.pickles.tree import Tree

STATE, OPTIMIZER, SCHEDULER = "trainer_state.json", "optimizer.pt", "scheduler.pt"
_BUFFER = re.compile(
    r"(^|\.)(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|running_mean|running_var)$"
)
# Which parameters have no weight decay depends on the Trainer's version and on the norm class.
_NO_DECAY_RULES: list[Callable[[str, tuple[int, ...]], bool]] = [
    lambda name, shape: "bias" in name,
    lambda name, shape: "bias" in name or len(shape) == 1,
]


def _optimizer_slots(optimizer: Any) -> tuple[list[list[Any]], dict[int, Any]] | None:
    """Return each parameter group's indices, and the shape of `exp_avg` for each index with one."""
    try:
        groups = [list(group["params"]) for group in optimizer["param_groups"]]
        states = optimizer["state"]["$dict"]
        shapes = {slot: tuple(s["exp_avg"]["shape"]) for slot, s in states if "exp_avg" in s}
    except (KeyError, TypeError, ValueError):
        return None
    all_ints = all(isinstance(slot, int) for group in groups for slot in group)
    return (groups, shapes) if all_ints and shapes else None


def float_shapes(trees: Iterable[Tree]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the pickled float weights in saved order, listing tied weights once."""
    return {
        key: tensor.shape
        for tree in trees
        for key, tensor in tree.tensors.items()
        if key not in tree.ties and "float" in tensor.dtype.name and "/" not in key
    }


def parameter_names(
    optimizer: Any, weights: Mapping[str, tuple[int, ...]]
) -> list[list[str]] | None:
    """Return the parameter names in each group of an Adam-like optimizer, or None if unsure.

    The optimizer numbers parameters in the model's order. Only the pickled weights preserve that
    order, since today's class may order its layers differently. `weights` maps their names to
    shapes.
    """
    slots = _optimizer_slots(optimizer)
    if slots is None:
        return None
    groups, shapes = slots
    names = [name for name in weights if not _BUFFER.search(name)]
    guesses = [[names]]
    for skips_decay in _NO_DECAY_RULES:
        decayed = [name for name in names if not skips_decay(name, weights[name])]
        guesses.append([decayed, [name for name in names if skips_decay(name, weights[name])]])
    for guess in guesses:
        if list(map(len, guess)) == list(map(len, groups)) and all(
            shapes.get(slot, weights[name]) == weights[name]
            for group, group_names in zip(groups, guess, strict=True)
            for slot, name in zip(group, group_names, strict=True)
        ):
            return guess
    return None


def missing_for_resume(files: Collection[str], slots_named: bool) -> list[str]:
    """List, in words for the user, what a checkpoint with these files lacks for a resume."""
    missing = []
    if OPTIMIZER not in files:
        missing.append("the optimizer's state")
    elif not slots_named:
        missing.append(
            "the weight that each optimizer slot belongs to (the state may be one FSDP rank's, or "
            "some weights were frozen, or their order is lost)"
        )
    if not any(name.startswith("rng_state") for name in files):
        missing.append("the random states")
    schedule = "the schedule's function" if SCHEDULER in files else "the schedule"
    if "training_args.bin" in files:
        schedule += " (training_args names it)"
    return [*missing, schedule, "the training data"]
