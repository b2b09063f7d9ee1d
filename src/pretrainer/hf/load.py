"""Reading a stored model's weights into our Model."""

from pathlib import Path

import torch

from pretrainer.checkpoint import store
from pretrainer.checkpoint.tensors import StoredTensors
from pretrainer.core.errors import UserError
from pretrainer.hf.locate import Saved, read_json
from pretrainer.hf.parity import check_logits
from pretrainer.hf.weights import load_hf_weights
from pretrainer.models.model import Model

INDEX = "model.safetensors.index.json"


def _weight_files(saved: Saved) -> list[Path]:
    if (saved.folder / store.WEIGHTS).exists():
        return [saved.folder / store.WEIGHTS]
    if (saved.folder / INDEX).exists():
        names = read_json(saved.folder / INDEX).get("weight_map", {}).values()
        return [saved.folder / name for name in sorted(set(names))]
    raise UserError(
        f"{saved.name} has no model.safetensors. Pickled weights (.bin, .pt) are never loaded; "
        "use a copy of the model in safetensors."
    )


def load_weights(saved: Saved, device: torch.device | str = "cpu") -> Model:
    """Return the model in evaluation mode. Anyone else's is checked against `transformers`."""
    stored = StoredTensors(_weight_files(saved))
    model = Model.allocate(saved.shape, device)
    if saved.is_checkpoint:
        model.load_weights(stored)
    else:
        load_hf_weights(model, stored, saved.name)
    if not saved.checked:
        check_logits(model, saved.folder, saved.name)
    return model.eval()
