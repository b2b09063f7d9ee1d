"""Finds and opens a corpus that `prepare --save` wrote."""

import errno
import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, value_digest
from pretrainer.core.run_files import CORPUS_MANIFEST, CORPUS_SHARDS
from pretrainer.data.config import Corpus, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.prepare import open_tokens
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.local_files import local_shards
from pretrainer.data.saved.manifest import Manifest, Part
from pretrainer.data.saved.ranges import select_records
from pretrainer.data.saved.same_tokenizer import tokenizer_difference
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import with_special_tokens
from pretrainer.tokenization.processor import Processor

TOKENIZER_KEYS = ("kind", "vocab_size", "lowercase")  # these describe a tokenizer to train
SAVE_AGAIN = "run its `prepare --save` command again"


@contextmanager
def _explain_damage(name: str) -> Iterator[None]:
    try:
        yield
    except DamagedFile as error:
        raise UserError(
            f"The saved corpus {name} is not whole: {error} Copy it again, or delete that file "
            f"and {SAVE_AGAIN}."
        ) from None


@dataclass
class SavedFolder:
    """A saved corpus, on a disk or an object store. `name` is its path as the user wrote it."""

    name: str
    root: Path
    manifest: Manifest

    def local_folder(self, folder: str) -> Path:
        """Return one of the corpus's folders, checked, and downloaded if it is remote."""
        with _explain_damage(self.name):
            return local_shards(self.root / CORPUS_SHARDS, self.manifest.files_in(folder)) / folder

    @cached_property
    def processor(self) -> Processor:
        folder = self.manifest.tokenizer
        local = self.local_folder(folder)
        names = (name.removeprefix(f"{folder}/") for name in self.manifest.files_in(folder))
        return Processor.from_files({name: (local / name).read_bytes() for name in names})

    def processor_for(
        self, section: TokenizerConfig, roles: Sequence[str], objective: str
    ) -> Processor:
        """Return the saved tokenizers, unless `section` asks for others or they lack `roles`."""
        tokenizer = self.processor.input_tokenizer
        for name, saved in self.manifest.tokenizer_keys.items():
            actual = tokenizer.size if name == "vocab_size" else "bpe" if saved == "auto" else None
            if getattr(section, name) not in ("auto", saved, actual):
                raise UserError(
                    f"tokenizer.{name}: {self.name} brings its own tokenizer, of "
                    f"{tokenizer.size:,} tokens. Remove this key, or save the text again with it."
                )
        for role in roles:
            try:
                with_special_tokens(tokenizer, section, "tokenizer").require([role], objective)
            except UserError:
                if section.special_tokens:
                    raise
                raise UserError(
                    f"The tokenizer of {self.name} has no {role} token, which the objective "
                    f"{objective} needs. Save the text again with objective={objective}."
                ) from None
        return self.processor


def find_saved(name: str) -> SavedFolder | None:
    """Return the saved corpus at a path or URL, or None if something else is there."""
    if storage.is_remote(name) and glob.has_magic(name):
        return None
    root = storage.locate(name)
    if root.name == CORPUS_MANIFEST:
        root = root.parent
    with _explain_damage(name):
        try:
            manifest = Manifest.read(root)
        except OSError as error:
            problem = "is missing" if error.errno == errno.ENOENT else "cannot be read"
            with suppress(OSError):  # if nothing here can be read, `locate` says why
                if storage.is_folder(root / CORPUS_SHARDS):
                    raise DamagedFile(f"{root / CORPUS_MANIFEST} {problem}.") from None
            return None
    if manifest is None:
        raise UserError(f"The saved corpus {name} is unfinished. To finish it, {SAVE_AGAIN}.")
    return SavedFolder(name, root, manifest)


class SavedTokens(PreparedCorpus):
    """A part of a saved corpus, whose summary counts the files that it was made from."""

    def summary(self) -> dict[str, Any]:
        assert isinstance(self.corpus_files, SavedCorpus)
        by_extension = self.corpus_files.part.source_files
        return super().summary() | {"files": self.files_reused, "read_by_extension": by_extension}


