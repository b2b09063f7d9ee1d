"""Checks which of a classifier's labels mean good, and which score is enough."""

from collections.abc import Sequence

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.curation.filters.content_config import ContentKeys


def good_label_numbers(keys: ContentKeys, labels: Sequence[str]) -> tuple[int, ...]:
    """Return the positions of `curate.good_label` in `labels`. It is never guessed."""
    listed = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
    if not keys.good_label:
        raise UserError(
            f"curate.good_label: say which label of {keys.classifier} means good. It has: {listed}."
        )
    numbers = set()
    for wanted in keys.good_label:
        name = wanted.removeprefix("__label__")
        similar = [label for label in labels if label.lower() == name.lower()]
        if name not in labels and len(similar) != 1:
            raise UserError(
                f"curate.good_label: {keys.classifier} has no label {wanted!r}. It has: {listed}."
            )
        numbers.add(labels.index(name if name in labels else similar[0]))
    return tuple(sorted(numbers))


def require_no_label(keys: ContentKeys) -> None:
    if keys.good_label:
        raise UserError(f"curate.good_label: {keys.classifier} gives one score. Remove the key.")


def min_probability(keys: ContentKeys) -> float:
    threshold = value_or(keys.min_quality, 0.5)
    if not 0 <= threshold <= 1:
        raise UserError(
            f"curate.min_quality: this classifier gives a probability, and {threshold:g} is none. "
            "Give a number from 0 to 1."
        )
    return threshold
