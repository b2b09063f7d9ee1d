"""A prepared corpus, its printed summary, and the errors for a corpus that turns out empty."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pretrainer.core.console import byte_size, notice, pluralize, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.curated import curate_advice
from pretrainer.data.io.formats import extension_of
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.readers.base import FileReader
from pretrainer.data.store.dataset import TokenizedDataset


def _by_extension(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(extension_of(name) or "(none)" for name in names).most_common())


def _format_counts(counts: dict[str, int]) -> str:
    shown = [f"{count:,} {extension}" for extension, count in counts.items()]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:12], "..."])


@dataclass(frozen=True)
class PreparedCorpus:
    """A tokenized corpus. `held_out` is its validation slice, which is empty if none was taken."""

    corpus_files: CorpusFiles
    main: TokenizedDataset
    held_out: TokenizedDataset
    counts: dict[str, Any]
    files_reused: int = 0  # the files whose tokens this process did not have to make

    def verify(self) -> None:
        self.main.verify()
        if self.held_out.tokens:
            self.held_out.verify()

    def summary(self) -> dict[str, Any]:
        """Return the corpus's statistics, as `prepare --json` prints them."""
        tokens = self.main.tokens + self.held_out.tokens
        size = self.main.bytes + self.held_out.bytes
        return {
            "path": without_url_secrets(self.corpus_files.corpus.path),
            "files": len(self.corpus_files.files),
            "files_reused": self.files_reused,
            "ignored_files": self.corpus_files.ignored,
            "read_by_extension": _by_extension(file.name for file in self.corpus_files.files),
            "ignored_by_extension": _by_extension(self.corpus_files.ignored),
            "excluded_files": len(self.corpus_files.excluded),
            "other_split_files": {
                name: len(x) for name, x in self.corpus_files.other_splits.items()
            },
            "records": self.counts["records"],
            "tokens": tokens,
            "held_out_tokens": self.held_out.tokens,
            "bytes": size,
            "bytes_per_token": size / tokens,
            "tokens_per_character": tokens / max(1, self.counts["characters"]),
            "unknown_rate": self.counts["unknown"] / tokens,
            "skipped": sum(self.counts["skipped"].values()),
            "skipped_reasons": self.counts["skipped"],
            "fingerprint": value_digest(self.main.fingerprint, self.held_out.fingerprint),
        }

    def print_summary(self) -> None:
        """Print the corpus's statistics and everything that was skipped."""
        summary = self.summary()
        notice(
            f"{summary['path']}: {pluralize(summary['records'], 'record')}, "
            f"{byte_size(summary['bytes'])}, {summary['tokens']:,} tokens "
            f"({summary['bytes_per_token']:.2f} bytes per token, "
            f"{summary['tokens_per_character']:.2f} per character, "
            f"{summary['unknown_rate']:.2%} unknown), {summary['skipped']:,} skipped"
        )
        self._print_details(summary, f"{quantity(self.held_out.tokens)} tokens")

    def _print_details(self, summary: dict[str, Any], held_out: str) -> None:
        for reason, count in self.counts["skipped"].items():
            notice(f"  skipped {count:,}: {reason} (first: {self.counts['first_skipped'][reason]})")
        for remark, files in self.counts["remarks"].items():
            where = f" (in {pluralize(files, 'file')})" if summary["files"] > 1 else ""
            notice(f"  {remark}{where}")
        self._print_files(summary)
        if self.held_out.tokens:
            notice(f"  {held_out} are held out for validation")
        if summary["unknown_rate"] > 0.01:
            notice("  Warning: unknown tokens lose text. Byte-level BPE has none.")

    def _print_files(self, summary: dict[str, Any]) -> None:
        ignored, excluded = self.corpus_files.ignored, self.corpus_files.excluded
        if summary["files"] > 1 or ignored or excluded:
            notice(
                f"  read {pluralize(summary['files'], 'file')}: "
                f"{_format_counts(summary['read_by_extension'])}"
            )
        if 0 < self.files_reused < summary["files"]:
            notice(f"  reused the tokens of {pluralize(self.files_reused, 'file')}")
        if ignored:
            notice(
                f"  ignored {pluralize(len(ignored), 'file')}: "
                f"{_format_counts(summary['ignored_by_extension'])} (first: {ignored[0]})"
            )
        if self.corpus_files.needs_curate:
            notice(f"  {curate_advice(summary['path'])}")
        if excluded:
            notice(
                f"  data.exclude left out {pluralize(len(excluded), 'file')} (first: {excluded[0]})"
            )
        if self.corpus_files.corpus.split == "train":
            for name, paths in self.corpus_files.other_splits.items():
                notice(
                    f"  not trained on: {pluralize(len(paths), f'{name} file')} (first: {paths[0]})"
                )


def empty_corpus_error(corpus_files: CorpusFiles, reader: FileReader) -> UserError:
    """Return the error for a corpus that gave no tokens, with the most likely cause."""
    path = corpus_files.corpus.path
    skips = reader.skips
    if skips.skipped[VALIDATION_COPY]:
        return all_in_validation_error(corpus_files)
    if reader.num_passed_over:
        return UserError(
            f"data.skip_records: {path} has only {pluralize(reader.num_passed_over, 'record')}. "
            "Lower it."
        )
    if reader.num_records:
        return UserError(f"{path} has too little text to train on. Name a file that holds more.")
    skipped = "; ".join(
        f"{count:,} {reason}, first {skips.first_skipped[reason]}"
        for reason, count in skips.skipped.items()
    )
    fix = "Name a file that holds text."
    if any(reason.startswith("of the split") for reason in skips.skipped):
        fix = f"To take every split, write '[{{path: {path}, split: all}}]'."
    return UserError(
        f"{path} is empty: it has 0 records with text"
        f"{f' (skipped: {skipped})' if skipped else ''}, and at least 1 is needed. {fix}"
    )


def all_in_validation_error(corpus_files: CorpusFiles) -> UserError:
    return UserError(
        f"data.valid: every record of {corpus_files.corpus.path} is in the validation data "
        "too, which is never trained on. Name other data, or remove data.valid to have a slice "
        "held out."
    )
