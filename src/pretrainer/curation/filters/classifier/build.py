"""Trains the quality classifier, or finds out which kind the user has given."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pretrainer.core import storage
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.core.version import __version__
from pretrainer.curation.filters.classifier import training
from pretrainer.curation.filters.classifier.labels import min_probability, require_no_label
from pretrainer.curation.filters.classifier.linear import MANIFEST, LinearClassifier
from pretrainer.curation.filters.classifier.passages import MAX_PASSAGES, choose_passages
from pretrainer.curation.filters.classifier.stage import QualityFilter
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.data.discovery.curated import CLASSIFIER
from pretrainer.engine.task_files import absolute

MIN_USEFUL_ACCURACY = 0.52
MIN_USUAL_SHARE_KEPT = 0.05


@dataclass(frozen=True)
class StoredLinear:
    folder: Path
    fingerprint: str

    def load(self) -> LinearClassifier:
        return LinearClassifier.load(self.folder)


def _report(model: LinearClassifier) -> None:
    facts = model.training
    notice(
        f"Quality classifier: trained on {facts['examples']:,} passages of the examples and "
        f"{facts['input_sample']:,} of the input. Held-out accuracy: {facts['accuracy']:.0%}, in "
        f"which the input's good text counts as a mistake. A score of 0.5 keeps "
        f"{facts['examples_kept']:.0%} of the examples and about "
        f"{facts['input_kept']:.0%} of the input."
    )
    if facts["accuracy"] < MIN_USEFUL_ACCURACY:
        warn(
            "the quality classifier can hardly tell curate.good_examples from the input. Either "
            "most of the input is as good, or it needs more examples."
        )
    elif facts["input_kept"] < MIN_USUAL_SHARE_KEPT:
        warn(
            "hardly any input resembles curate.good_examples. Check that they have its language "
            "and cover its subjects."
        )


def build_trained_filter(
    keys: ContentKeys,
    examples: Iterable[str],
    sample_corpus: Callable[[int], list[str]],
    work: Path,
) -> QualityFilter:
    """Train a classifier into `work`, unless that has one for the same examples and sample."""
    min_score = min_probability(keys)
    good = choose_passages(examples)
    training.require_enough_examples(good)
    sample = choose_passages(sample_corpus(MAX_PASSAGES))
    version = __version__
    inputs = value_digest(version, [x[:3] for x in good], [x[:3] for x in sample])
    folder, model = absolute(work / CLASSIFIER), None
    with suppress(DamagedFile, FileNotFoundError):
        model = LinearClassifier.load(folder)
    if model is None or model.training.get("inputs") != inputs:
        model = training.train_classifier(good, sample)
        model = replace(model, training=model.training | {"inputs": inputs})
        model.save(folder)
    _report(model)
    return QualityFilter(StoredLinear(folder, model.digest), min_score)


def build_given_filter(keys: ContentKeys, name: str, work: Path) -> QualityFilter:
    """Open the classifier `name`. An output folder of `curate` stands for the one in it."""
    path = absolute(storage.locate(name))
    if path.name.startswith(f"{CLASSIFIER}.") and storage.is_file(path.parent / MANIFEST):
        path = path.parent
    for folder in (path, path / CLASSIFIER):
        if storage.is_file(folder / MANIFEST):
            require_no_label(keys)
            model = LinearClassifier.load(folder)
            copy = absolute(work / "given_classifier")  # the original may lie in the output
            model.save(copy)
            return QualityFilter(StoredLinear(copy, model.digest), min_probability(keys))
    if storage.is_file(path):
        from pretrainer.curation.filters.classifier.fasttext_file import build_fasttext_filter

        if path.name.startswith(("model.safetensors", "pytorch_model", "config.json")):
            raise UserError(f"curate.classifier: {name} is a part of a model. Name its folder.")
        if storage.is_remote(path):
            raise UserError(f"curate.classifier: fastText reads only local files. Copy {name}.")
        return build_fasttext_filter(keys, path)
    from pretrainer.curation.filters.classifier.transformer import build_transformer_filter

    return build_transformer_filter(keys, name)
