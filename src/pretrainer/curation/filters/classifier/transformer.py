"""Scores texts with a sequence classifier or regressor, such as the FineWeb-Edu classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, value_digest
from pretrainer.core.hub import is_hub_name, pin_revision
from pretrainer.curation.filters.classifier.labels import (
    good_label_numbers,
    min_probability,
    require_no_label,
)
from pretrainer.curation.filters.classifier.stage import QualityFilter
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.model_io.load.weights import load_weights, open_weights

MAX_CHARS_PER_TOKEN = 16  # no more of a long text is tokenized


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread, since the number of threads changes the rounding."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@dataclass(frozen=True)
class StoredTransformer:
    name: str
    good_labels: tuple[int, ...]
    fingerprint: str

    def load(self) -> "TransformerScorer":
        # The driver has compared its logits with those of `transformers`.
        return TransformerScorer(replace(find_model(self.name), checked=True), self.good_labels)


class TransformerScorer:
    """Scores the start of each text, as far as the model reads. It runs on the CPU."""

    def __init__(self, source: PretrainedSource, good_labels: tuple[int, ...]) -> None:
        self._model, self._tokenizer = load_weights(source), source.require_tokenizer()
        self._name, self._seq_len = source.name, source.seq_len
        self._problem, self._good_labels = source.arch.head.problem, list(good_labels)

    def scores(self, texts: Sequence[str]) -> list[float]:
        """Score each text on its own, since padding and the batch size change the rounding."""
        with torch.no_grad(), _one_thread():
            return [self._score(text) for text in texts]

    def _score(self, text: str) -> float:
        before, _, after = self._tokenizer.special_template
        ids = self._tokenizer.encode(text[: MAX_CHARS_PER_TOKEN * self._seq_len])
        row = [*before, *ids[: self._seq_len - len(before) - len(after)], *after]
        inputs = torch.tensor([row or [self._tokenizer.end_id or 0]])
        logits = self._model({"inputs": inputs}, returns="logits")["cls"][0].double()
        if not logits.isfinite().all():
            raise UserError(f"curate.classifier: {self._name} gives NaN. Check its weights.")
        if self._problem == "regression":
            return float(logits[self._good_labels].mean())
        if self._problem == "multi_label":
            return float(logits[self._good_labels].sigmoid().max())
        return float(logits.softmax(0)[self._good_labels].sum())


def _find_classifier(name: str) -> PretrainedSource:
    try:
        source = find_model(name)
    except UserError as error:
        problem, is_about_code, _ = str(error).partition(" If you have read and trust it")
        fix = " Call such a model from a function in curate.filters." if is_about_code else ""
        raise UserError(f"curate.classifier: {problem}{fix}") from None
    arch = source.arch
    classifies = "cls" in arch.head.kinds and not arch.head.label_groups
    if not classifies or arch.modality != "text" or arch.dual or arch.decoder_layers:
        raise UserError(
            f"curate.classifier: {name} does not classify or score single texts. Name a sequence "
            "classifier, or make one with `pretrainer finetune classifier`."
        )
    source.require_tokenizer()
    return source


def build_transformer_filter(keys: ContentKeys, name: str) -> QualityFilter:
    source = _find_classifier(name)
    head = source.arch.head
    if len(head.labels) == 1:
        require_no_label(keys)
    good_labels = (0,) if len(head.labels) == 1 else good_label_numbers(keys, head.labels)
    if head.problem != "regression":
        min_score = min_probability(keys)
    elif keys.min_quality == "auto":
        raise UserError(
            f"curate.min_quality: {name} gives a score on a scale of its own. Give the lowest "
            "score to keep. FineWeb-Edu keeps 2.5 and more, which it rounds to 3."
        )
    else:
        min_score = keys.min_quality
    open_weights(source)  # this checks the weights before any task starts
    notice(
        f"Quality classifier: {source.public_name} reads the first {source.seq_len:,} tokens of "
        "each document, on the CPU. Each worker holds a copy of it."
    )

    if is_hub_name(name):
        pinned = pin_revision(name, source.folder)
        return QualityFilter(StoredTransformer(pinned, good_labels, pinned), min_score)
    files = storage.list_files(source.folder)
    digests = {file: file_digest(path) for file, path in files.items() if file[0] != "."}
    shared = storage.locate(name) if storage.is_remote(name) else source.folder.absolute()
    worker_name = name if storage.is_remote(name) else str(shared)
    stored = StoredTransformer(worker_name, good_labels, value_digest(digests))
    return QualityFilter(stored, min_score, (shared,))
