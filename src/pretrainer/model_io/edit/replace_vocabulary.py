"""Gives a model another vocabulary, and keeps the embeddings of the tokens that both share."""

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
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer


def remap_embeddings(matrix: Tensor, old: Mapping[str, int], new: Mapping[str, int]) -> Tensor:
    """Rearrange an embedding matrix from the vocabulary `old` to `new`.

    New tokens get random rows. These are the same for all matrices of one shape, so weights that
    were equal stay equal.
    """
    shape = 1 + max(new.values()), *matrix.shape[1:]
    generator = torch.Generator().manual_seed(derive_seed(0, "rows"))
    rows = USUAL_STD * torch.randn(shape, generator=generator)
    shared = [token for token in new if token in old]
    rows[[new[token] for token in shared]] = matrix[[old[token] for token in shared]].float()
    return rows


def export_with_vocabulary(source: PretrainedSource, new: Tokenizer, out: Path) -> int:
    """Export the model with the tokenizer `new`. Return how many tokens keep their embeddings."""
    processor = source.require_processor()
    if processor.has_media or processor.target_tokenizer:
        raise UserError(f"{source.name} has more than one vocabulary of text. Adapt another model.")
    old = source.require_tokenizer()
    arch = source.arch.with_settings(vocab_size=new.size, first_new_token=None)
    if arch.second:
        arch = arch.with_settings(second=arch.second.with_settings(vocab_size=new.size))
    if arch.hf_model:
        from pretrainer.models.hf_wrapper.config import changed_hf_model

        arch = changed_hf_model(source.arch, arch, {})
    model, read = open_weights(source)
    vocab_parameters = model.vocab_parameters()

    def read_remapped(name: str) -> Tensor:
        if name not in vocab_parameters:
            return read(name)
        values = read(name)
        is_row = len(values) == 1  # BART's bias is (1, vocab)
        rows = remap_embeddings(values[0] if is_row else values, old.vocabulary, new.vocabulary)
        return rows[None] if is_row else rows

    new = new.with_end_token() if old.special_template.after else new
    base = source.inheritance.with_vocabulary(old, new)
    model = build_on_meta(arch)
    export_model(model, Processor(new), out, source.derived_metadata, read=read_remapped, base=base)
    return len(old.vocabulary.keys() & new.vocabulary.keys())
