"""The logit check that import and export both pass before they report success."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pretrainer.core.errors import PretrainerError
from pretrainer.hf.weights import OLD_NAMES
from pretrainer.models.model import Model

PROBE_LENGTH = 64
TOLERANCE = 1e-3  # of the largest logit; rounding alone stays a hundred times below


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@torch.no_grad()
def check_logits(model: Model, folder: Path, name: str) -> float:
    """Load `folder` in plain `transformers`, and return the largest difference from `model`."""
    from transformers import AutoModelForCausalLM

    with _without_progress_bars():
        theirs: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            key_mapping=OLD_NAMES,
        )
    size = (2, min(PROBE_LENGTH, model.shape.max_positions))
    tokens = torch.randint(model.shape.vocab_size, size, generator=torch.Generator().manual_seed(0))
    expected = theirs.eval()(tokens, attention_mask=torch.ones_like(tokens)).logits
    with model.evaluating():
        difference = (model(tokens.to(model.device)).cpu() - expected).abs().max().item()
    if not difference <= TOLERANCE * max(1.0, expected.abs().max().item()):
        raise PretrainerError(
            f"The logits of {name} differ by {difference:.3g} between Pretrainer and transformers. "
            "Its weights are not finite, or its config has an option that is not supported."
        )
    return difference
