"""A config's tokenizer and prepared data: everything that comes before the model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, suggest
from pretrainer.data.config import Reading
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import locate, own_test, own_validation
from pretrainer.data.preprocess.assign_splits import marked_validation
from pretrainer.data.preprocess.mixture_overlap import trained_elsewhere
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.model_io.load.locate import trust_code_of
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.objectives.base import Objective
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.common.data_checks import for_corpora, require_examples, review_records
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.tokenizer import run_tokenizer

SPLITS = ("train", "validation", "test", "all")


@dataclass(frozen=True)
class PreparedData:
    tokenizer: Tokenizer
    base: PretrainedSource | None  # the model to start from
    train: list[PreparedCorpus]
    valid: list[PreparedCorpus]

    @property
    def records(self) -> list[TokenizedDataset]:
        return [part.main for part in self.train]

    @property
    def known_tokens(self) -> int | None:
        """The size of the vocabulary that the model to start from was trained with."""
        own = self.base.tokenizer() if self.base else None
        return own.size + (own.codebook.size if own.codebook else 0) if own else None

    def held_out(self, objective: Objective) -> list[TokenizedDataset]:
        parts = [part.main for part in self.valid] + [part.held_out for part in self.train]
        return [part for part in parts if part.tokens and len(objective.validation_source(part))]

    def summary(self) -> dict[str, Any]:
        train = [part.summary() for part in self.train]
        totals = {key: sum(part[key] for part in train) for key in ("records", "tokens", "skipped")}
        valid = [part.summary() for part in self.valid]
        return totals | {"vocab_size": self.tokenizer.size, "train": train, "valid": valid}

    def with_options(self, config: Config) -> Config:
        """Spell out every option of the objective, so that no later default changes the run."""
        section, known = config.objective, self.base.arch.head.labels if self.base else ()
        options = for_corpora(OBJECTIVES[section.name], config.data).resolve(
            section.options(), self.records, known
        )
        return config.replace(objective=section.with_options(options))

    def batches(self, config: Config) -> BatchSampler:
        """`config` must have its options, its length and its batch size."""
        kind, seq_len = (
            for_corpora(OBJECTIVES[config.objective.name], config.data),
            int(config.data.seq_len),
        )
        dual = self.base.arch.dual if self.base else config.model.encoder == "dual"
        objective = kind(config.objective.options(), self.tokenizer, seq_len, config.data, dual)
        sources = [require_examples(objective.source(x), x, seq_len) for x in self.records]
        weights = [weight for part in self.train if (weight := part.located.corpus.weight)]
        return BatchSampler(
            objective, sources, weights, int(config.train.batch_size), config.train.seed
        )

    def check(self, objective: Objective) -> Counter[str]:
        """Refuse data that cannot serve. Return the training records that are too long, by fate."""
        for records in self.records:
            objective.check(records)
        for part in self.valid:
            require_examples(objective.validation_source(part.main), part.main, objective.seq_len)
        review_records(objective, self.held_out(objective))
        return review_records(objective, self.records, "training")


def _base_model(config: Config) -> PretrainedSource | None:
    if not (model := config.model).path:
        return None
    try:
        return find_model(model.path, True, model.trust_remote_code, model.implementation)
    except UserError as error:
        raise UserError(f"model.path: {error}") from None


def _warn_of_unused_keys(config: Config) -> None:
    name = config.objective.name
    unused = {
        **dict.fromkeys(("documents", "sentences"), ("pair_field", "label_field")),
        **dict.fromkeys(("labelled", "labelled_images"), ("documents",)),
    }.get(OBJECTIVES[name].layout, ("label_field", "documents"))
    if schema_of(OBJECTIVES[name].layout).is_task:
        unused = ("documents",)
    if not schema_of(OBJECTIVES[name].layout).accepts_pretokenized:
        unused = (*unused, "special_tokens")
    for key in unused:
        if any(getattr(corpus, key) != "auto" for corpus in config.data.corpora("train")):
            notice(f"Warning: data.{key} has no effect under the objective {name}.")
    if config.data.isolate_documents is True and "documents" in unused:
        notice(f"Warning: data.isolate_documents has no effect: each row of {name} stands alone.")


def _refuse_unread_keys(config: Config) -> None:
    name = config.objective.name
    schema = schema_of(layout := OBJECTIVES[name].layout)
    for corpus in config.data.train or ():
        if corpus.answers and layout != "blanks":
            raise UserError(f"data.train: `answers` is for cloze, not {name}. Remove it.")
        if corpus.split not in (None, *SPLITS) and not corpus.path.startswith("hf://"):
            raise UserError(
                f"data.train: files have no split {corpus.split}. {suggest('', SPLITS)}"
            )
    for corpus in config.data.corpora("train"):
        if corpus.media_field != "auto" and not schema.is_media:
            raise UserError(f"data.media_field: {name} reads only text. Remove it.")
        if corpus.max_seconds != Reading().max_seconds and schema.modality != "audio":
            raise UserError(f"data.max_seconds: {name} hears no recordings. Remove it.")


def _require_one_fold(config: Config) -> None:
    if not schema_of(OBJECTIVES[config.objective.name].layout).is_task:
        raise UserError("data.folds: only a task on text is cross-validated. Remove it.")
    if config.data.valid:
        raise UserError("data.folds: each fold is validated on its own part. Remove data.valid.")
    if config.data.fold is None:
        raise UserError("data.folds: name one with data.fold, or let `finetune` run them all.")


def _without_files_of(valid: list[CorpusFiles], located: CorpusFiles) -> None:
    """A file of both is left to validation, unless it is all there is: its rows may name splits."""
    held_out = {file.path.resolve() for other in valid for file in other.files}
    both = [file for file in located.files if file.path.resolve() in held_out]
    if both and len(both) < len(located.files):
        if located.corpus.version > 1 and any(x.other_splits for x in valid):
            return  # they share only a list of images or recordings
        located.files = [file for file in located.files if file.path.resolve() not in held_out]
        located.left_out |= {str(file.path.resolve()) for file in both}
        notice(f"Not training on {len(both)} file(s) of data.valid (first: {both[0].name}).")


def _locate(config: Config) -> tuple[list[CorpusFiles], list[CorpusFiles]]:
    """Find the training and the validation data, and say which corpora hold a slice out."""
    layout = OBJECTIVES[config.objective.name].layout
    if config.data.folds:
        _require_one_fold(config)
    train = [locate(corpus, "data.train", layout) for corpus in config.data.corpora("train")]
    valid = [locate(corpus, "data.valid", layout) for corpus in config.data.corpora("valid")]
    if config.data.exclude and not any(located.excluded for located in (*train, *valid)):
        notice("Warning: data.exclude matches no file.")
    for located in train if valid else ():
        _without_files_of(valid, located)
    own = [
        None if valid else own_validation(x, layout) or marked_validation(x, layout) for x in train
    ]
    tests = [found for located in train if (found := own_test(located, layout))]
    # Under version 1, one folder's validation files served all the corpora of a task.
    serves_all = config.data.version == 1 and any(x and x.other_splits for x in own)
    for located, held_out in zip(train, own, strict=True):
        located.split = not (valid or held_out or serves_all)
        located.validation = (*(valid or filter(None, own)), *tests)
    return train, valid or list(filter(None, own))


def _prepare_training_data(
    train: list[CorpusFiles], prepare: Callable[..., PreparedCorpus]
) -> list[PreparedCorpus]:
    """A corpus that holds out what another trains on is prepared again, to train on that too."""
    prepared = [prepare(located) for located in train]
    if train[0].corpus.version == 1:
        return prepared
    for number, digests in enumerate(trained_elsewhere(prepared)):
        if digests:
            train[number].trained = digests
            prepared[number] = prepare(train[number])
    return prepared


def prepare_data(
    config: Config, tokenizer: Tokenizer | None = None, resumed: bool = False, quiet: bool = False
) -> PreparedData:
    """Prepare the data. A `resumed` run has its tokenizer, and no longer needs `model.path`."""
    _refuse_unread_keys(config)
    train, valid = _locate(config)
    _warn_of_unused_keys(config)
    if resumed and config.model.path and config.model.trust_remote_code:
        trust_code_of(config.model.path)
    base = None if resumed else _base_model(config)
    tokenizer = tokenizer or run_tokenizer(config, base, train)
    layout = OBJECTIVES[config.objective.name].layout
    prepare = partial(
        prepare_corpus, tokenizer=tokenizer, layout=layout, device=config.train.device
    )
    held_out = [prepare(located) for located in valid]
    inputs = PreparedData(tokenizer, base, _prepare_training_data(train, prepare), held_out)
    for part in [] if quiet else inputs.train + inputs.valid:
        part.announce()
    return inputs
