"""Averages the weights of several models that have the same architecture."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.mapping.hf_config import TRAINING_SETTINGS
from pretrainer.model_io.save.export import export_model
from pretrainer.models.base import WeightReader


def average_weight(readers: Sequence[WeightReader], name: str) -> Tensor:
    """Return the mean of the weight `name` over `readers`, accumulated in float64."""
    total = readers[0](name).double()
    for read in readers[1:]:
        total = total + read(name)
    return (total / len(readers)).float()


def export_average(models: Sequence[PretrainedSource], out: Path) -> None:
    """Export the average of `models`, which must agree in architecture and vocabulary."""
    first = models[0]
    processor = first.require_processor()
    ignored = {*TRAINING_SETTINGS, "unequal"}
    settings = {key: value for key, value in first.arch.model_dump().items() if key not in ignored}
    for other in models[1:]:
        other_settings = other.arch.model_dump()
        different = [key for key, value in settings.items() if other_settings[key] != value]
        tokenizer, other_tokenizer = processor.tokenizer, other.require_processor().tokenizer
        if tokenizer and other_tokenizer and other_tokenizer.vocabulary != tokenizer.vocabulary:
            different.append("vocabulary")
        if different:
            raise UserError(
                f"{other.name} and {first.name} differ in their {different[0]}, so their weights "
                "cannot be averaged. Name models that come from one run, or from one base."
            )
    meta_models, readers = zip(*map(open_weights, models), strict=True)
    base = first.inheritance
    if any(other.inheritance.dtype != base.dtype for other in models):
        base = replace(base, dtype="fp32")
    export_model(
        meta_models[0],
        processor,
        out,
        first.derived_metadata,
        read=partial(average_weight, readers),
        base=base,
    )
