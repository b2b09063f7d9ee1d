"""Finds `objective.teacher`, and checks that it suits the run, before any weight is read."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pretrainer.checkpoint import store
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, value_digest
from pretrainer.core.hub import pin_revision
from pretrainer.core.storage import in_parallel
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.digests import content_digest
from pretrainer.data.io.formats import File
from pretrainer.data.saved.corpus import SavedCorpus
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config

KEY = "objective.teacher"
MAX_PADDING = 1024  # the rows by which a model may exceed its vocabulary, for faster matmuls


@dataclass(frozen=True)
class TeacherSource:
    """A teacher whose weights have not been read yet."""

    model: PretrainedSource
    tokenizer: Tokenizer | None  # None if it has none of its own

    @property
    def pinned_name(self) -> str:
        """Its name, with the commit if it is on the Hub."""
        return pin_revision(self.model.name, self.model.folder)

    @property
    def max_length(self) -> float:
        """The longest sequence that it can read. Other kinds of positions set no limit."""
        arch = self.model.arch
        return arch.max_positions if {"learned", "rotary"} & set(arch.positions.kinds) else math.inf

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its weights and config, which does not depend on where they are."""
        folder = self.model.folder
        if store.is_checkpoint(folder):
            entries = sorted(store.read_entries(folder).items())
            return value_digest(
                [x["sha256"] for name, x in entries if name.startswith(store.WEIGHTS)]
            )
        files = [File(x, str(x), None) for x in FolderWeights(folder, self.model.name).files]
        return value_digest(file_digest(folder / "config.json"), in_parallel(content_digest, files))

    def require_length(self, length: object, key: str) -> None:
        """Raise if `length`, the value of the config's `key`, exceeds the teacher's context."""
        if isinstance(length, int) and length > self.max_length:
            raise UserError(
                f"{KEY}: {self.model.name} has a context of {self.max_length:,} tokens, and {key} "
                f"is {length:,}. Lower {key}, or name another teacher."
            )

    def lend_tokenizer(self, config: Config, corpora: Sequence[CorpusFiles]) -> Config:
        """Return a config that names the teacher's tokenizer, if nothing else gives the run one."""
        is_saved = any(isinstance(corpus, SavedCorpus) for corpus in corpora)
        if config.model.path or config.tokenizer.path or is_saved:
            return config
        if self.tokenizer is None:
            raise UserError(
                f"{KEY}: {self.model.name} has no tokenizer. Name it with tokenizer.path."
            )
        trusted = config.tokenizer.trust_remote_code or self.model.trusted
        section = config.tokenizer.replace(path=str(self.model.folder), trust_remote_code=trusted)
        return config.replace(tokenizer=section)

    def require_vocabulary(self, student: Tokenizer) -> None:
        """Raise unless each of the student's token ids means the same to the teacher."""
        name, rows = self.model.name, self.model.arch.vocab_size
        if self.tokenizer and (difference := _difference(self.tokenizer, student)):
            raise UserError(
                f"{KEY}: {name} has another vocabulary than the student: {difference}. Name a "
                "teacher with the student's tokenizer, or remove tokenizer.path and model.path to "
                "train a new student with the teacher's."
            )
        if rows < student.size or (not self.tokenizer and rows >= student.size + MAX_PADDING):
            raise UserError(
                f"{KEY}: {name} predicts {rows:,} tokens, and the vocabulary has {student.size:,}. "
                "Use the tokenizer that it was trained with."
            )
        if not self.tokenizer:
            warn(f"{name} has no tokenizer, so it is taken to have the student's vocabulary.")


def _difference(teacher: Tokenizer, student: Tokenizer) -> str | None:
    """Describe how two vocabularies differ, or return None if they are equal."""
    if teacher.size != student.size:
        return f"{teacher.size:,} tokens, not {student.size:,}"
    differing = teacher.vocabulary.items() ^ student.vocabulary.items()
    if not differing:
        return None
    first = min(token_id for _, token_id in differing)
    return (
        f"its token {first} is {teacher.id_to_token(first)!r}, not {student.id_to_token(first)!r}"
    )


def _why_not_a_teacher(arch: Architecture) -> str | None:
    if arch.modality != "text":
        return f"reads {arch.modality}"
    if arch.is_causal_lm:
        return None
    if arch.decoder_layers:
        return "is an encoder-decoder"
    return "reads both ways" if arch.sees_ahead else "has no head that predicts the next token"


def find_teacher(config: Config, weights: bool = True) -> TeacherSource | None:
    """Open and check the run's teacher, or return None if its objective has none.

    If `weights` is false, the weight files are neither downloaded nor listed.
    """
    if not OBJECTIVES[config.objective.name].requirements.has_teacher:
        return None
    if not (name := config.objective.teacher_name):
        raise UserError(
            f"{KEY}: this key is required. Name the model to learn from, as in {KEY}=runs/large"
        )
    try:
        model = find_model(name, weights, config.model.trust_remote_code)
        if not model.arch.hf_model and (model.hf_config or {}).get("is_decoder"):
            # A causal BERT, which the built-in family would run in both directions.
            model = find_model(name, weights, model.trusted, "transformers")
        if not weights and not model.arch.head.kinds:  # only the weights would show its head
            model = replace(model, arch=model.arch.with_settings(targets=("lm",)))
        if reason := _why_not_a_teacher(model.arch):
            raise UserError(f"{name} {reason}. Name a causal language model.")
        processor = model.processor(config.tokenizer.trust_remote_code)
    except UserError as error:
        is_gone = os.path.isabs(name) and not os.path.exists(name)  # as a resumed run names it
        fix = f" If the teacher has moved, add {KEY}=NEW_PATH." if is_gone else ""
        raise UserError(f"{KEY}: {error}{fix}") from None
    teacher = TeacherSource(model, processor.tokenizer if processor else None)
    teacher.require_length(config.data.seq_len, "data.seq_len")
    for index, stage in enumerate(config.stages or ()):
        teacher.require_length(stage.seq_len, f"stages[{index}].seq_len")
    if config.data.isolate_documents is True and model.arch.encoder != "transformer":
        raise UserError(
            f"data.isolate_documents: the teacher {name} carries its state across a row. Set it "
            "to false."
        )
    return teacher
