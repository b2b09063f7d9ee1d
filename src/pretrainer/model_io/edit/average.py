"""The mean of several models of one shape."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.mapping.hf_config import OF_TRAINING
from pretrainer.model_io.save.export import export_model
from pretrainer.models.base import WeightReader


def mean_of(readers: Sequence[WeightReader], name: str) -> Tensor:
    total = readers[0](name).double()
    for read in readers[1:]:
        total = total + read(name)
    return (total / len(readers)).float()


def export_mean(models: Sequence[PretrainedSource], out: Path) -> None:
    first, tokenizer = models[0], models[0].require_tokenizer()
    ignored = {*OF_TRAINING, "unequal"}
    fields = {key: x for key, x in first.arch.model_dump().items() if key not in ignored}
    for other in models[1:]:
        theirs = other.arch.model_dump()
        different = [key for key, value in fields.items() if theirs[key] != value]
        different += ["vocabulary"] * (other.require_tokenizer().vocabulary != tokenizer.vocabulary)
        if different:
            raise UserError(
                f"{other.name} and {first.name} differ in their {different[0]}, so their weights "
                "cannot be averaged. Name models that come from one run, or from one base."
            )
    outlines, readers = zip(*map(open_weights, models), strict=True)
    base = first.inheritance
    if any(other.inheritance.dtype != base.dtype for other in models):
        base = replace(base, dtype="fp32")
    export_model(
        outlines[0], tokenizer, out, first.recipe, read=partial(mean_of, readers), base=base
    )
