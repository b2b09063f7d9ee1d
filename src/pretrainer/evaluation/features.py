"""A task's answers as the features of a stacked model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.files import atomic


def features(answer: Mapping[str, Any]) -> list[float] | None:
    """Return what a stacked model learns from: the probabilities, or the score."""
    return answer.get("prob") or ([x] if isinstance(x := answer.get("label"), float) else None)


def save_features(rows: Sequence[list[float] | None], path: Path) -> bool:
    """Return whether the rows make a matrix."""
    if None in rows or len({len(row or ()) for row in rows}) != 1:
        return False
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.save(file, np.array(rows, np.float32), allow_pickle=False)
    return True
