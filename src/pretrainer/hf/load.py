"""Reading a stored model's weights into our Model."""

import torch

from pretrainer.checkpoint.tensors import StoredTensors
from pretrainer.hf.locate import Saved, weight_files
from pretrainer.hf.parity import check_logits
from pretrainer.hf.weights import load_hf_weights
from pretrainer.models.model import Model


def load_weights(saved: Saved, device: torch.device | str = "cpu") -> Model:
    """Return the model in evaluation mode. Anyone else's is checked against `transformers`."""
    stored = StoredTensors(weight_files(saved.folder, saved.name))
    model = Model.allocate(saved.shape, device)
    if saved.hf_config is None:
        model.load_weights(stored)
    else:
        load_hf_weights(model, stored, saved.hf_config, saved.name)
    if not saved.checked:
        check_logits(model, saved.folder, saved.name)
    return model.eval()
