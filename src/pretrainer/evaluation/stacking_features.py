"""A task's answers as the features of a stacked model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.npy import save_vectors


def features(answer: Mapping[str, Any]) -> list[float] | None:
    """Return what a stacked model learns from: the probabilities, or the score."""
    return answer.get("prob") or ([x] if isinstance(x := answer.get("label"), float) else None)


def save_features(rows: Sequence[list[float] | None], path: Path) -> bool:
    """Return whether the rows make a matrix."""
    if None in rows or len({len(row or ()) for row in rows}) != 1:
        return False
    save_vectors(np.array(rows, np.float32), path)
    return True
