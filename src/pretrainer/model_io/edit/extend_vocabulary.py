"""Adds tokens to a model. A new embedding starts from the mean of the subwords it replaces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.model_io.edit.bigram_init import add_bigram_features
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.save.export import export_model
from pretrainer.models.build import build_on_meta, build_with_weights, inherited_weights
from pretrainer.models.compose import with_vocab_size
from pretrainer.tokenization.config import ExtendOptions
from pretrainer.tokenization.extend import ExtendedTokenizer, extend_tokenizer
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer


def _export_extended(
    source: PretrainedSource, extended: ExtendedTokenizer, ids: Tensor | None, out: Path
) -> None:
    """Export the model with embeddings for the new tokens. `ids` give them bigram features."""
    first_new = source.require_tokenizer().size
    size = extended.tokenizer.size
    arch = with_vocab_size(source.arch, size).with_settings(first_new_token=first_new)
    model = build_on_meta(arch)
    vocab_parameters = model.vocab_parameters()
    read = inherited_weights(*open_weights(source), arch)

    def read_means(name: str) -> Tensor:
        if name not in vocab_parameters:
            return read(name)
        values = read(name).to(torch.float32, copy=True)
        rows = values[0] if len(values) == 1 else values  # BART's bias is (1, vocab)
        rows[first_new:size] = torch.stack([rows[pieces].mean(0) for pieces in extended.old_ids])
        return values

    fitted: dict[str, Tensor] = {}
    if ids is not None:
        loaded: Any = build_with_weights(arch, read_means, "cpu").eval()
        if arch.hf_model and loaded.output_head is None:
            raise UserError(f"--init bigrams: {source.name} has an unusual output head. Use mean.")
        add_bigram_features(loaded, ids, slice(first_new, size))
        fitted = {name: loaded.get_parameter(name).detach() for name in vocab_parameters}
        del loaded

    def read_extended(name: str) -> Tensor:
        return fitted[name] if name in fitted else read_means(name)

    export_model(
        model,
        Processor(extended.tokenizer),
        out,
        source.derived_metadata,
        read=read_extended,
        base=source.inheritance,
    )


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> Tensor:
    """Return the token ids of all `texts`, one after another."""
    encodings = tokenizer.encode_batch(texts)
    return torch.cat([torch.tensor(encoding.ids, dtype=torch.int64) for encoding in encodings])


def extend_model(
    source: PretrainedSource, texts: Sequence[str], options: ExtendOptions, out: Path
) -> dict[str, Any]:
    """Learn new tokens from `texts`, export the model, and return a summary."""
    processor = source.require_processor()
    if processor.has_media:
        raise UserError(f"{source.name} takes images or audio too. Extend a model of text alone.")
    if processor.target_tokenizer:
        raise UserError(
            f"The tokenizer of {source.name} cannot be extended. Use a model with one vocabulary."
        )
    if options.init == "bigrams" and not source.arch.is_causal_lm:
        raise UserError(f"--init bigrams: {source.name} is not a causal language model. Use mean.")
    old, count = source.require_tokenizer(), options.add
    extended = extend_tokenizer(old, texts, count, source.name)
    if not (added := len(extended.old_ids)):
        raise UserError(
            f"--data: the tokenizer of {source.name} needs no new token for this text. "
            "Give it more, or train with the tokenizer as it is."
        )
    if added < count:
        notice(f"The text is enough for only {added:,} new tokens.")
    ids = _encode(extended.tokenizer, texts)
    _export_extended(source, extended, ids if options.init == "bigrams" else None, out)
    characters = sum(map(len, texts))
    return {
        "path": str(out),
        "vocab_size": extended.tokenizer.size,
        "added": added,
        "tokens_per_character_before": sum(map(len, old.encode_batch(texts))) / characters,
        "tokens_per_character_after": len(ids) / characters,
    }
