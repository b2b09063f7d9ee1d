"""A model under another vocabulary, which keeps the rows of the tokens that both have."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.core.seeds import derive_seed
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.save.export import export_model
from pretrainer.models.build import build_on_meta
from pretrainer.models.init import USUAL_STD
from pretrainer.tokenization.tokenizer import Tokenizer


def moved_rows(table: Tensor, old: Mapping[str, int], new: Mapping[str, int]) -> Tensor:
    """New rows are random, and the same for every table of one shape, so ties hold."""
    size = 1 + max(new.values()), *table.shape[1:]
    rows = USUAL_STD * torch.randn(
        size, generator=torch.Generator().manual_seed(derive_seed(0, "rows"))
    )
    shared = [token for token in new if token in old]
    rows[[new[token] for token in shared]] = table[[old[token] for token in shared]].float()
    return rows


def adapt_model(saved: PretrainedSource, new: Tokenizer, out: Path) -> int:
    """Return the number of tokens that keep their rows."""
    if (old := saved.require_tokenizer()).medium or old.target is not old:
        raise UserError(f"{saved.name} has more than one vocabulary of text. Adapt another model.")
    arch = saved.arch.with_settings(vocab_size=new.size, first_new_token=None)
    if arch.second:
        arch = arch.with_settings(second=arch.second.with_settings(vocab_size=new.size))
    if arch.hf_model:
        from pretrainer.models.hf_wrapper.config import changed_hf_model

        arch = changed_hf_model(saved.arch, arch, {})
    model, read = open_weights(saved)
    tables = model.vocab_parameters()

    def moved(name: str) -> Tensor:
        if name not in tables:
            return read(name)
        lying = len(values := read(name)) == 1  # BART's bias
        rows = moved_rows(values[0] if lying else values, old.vocabulary, new.vocabulary)
        return rows[None] if lying else rows

    new = new.framed() if old.frame.after else new
    base = saved.inheritance.renumbered(old, new)
    export_model(build_on_meta(arch), new, out, saved.recipe, read=moved, base=base)
    return len(old.vocabulary.keys() & new.vocabulary.keys())
