"""Saving a task's predictions as input features for a stacked ensemble."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.npy import save_vectors


def stacking_features(prediction: Mapping[str, Any]) -> list[float] | None:
    """Return a prediction's class probabilities or its regression score, or else None."""
    label = prediction.get("label")
    return prediction.get("prob") or ([label] if isinstance(label, float) else None)


def save_features(rows: Sequence[list[float] | None], path: Path) -> bool:
    """Write the rows as a .npy matrix. Return False if some are missing or differ in length."""
    if None in rows or len({len(row or ()) for row in rows}) != 1:
        return False
    save_vectors(np.array(rows, np.float32), path)
    return True
