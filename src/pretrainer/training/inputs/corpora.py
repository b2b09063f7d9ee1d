"""Finds and tokenizes a config's corpora: everything that comes before the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError, suggest
from pretrainer.data.config import Layout, Reading
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import find_test_split, find_validation_split
from pretrainer.data.preprocess.assign_splits import find_marked_validation
from pretrainer.data.preprocess.mixture_overlap import find_overlaps
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.preprocess.workers import Workers
from pretrainer.data.sampling.lanes import supports_lanes
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.overlap import separate_validation, share_digests
from pretrainer.data.saved.sources import locate_corpora
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.source_names import source_names
from pretrainer.model_io.embedding_defaults import with_embedding_defaults
from pretrainer.model_io.load.locate import register_remote_code
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.objectives.base import Objective
from pretrainer.objectives.batch_sampler import BatchSampler, Cut
from pretrainer.objectives.common.data_checks import (
    check_datasets,
    objective_class_for,
    require_examples,
)
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.tokenization.processor import Processor
from pretrainer.training.config import Config
from pretrainer.training.inputs.processor import build_processor
from pretrainer.training.inputs.teacher import TeacherSource, find_teacher
from pretrainer.training.stages import check_weight_counts, fixed_length_error, source_weights

SPLITS = ("train", "validation", "test", "all")


def objective_class(config: Config) -> type[Objective]:
    """Return the config's objective, adapted to pre-tokenized examples if the data has any."""
    return objective_class_for(OBJECTIVES[config.objective.name], config.data)


@dataclass(frozen=True)
class PreparedData:
    """A run's processor and tokenized corpora."""

    processor: Processor
    base: PretrainedSource | None  # the pretrained model to start from
    train: list[PreparedCorpus]
    valid: list[PreparedCorpus]
    teacher: TeacherSource | None = None
    scores_slices: bool = True  # whether the records that `train` holds out are validated on

    @property
    def datasets(self) -> list[TokenizedDataset]:
        """The training datasets, one per corpus."""
        return [corpus.main for corpus in self.train]

    @property
    def base_vocab_size(self) -> int | None:
        """The size of the pretrained model's vocabulary, including any VQ tokens."""
        processor = self.base.processor() if self.base else None
        return processor.vocab_size + processor.codebook_size if processor else None

    def validation_sources(self, objective: Objective) -> dict[str, TokenizedDataset]:
        """Return by name the validation datasets that give the objective at least one example."""
        parts = [(x, x.main) for x in self.valid]
        if self.scores_slices:
            parts += [(x, x.held_out) for x in self.train]
        parts = [(x, part) for x, part in parts if part.tokens]
        names = source_names([corpus.corpus_files for corpus, _ in parts])
        return {
            name: part
            for name, (_, part) in zip(names, parts, strict=True)
            if len(objective.validation_source(part))
        }

    def held_out(self, objective: Objective) -> list[TokenizedDataset]:
        """Return the datasets of `validation_sources`."""
        return list(self.validation_sources(objective).values())

    def summary(self) -> dict[str, Any]:
        train = [corpus.summary() for corpus in self.train]
        totals = {
            key: sum(corpus[key] for corpus in train)
            for key in ("records", "tokens", "skipped", "files_reused")
        }
        valid = [corpus.summary() for corpus in self.valid]
        return totals | {"vocab_size": self.processor.vocab_size, "train": train, "valid": valid}

    def with_options(self, config: Config) -> Config:
        """Fill in every option of the objective, so that no later default alters the run."""
        section = config.objective
        base_labels = self.base.arch.head.labels if self.base else ()
        objective = objective_class(config)
        options = with_embedding_defaults(objective, section.options(), self.base)
        if not self.base:
            options = objective.options_for_new_model(options)
        options = objective.resolve_options(options, self.datasets, base_labels)
        if self.teacher:
            options = options.replace(teacher=self.teacher.pinned_name)
        return config.replace(objective=section.with_options(options))

    def _cut(self, config: Config, seq_len: int) -> Cut:
        dual = self.base.arch.dual if self.base else config.model.encoder == "dual"
        options = config.objective.options()
        objective = objective_class(config)(options, self.processor, seq_len, config.data, dual)
        if isinstance(objective, LanguageModeling):
            objective.regularization = value_or(config.train.regularization, 0.0)
        sources = [require_examples(objective.source(x), x, seq_len) for x in self.datasets]
        for index, stage in enumerate(config.stages or ()):
            if stage.seq_len and not all(map(supports_lanes, sources)):
                raise fixed_length_error(index, config.objective.name)
        return Cut(objective, sources)

    def _first_weights(self, config: Config) -> list[float]:
        """Return the sources' shares of the tokens at the first step, or none if they have none."""
        files = [corpus.corpus_files for corpus in self.train]
        if config.stages and (weights := config.stages[0].weights):
            sizes = [x.corpus_files.corpus.weight or x.main.tokens for x in self.train]
            return source_weights(weights, config.data, [x.entry for x in files], sizes)
        return [x.corpus.weight for x in files if x.corpus.weight]

    def batch_sampler(self, config: Config) -> BatchSampler:
        """Build the objective and its sampler. Its options, length and batch size must be set.

        The sampler keeps the first stage's weights until it is given the run's timeline.
        """
        return BatchSampler(
            *self._cut(config, int(config.data.seq_len)),
            weights=self._first_weights(config),
            batch_size=int(config.train.batch_size),
            seed=config.train.seed,
            fingerprints=[dataset.fingerprint for dataset in self.datasets],
            cut_at=partial(self._cut, config),
            teacher=self.teacher.model.arch if self.teacher else None,
        )

    def check(self, objective: Objective) -> Counter[str]:
        """Raise if the objective cannot use the data. Count the overlong training records."""
        for dataset in self.datasets:
            objective.check_training_data(dataset)
        for corpus in self.valid:
            source = objective.validation_source(corpus.main)
            require_examples(source, corpus.main, objective.seq_len)
        check_datasets(objective, self.held_out(objective))
        return check_datasets(objective, self.datasets, "training")


