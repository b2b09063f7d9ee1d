"""Opens flat token files as a dataset, through a document index that is built once and mapped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.console import Progress, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned, value_digest, write_versioned
from pretrainer.core.storage import in_parallel
from pretrainer.data.config import Layout
from pretrainer.data.io.skip_counter import VALIDATION_COPY
from pretrainer.data.preprocess.summary import PreparedCorpus, all_in_validation_error
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.digests import FlatDataset, token_digests
from pretrainer.data.saved.flat.formats import TokenFile, map_ids
from pretrainer.data.saved.flat.index import COLUMNS, TokenStream, write_index
from pretrainer.data.saved.flat.scan import (
    VERSION,
    ScannedFile,
    Vocabulary,
    file_key,
    scan_file,
)
from pretrainer.data.saved.ranges import RangeStore
from pretrainer.data.store.cache import cached
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.tokenization.processor import Processor


@dataclass
class FlatCorpus(TokenCorpus):
    """The flat token files of one split of a corpus."""

    indexes: dict[str, Path] = field(default_factory=dict)  # Megatron's, by the name of the .bin
    test: "FlatCorpus | None" = None  # the test split, whose documents are not trained on
    has_own_vocabulary: bool = False  # whether nanoGPT's meta.pkl lies beside the files

    @property
    def token_files(self) -> list[TokenFile]:
        return [TokenFile(x.path, x.name, self.indexes.get(x.name)) for x in self.files]

    @cached_property
    def digest(self) -> str:
        return value_digest(list(map(file_key, self.token_files)), self.corpus.token_dtype)

    def open(
        self, processor: Processor, layout: Layout, validation: Sequence[TokenizedDataset] = ()
    ) -> PreparedCorpus:
        vocabulary = Vocabulary(processor.input_tokenizer)
        if self.test:
            validation = [*validation, self.test.open(processor, layout).main]
        excluded = [dataset.fingerprint for dataset in validation]
        key = value_digest("flat", VERSION, self.digest, vocabulary.key, self.holds_out, excluded)
        build = partial(self._build, vocabulary, validation)
        read = partial(self._read, vocabulary)
        return cached("tokens", key, f"indexing {self.corpus.path}", build, read)

    def _stream(self, facts: Sequence[dict[str, Any]]) -> TokenStream:
        files = zip(self.token_files, facts, strict=True)
        return TokenStream([map_ids(file.path, x["dtype"], x["offset"]) for file, x in files])

    def _scan(self, vocabulary: Vocabulary) -> list[ScannedFile]:
        sizes: list[int] = []

        def scan(file: TokenFile) -> ScannedFile:
            scanned = scan_file(file, self.corpus.token_dtype, vocabulary)
            sizes.append(file.path.stat().st_size)
            progress.update(sum(sizes))
            return scanned

        vocabulary.sizes  # noqa: B018 - computed once, before the threads need it
        with Progress("Indexing", sum(x.path.stat().st_size for x in self.token_files)) as progress:
            return in_parallel(scan, self.token_files)

    def _build(
        self, vocabulary: Vocabulary, validation: Sequence[TokenizedDataset], folder: Path
    ) -> None:
        scanned = self._scan(vocabulary)
        facts = [file.facts for file in scanned]
        highest = max(x["highest_id"] for x in facts)
        if self.has_own_vocabulary and 8 * highest < vocabulary.tokenizer.size:
            raise UserError(
                f"{self.corpus.path} has no id above {highest:,}, so it uses the characters in its "
                f"meta.pkl and not this tokenizer of {vocabulary.tokenizer.size:,} tokens. A "
                "pickle is never read. Train on the text, with tokenizer.kind=char."
            )
        digests = [np.empty(0, np.uint64), *map(token_digests, validation)]
        excluded = np.unique(np.concatenate(digests))
        stream = self._stream(facts)
        index = write_index(folder, scanned, stream, vocabulary, self.holds_out, excluded)
        if index["copies"] and not index["records"]:
            raise all_in_validation_error(self)
        if not index["records"]:
            raise UserError(f"{self.corpus.path} holds no tokens of text. Name other files.")
        write_versioned(folder / "index.json", "token-index", VERSION, index | {"files": facts})

    def _warn_of_missing_separators(
        self, facts: Sequence[dict[str, Any]], vocabulary: Vocabulary
    ) -> None:
        streams = [x for x in facts if x["is_stream"]]
        if streams and not any(x["separators"] for x in streams):
            tokens = " or ".join(
                map(str, map(vocabulary.tokenizer.id_to_token, vocabulary.separators))
            )
            warn(
                f"{self.corpus.path} has no {tokens} token, so each file is one document. If it "
                "should have some, check tokenizer.path and tokenizer.special_tokens.eos."
            )

    def _read(self, vocabulary: Vocabulary, folder: Path) -> PreparedCorpus:
        index = read_versioned(folder / "index.json", "token-index", VERSION)
        facts, path = index["files"], self.corpus.path
        self._warn_of_missing_separators(facts, vocabulary)
        stream = self._stream(facts)
        content = [[x["sha256"], x["dtype"]] for x in facts]

        def dataset(part: str) -> FlatDataset:
            starts, offsets, byte_offsets, digests = (
                map_ids(folder / part / f"{name}.bin", dtype, 0) for name, dtype in COLUMNS.items()
            )
            fingerprint = value_digest(content, index["checksums"][part])
            store = RangeStore(stream.read, starts, offsets, byte_offsets, fingerprint)
            return FlatDataset(path, store, digests, any(x["chinese"] for x in facts))

        beginning = vocabulary.tokenizer.decode(stream.read(0, min(16, len(stream))).tolist())
        types = sorted({np.dtype(x["dtype"]).name for x in facts if x["tokens"]})
        counts = {
            "records": index["records"],
            "characters": sum(x["characters"] for x in facts),
            "unknown": sum(x["unknown"] for x in facts),
            "skipped": {VALIDATION_COPY: index["copies"]} if index["copies"] else {},
            "first_skipped": {VALIDATION_COPY: path},
            "remarks": {
                f"read in place as {' and '.join(types)} token ids": len(facts),
                # Only the user can tell ids from those of another tokenizer of the same size.
                f"the tokenizer decodes the first ids as {beginning!r}": 1,
            },
        }
        return PreparedCorpus(self, dataset("main"), dataset("held_out"), counts, len(facts))
