"""The `curate` keys for masking, decontamination and the quality classifier."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Auto, Location, Section
from pretrainer.data.config import Corpus


def as_list(value: Any) -> list[Any]:
    """Return the values of a key that takes none, one or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_entries(value: Any) -> list[Any]:
    return [x if isinstance(x, dict | Corpus) else {"path": x} for x in as_list(value)]


def _as_labels(value: Any) -> list[Any]:
    """Turn `true` and `false`, which YAML has read as booleans, back into names."""
    return [str(x).lower() if isinstance(x, bool) else x for x in as_list(value)]


Entries = Annotated[tuple[Corpus, ...], BeforeValidator(_as_entries)]


class ContentKeys(Section):
    """The keys of the stages that mask, decontaminate and classify."""

    mask: bool | Auto = "auto"
    """Whether to mask personal data and keys. `auto` masks them under the preset `web`."""
    decontaminate: Entries = ()
    """The evaluation files, folders or globs, written like `data.train`. A document that overlaps
    one of their items is removed."""
    good_examples: Entries = ()
    """Examples of good text, written like `data.train`. A quality classifier is trained to tell
    them from the input."""
    classifier: Location | None = None
    """A quality classifier: one that `curate` has trained, a sequence classifier or regressor by
    folder or Hub name, or a fastText file."""
    good_label: Annotated[tuple[str, ...], BeforeValidator(_as_labels)] = ()
    """The label of `classifier` that means good, or a list of them."""
    min_quality: float | Auto = "auto"
    """The lowest quality score that is kept. `auto` is 0.5 for a probability, and a regressor
    needs a number."""

    @model_validator(mode="after")
    def _one_classifier(self) -> Self:
        if self.classifier and self.good_examples:
            raise ValueError("give classifier or good_examples, which trains one, but not both.")
        if self.good_label and not self.classifier:
            raise ValueError("good_label goes with classifier. Add that, or remove it.")
        if self.min_quality != "auto" and not (self.classifier or self.good_examples):
            raise ValueError("min_quality needs classifier or good_examples. Add one of them.")
        return self
