"""Reading a stored model's weights into our Model."""

import torch

from pretrainer.hf.locate import Saved
from pretrainer.hf.parity import check_logits
from pretrainer.hf.stored import FolderWeights
from pretrainer.hf.weights import load_hf_weights
from pretrainer.models.model import Model


def load_weights(saved: Saved, device: torch.device | str = "cpu") -> Model:
    """Return the model in evaluation mode. Anyone else's is checked against `transformers`."""
    stored = FolderWeights(saved.folder, saved.name)
    model = Model.allocate(saved.shape, device)
    if saved.hf_config is None:
        model.load_weights(stored)
    else:
        load_hf_weights(model, stored, saved.hf_config, saved.name)
    if not saved.checked:
        check_logits(model, saved.folder, saved.name, stored)
    return model.eval()