def _find_base_model(config: Config, step: int | None) -> PretrainedSource | None:
    if not (model := config.model).path:
        return None
    try:
        implementation = model.requested_implementation
        return find_model(model.path, True, model.trust_remote_code, implementation, step)
    except UserError as error:
        raise UserError(f"model.path: {error}") from None


def _warn_of_unused_keys(config: Config) -> None:
    name = config.objective.name
    layout = OBJECTIVES[name].layout
    unused: tuple[str, ...] = ("label_field", "documents")
    if schema_of(layout).is_task or layout in ("labelled", "labelled_images"):
        unused = ("documents",)
    elif layout in ("documents", "sentences"):
        unused = ("pair_field", "label_field")
    if not schema_of(layout).accepts_pretokenized:
        unused = (*unused, "special_tokens")
    for key in unused:
        if any(getattr(corpus, key) != "auto" for corpus in config.data.corpora("train")):
            warn(f"data.{key} has no effect under the objective {name}.")
    if config.data.isolate_documents is True and "documents" in unused:
        warn(f"data.isolate_documents has no effect: each row of {name} stands alone.")


def _refuse_unread_keys(config: Config) -> None:
    name = config.objective.name
    layout = OBJECTIVES[name].layout
    schema = schema_of(layout)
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
            raise UserError(f"data.max_seconds: {name} reads no audio. Remove it.")


def _require_one_fold(config: Config) -> None:
    if not schema_of(OBJECTIVES[config.objective.name].layout).is_task:
        raise UserError("data.folds: only a task on text is cross-validated. Remove it.")
    if config.data.valid:
        raise UserError("data.folds: each fold is validated on its own part. Remove data.valid.")
    if config.data.fold is None:
        raise UserError("data.folds: name one with data.fold, or let `finetune` run them all.")


def _exclude_validation_files(valid: list[CorpusFiles], train: CorpusFiles) -> None:
    """Remove from `train` the files that are also in `valid`.

    If that would leave no file, nothing is removed, since a column may name each row's split.
    """
    held_out = {file.path.resolve() for corpus in valid for file in corpus.files}
    shared = [file for file in train.files if file.path.resolve() in held_out]
    if shared and len(shared) < len(train.files):
        if train.corpus.version > 1 and any(corpus.other_splits for corpus in valid):
            return  # they share only a list of image or audio files
        train.files = [file for file in train.files if file.path.resolve() not in held_out]
        train.held_out_paths |= {str(file.path.resolve()) for file in shared}
        notice(f"Not training on {len(shared)} file(s) of data.valid (first: {shared[0].name}).")


def _own_validation(files: CorpusFiles, layout: Layout) -> list[CorpusFiles]:
    """Return the validation data that comes with a corpus."""
    if isinstance(files, TokenCorpus):
        return files.own_validation
    found = find_validation_split(files, layout) or find_marked_validation(files, layout)
    return [found] if found else []


