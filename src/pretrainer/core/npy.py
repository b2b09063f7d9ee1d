"""Writes NumPy files."""

from pathlib import Path

import numpy as np

from pretrainer.core.files import atomic


def save_vectors(vectors: np.ndarray, path: Path) -> None:
    """Write an array atomically as a .npy file, without pickle."""
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.save(file, vectors, allow_pickle=False)