@dataclass
class SavedCorpus(TokenCorpus):
    """One part of a saved corpus, or only that part's held-out slice."""

    saved: SavedFolder = field(kw_only=True)
    part: Part = field(kw_only=True)
    only_slice: bool = field(kw_only=True, default=False)

    @property
    def tokens(self) -> int:
        return self.part.held_out_tokens if self.only_slice else self.part.tokens

    @cached_property
    def digest(self) -> str:
        return value_digest(self.saved.manifest.files_in(self.part.folder), self.only_slice)

    @cached_property
    def stored(self) -> PreparedCorpus:
        """The part as it was saved, which is the same under any tokenizer."""
        stored = open_tokens(self, self.saved.local_folder(self.part.folder))
        if not self.only_slice:
            return stored
        share = stored.held_out.tokens / (stored.main.tokens + stored.held_out.tokens)
        counts: dict[str, Any] = {"records": len(stored.held_out), "skipped": {}, "remarks": {}}
        counts |= {key: round(share * stored.counts[key]) for key in ("characters", "unknown")}
        return replace(stored, main=stored.held_out, counts=counts)

    def is_apart_from(self, training: CorpusFiles) -> bool:
        return (
            isinstance(training, SavedCorpus)
            and training.saved.manifest == self.saved.manifest
            and "all" not in (training.corpus.split, self.corpus.split)
            and (self.holds_out or self.only_slice or self.part in self.saved.manifest.valid)
        )

    def open(
        self, processor: Processor, layout: Layout, validation: Sequence[TokenizedDataset] = ()
    ) -> PreparedCorpus:
        is_chat = schema_of(layout).is_chat
        if difference := tokenizer_difference(self.saved.processor, processor, is_chat):
            raise UserError(
                f"{self.saved.name} was saved with another tokenizer than this model's: "
                f"{difference}. Save the text again with the same model.path or tokenizer.path. "
                "To train a new model with the saved tokenizer, remove those keys."
            )
        stored = self.stored
        held_out = stored.held_out
        if held_out.tokens and not (self.holds_out and self.may_hold_out):
            held_out = select_records(held_out, np.empty(0, np.int64))
        files = sum(self.part.source_files.values())
        return SavedTokens(self, stored.main, held_out, stored.counts, files_reused=files)


def _require_usable(saved: SavedFolder, corpus: Corpus, key: str, layout: Layout) -> None:
    """Raise an error if the corpus was saved for other objectives, or with other limits."""
    manifest = saved.manifest
    if manifest.layout != layout:
        raise UserError(
            f"{key}: {saved.name} was saved for the objective {manifest.objective}, as "
            f"{manifest.layout}, and this objective reads {layout}. Save the text again with "
            "this objective, in another folder."
        )
    for part in (*manifest.train, *manifest.valid):
        if part.is_examples and corpus.format != "examples":
            raise UserError(f"{key}: {saved.name} holds examples. Set data.format=examples.")
    for name in ("skip_records", "max_records"):
        value = getattr(corpus, name)
        if value and any(value != getattr(part, name) for part in manifest.train):
            raise UserError(
                f"data.{name}: the records of {saved.name} were chosen when it was saved. "
                "Remove this key, and limit the run with train.tokens."
            )


def _name(saved: SavedFolder, part: Part) -> str:
    """Name a part after the corpus, and after its source too if that tells it from the others."""
    parts = saved.manifest.train if part in saved.manifest.train else saved.manifest.valid
    is_alone = len(parts) == 1 and len(saved.manifest.train) == 1
    return saved.name if is_alone else f"{saved.name} ({part.source})"


def saved_corpora(
    saved: SavedFolder, corpus: Corpus, key: str, layout: Layout
) -> list[SavedCorpus]:
    """Return the parts of `saved` that belong to `corpus.split`.

    If `corpus` has a weight, the parts share it in proportion to their own weights or sizes.
    """
    _require_usable(saved, corpus, key, layout)
    manifest = saved.manifest

    def select(part: Part, only_slice: bool = False) -> SavedCorpus:
        entry = corpus.replace(
            path=_name(saved, part),
            weight=part.weight,
            format="examples" if part.is_examples else "auto",
        )
        return SavedCorpus(entry, [], saved=saved, part=part, only_slice=only_slice)

    train, valid = list(map(select, manifest.train)), list(map(select, manifest.valid))
    slices = [select(part, only_slice=True) for part in manifest.train if part.held_out_tokens]
    if corpus.split == "train":
        chosen = train
        for validation in valid:
            owners = [x for x in train if x.part.source == validation.part.source]
            (owners or train)[0].own_validation.append(validation)
    elif corpus.split == "all":
        chosen = [*train, *slices, *valid]
        for entry in chosen:
            entry.corpus, entry.may_hold_out = entry.corpus.replace(weight=None), False
    else:
        chosen = [*valid, *slices]
        if not chosen:
            raise UserError(f"{key}: {saved.name} has no validation data. Name other data.")
        notice(f"{saved.name}: using its {'validation data' if valid else 'held-out slice'}")
    if corpus.weight:
        shares = [entry.corpus.weight or entry.tokens for entry in chosen]
        for entry, share in zip(chosen, shares, strict=True):
            entry.corpus = entry.corpus.replace(weight=corpus.weight * (share / sum(shares)))
    return chosen