def locate_data(config: Config) -> tuple[list[CorpusFiles], list[CorpusFiles]]:
    """Find the training and validation files, and mark the corpora that need a validation split."""
    layout = OBJECTIVES[config.objective.name].layout
    if config.data.folds:
        _require_one_fold(config)
    train = locate_corpora(config.data.corpora("train"), "data.train", layout)
    check_weight_counts(config, len(train))
    valid = locate_corpora(config.data.corpora("valid"), "data.valid", layout)
    if config.data.exclude and not any(files.excluded for files in (*train, *valid)):
        warn("data.exclude matches no file.")
    bundled: list[list[CorpusFiles]] = [[] for _ in train]  # each corpus's own validation data
    splits_itself = not config.data.valid or config.data.keep_split
    for files in train:
        _exclude_validation_files(valid, files)
    if splits_itself:
        bundled = [_own_validation(files, layout) for files in train]
    unseen = [*valid, *(files for own in bundled for files in own)]
    texts = [files for files in train if not isinstance(files, TokenCorpus)]
    tests = [test for files in texts if (test := find_test_split(files, layout))]
    # Under data version 1, one folder's validation files served all the corpora of a task.
    serves_all = config.data.version == 1 and any(x.other_splits for own in bundled for x in own)
    for files, held_out in zip(train, bundled, strict=True):
        files.holds_out = splits_itself and not (held_out or serves_all)
        files.validation = (*unseen, *tests)
    return train, valid or unseen


def _prepare_training_data(
    train: list[CorpusFiles], prepare: Callable[..., PreparedCorpus]
) -> list[PreparedCorpus]:
    """Prepare each corpus, such that none holds out a record that another one trains on.

    A corpus that does so is prepared again, with those records moved to its training split.
    """
    prepared = [prepare(files) for files in train]
    if train[0].corpus.version == 1:
        return prepared
    for index, digests in enumerate(find_overlaps(prepared)):
        if digests:
            train[index].trained_elsewhere = digests
            files_reused = prepared[index].files_reused
            prepared[index] = replace(prepare(train[index]), files_reused=files_reused)
    return prepared


def _prepare_all(
    train: list[CorpusFiles],
    valid: list[CorpusFiles],
    processor: Processor,
    layout: Layout,
    tokenize: Callable[..., PreparedCorpus],
) -> tuple[list[PreparedCorpus], list[PreparedCorpus]]:
    """Tokenize the text and open the token files, such that no validation record is trained on."""

    def prepare(files: CorpusFiles, validation: Sequence[TokenizedDataset] = ()) -> PreparedCorpus:
        if isinstance(files, TokenCorpus):
            return files.open(processor, layout, validation)
        return tokenize(files)

    held_out = [prepare(files) for files in valid]
    share_digests(held_out, train, processor, layout)
    trained = _prepare_training_data(train, partial(prepare, validation=[x.main for x in held_out]))
    return separate_validation(trained, held_out, processor)


def prepare_data(
    config: Config,
    processor: Processor | None = None,
    resumed: bool = False,
    quiet: bool = False,
    verified_step: int | None = None,
    on_slow: Callable[[float], None] | None = None,
    tokenize: Callable[..., PreparedCorpus] | None = None,
    check_files: Callable[[list[CorpusFiles]], None] | None = None,
) -> PreparedData:
    """Find and tokenize the data, or load it from the cache.

    A `resumed` run passes its checkpoint's processor, and no longer needs `model.path` to exist.
    `verified_step` is that of the checkpoint which rank 0 has found at `model.path`.
    `on_slow` is called with the estimated seconds if tokenizing will take long.
    `tokenize` takes the place of `prepare_corpus`, to write the tokens elsewhere than the cache.
    `check_files` may refuse the corpora once they are found, before anything is tokenized.
    """
    _refuse_unread_keys(config)
    train, valid = locate_data(config)
    if check_files:
        check_files([*train, *valid])
    _warn_of_unused_keys(config)
    if resumed and config.model.path and config.model.trust_remote_code:
        register_remote_code(config.model.path)
    base = None if resumed else _find_base_model(config, verified_step)
    teacher = find_teacher(config)
    if processor is None:
        with_tokenizer = teacher.lend_tokenizer(config, train) if teacher else config
        processor = build_processor(with_tokenizer, base, train)
    if teacher:
        teacher.require_vocabulary(processor.input_tokenizer)
    layout = OBJECTIVES[config.objective.name].layout
    tokenize = tokenize or partial(prepare_corpus, device=config.train.device)
    with Workers(config.engine, on_slow) as workers:
        prepare = partial(tokenize, processor=processor, layout=layout, workers=workers)
        trained, held_out = _prepare_all(train, valid, processor, layout, prepare)
    scores_slices = not (config.data.valid and config.data.keep_split)
    data = PreparedData(processor, base, trained, held_out, teacher, scores_slices)
    if not quiet:
        for corpus in data.train:
            corpus.print_summary()
        if data.valid:
            notice("For validation:")
        for corpus in data.valid:
            corpus.print_summary()
    return data
