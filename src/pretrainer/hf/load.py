"""Reading a stored model's weights: into our Model, or one at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pretrainer.checkpoint import store
from pretrainer.checkpoint.pieces import StoredPieces
from pretrainer.hf.locate import Saved
from pretrainer.hf.parity import check_logits
from pretrainer.hf.stored import FolderWeights
from pretrainer.hf.weights import from_hf_weights
from pretrainer.models.model import Model, Reader
from pretrainer.nn.config import Architecture
from pretrainer.parallel.device import total_memory

CPU = torch.device("cpu")


def fits_twice(shape: Architecture) -> bool:
    """Say whether this machine can hold the model, and a second copy for the logit check."""
    return 8 * shape.weights < 0.7 * total_memory(CPU)


def _open(saved: Saved) -> tuple[Mapping[str, Tensor], Reader]:
    if store.is_checkpoint(saved.folder):
        stored: Mapping[str, Tensor] = StoredPieces(store.tensor_files(saved.folder, store.WEIGHTS))
    else:
        stored = FolderWeights(saved.folder, saved.name)
    if saved.hf_config is None:
        return stored, Model.outline(saved.shape).checked(stored)
    return stored, from_hf_weights(saved.shape, stored, saved.hf_config, saved.name)


def filled(shape: Architecture, read: Reader, device: torch.device | str) -> Model:
    model = Model.allocate(shape, device)
    for name, weight in model.weights().items():
        weight.copy_(read(name))
    return model.eval()


def open_weights(saved: Saved) -> tuple[Model, Reader]:
    """Return an outline and a reader. Anyone else's model is checked, a block at a time."""
    stored, read = _open(saved)
    if not saved.checked:
        check_logits(Model.outline(saved.shape), saved.folder, saved.name, stored, read)
    return Model.outline(saved.shape), read


def load_weights(saved: Saved, device: torch.device | str = "cpu") -> Model:
    """Return the model in evaluation mode. Anyone else's is checked against `transformers`."""
    if not fits_twice(saved.shape):
        return filled(saved.shape, open_weights(saved)[1], device)
    stored, read = _open(saved)
    model = filled(saved.shape, read, device)
    if not saved.checked:
        check_logits(model, saved.folder, saved.name, stored)
    return model
