"""A prepared corpus, and what is said about it."""

from dataclasses import dataclass
from typing import Any

from pretrainer.core.console import byte_size, counted, notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.locate import Located
from pretrainer.data.reader import FileReader
from pretrainer.data.records import Records


@dataclass(frozen=True)
class Prepared:
    """A tokenized corpus. `held_out` is empty unless a slice was asked for."""

    located: Located
    main: Records
    held_out: Records
    counts: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        tokens = self.main.tokens + self.held_out.tokens
        size = self.main.bytes + self.held_out.bytes
        return {
            "path": self.located.corpus.path,
            "files": len(self.located.files),
            "ignored_files": self.located.ignored,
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

    def announce(self) -> None:
        facts = self.summary()
        notice(
            f"{facts['path']}: {counted(facts['records'], 'record')}, {byte_size(facts['bytes'])}, "
            f"{facts['tokens']:,} tokens ({facts['bytes_per_token']:.2f} bytes per token, "
            f"{facts['tokens_per_character']:.2f} per character, "
            f"{facts['unknown_rate']:.2%} unknown), {facts['skipped']:,} skipped"
        )
        self.explain(facts, f"{quantity(self.held_out.tokens)} tokens")

    def explain(self, facts: dict[str, Any], held_out: str) -> None:
        for reason, count in self.counts["skipped"].items():
            notice(f"  skipped {count:,}: {reason} (first: {self.counts['first_skipped'][reason]})")
        for remark, files in self.counts["remarks"].items():
            notice(f"  {remark}" + f" (in {counted(files, 'file')})" * (facts["files"] > 1))
        if ignored := self.located.ignored:
            notice(f"  ignored {len(ignored)} files that are not data (first: {ignored[0]})")
        if self.held_out.tokens:
            notice(f"  {held_out} are held out for validation")
        if facts["unknown_rate"] > 0.01:
            notice("  Warning: unknown tokens lose text. Byte-level BPE has none.")


def empty_corpus(located: Located, reader: FileReader) -> UserError:
    skipped = ", ".join(f"{count} {why}" for why, count in reader.tally.skipped.items())
    return UserError(
        f"{located.corpus.path} is empty: it has 0 records with text"
        f"{f' (skipped: {skipped})' if skipped else ''}, and at least 1 is needed. "
        "Name a file that holds text."
    )
