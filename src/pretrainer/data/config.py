"""The `data` section of the config."""

import codecs
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.core.objects import is_reference

# Each format has an entry in `data.io.formats.FORMATS`.
Format = Literal["text", "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "examples"]
TaskLayout = Literal[
    "classes", "class_sets", "scores", "rankings", "similar", "tags", "spans", "choices", "blanks",
    "rewrites", "relevant",
]  # fmt: skip
# The name of the data schema that an objective reads. `data.schemas.SCHEMAS` describes each one.
Layout = Literal[
    "documents",
    "sentences",
    "pairs",
    "labelled",
    "conversations",
    "preferences",
    "tokens",
    "images",
    "labelled_images",
    "captioned_images",
    "recordings",
    "transcribed",
    TaskLayout,
]


def _check_encoding(name: str) -> str:
    try:
        if name != "auto":
            "a".encode(name)
            return codecs.lookup(name).name
    except LookupError:
        raise ValueError(
            f"there is no encoding {name!r}. Use auto, or a name such as utf-8, utf-16, big5, "
            "gb18030 or cp1252."
        ) from None
    return name


def _check_delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if text != "auto" and (len(text) != 1 or text in '"\r\n'):
        raise ValueError(f"expected one character, tab or auto, not {text!r}.")
    return text


def _check_name(name: str) -> str:
    if not name or not name.isprintable() or name != name.strip():
        raise ValueError(f"expected a short name on one line, such as wiki, not {name!r}.")
    return name


Label = Annotated[str, AfterValidator(_check_name)]  # of a curve in the logs


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Reading(Section):
    """The options for reading files, set under `data` for all corpora or in one corpus's entry."""

    format: Format | Auto = "auto"
    """The [format](data.md#formats) of the files. `examples` means
    [pretokenized examples](data.md#ready-made-examples)."""
    exclude: Annotated[tuple[Location, ...], BeforeValidator(_as_list)] = ()
    """Glob patterns of [files to leave out](data.md#folders), as in `[drafts, "*.json"]`."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "auto"
    """The text encoding of the files, such as `utf-8`, `big5`, `gb18030` or `cp1252`."""
    documents: Literal["auto", "blank_line", "line", "file"] = "auto"
    """How a text file is split into documents. `auto` keeps markup and source code whole."""
    special_tokens: Literal["auto", "text", "tokens"] = "auto"
    """Whether a [special token in the text](data.md#special-tokens-in-the-text) is encoded as
    ordinary text or as that token. `auto` uses text, but refuses a corpus that is full of them."""
    sheet: str = "auto"
    """The name of the sheet to read from an `.xlsx` file that has several."""
    text_field: str = "auto"
    """The field or column that holds the text."""
    pair_field: str = "auto"
    """The field or column that holds the second text or the target."""
    label_field: str = "auto"
    """The field or column that holds the label."""
    media_field: str = "auto"
    """The field or column that holds [the image or the audio](media-data.md)."""
    ignore_fields: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """The fields to [ignore](data.md#other-fields), even if they would affect training."""
    header: bool | Auto = "auto"
    """Whether the first row of a table of pairs or labelled texts is a header."""
    columns: tuple[str, ...] | None = None
    """The column names of a table that has no header, such as `[label, text]`."""
    delimiter: Annotated[str, AfterValidator(_check_delimiter)] = "auto"
    """The column delimiter of a table: one character, or `tab`."""
    quoting: bool | Auto = "auto"
    """Whether `"` quotes the cells of a table or is ordinary text."""
    on_error: Literal["stop", "skip"] = "stop"
    """What to do with a broken record: `stop` raises an error, and `skip` drops and counts it."""
    skip_records: Whole = 0
    """The number of training records to skip at the start of each corpus."""
    max_records: Count | None = None
    """The maximum number of training records to read from each corpus."""
    max_seconds: Annotated[PositiveFloat, Field(le=3600)] = 60.0
    """The maximum length of an audio clip, in seconds."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "uint64"] = "auto"
    """The type of the ids in [flat token files](preparing.md#token-files) that do not state it.
    `auto` tells 16, 32 and 64 bits apart by the values."""
    version: Annotated[int, Field(ge=1, le=2)] = 2
    """The [version of the rules](formats.md#data-versions) that turn files into examples. A
    resumed run keeps the version that it started with."""

    def reading(self) -> dict[str, Any]:
        """Return the options that decide how text is read, without those that a subclass adds."""
        return self.model_dump(mode="json", include=set(Reading.model_fields) - {"token_dtype"})


class Folds(Section):
    """The options for k-fold cross-validation."""

    folds: Annotated[Count, Field(ge=2)] | None = None
    """The number of folds for [cross-validation](tasks.md#grid-search-and-cross-validation)."""
    fold: Whole | None = None
    """The one fold to run, counted from 0."""

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError("data.fold counts from 0, and needs a larger data.folds.")
        return self


class Corpus(Reading, Folds):
    """One entry of `data.train` or `data.valid`."""

    path: Location
    """The file, folder, glob, URL or `hf://` name of the corpus."""
    name: Label | None = None
    """The name under which [its validation metrics](evaluation.md#each-source) are reported. The
    default is the end of its path."""
    weight: NonNegativeFloat | None = None
    """The corpus's share of the tokens; 0 leaves it out. Give a weight to every entry or none."""
    split: str | None = Field(default=None, pattern=r"^\w+$")
    """The [split](data.md#splits) to read, or `all`. The default is `train`, or `validation` under
    `data.valid`."""
    answers: Location | None = None
    """The file that holds the answers for `cloze`."""


def _as_entries(value: Any) -> Any:
    entries = _as_list(value)
    return [{"path": entry} if isinstance(entry, str | os.PathLike) else entry for entry in entries]


def _check_corpora(corpora: tuple[Corpus, ...]) -> tuple[Corpus, ...]:
    if not corpora:
        raise ValueError("the list is empty. Name at least one file.")
    if len({corpus.weight is None for corpus in corpora}) > 1:
        raise ValueError("give a weight to every entry or to none.")
    if all(corpus.weight == 0 for corpus in corpora):
        raise ValueError("every weight is 0. Raise one.")
    if any(corpus.folds for corpus in corpora):
        raise ValueError("folds are drawn over all entries. Set data.folds instead.")
    names = [corpus.name for corpus in corpora if corpus.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"several entries have the name {repeated[0]}. Give each its own.")
    return corpora


Corpora = Annotated[
    tuple[Corpus, ...], BeforeValidator(_as_entries), AfterValidator(_check_corpora)
]


def _for_stored_object(corpus: Corpus) -> Corpus:
    """Drop the options that describe the files beside an object in a mixture."""
    file_format = "examples" if corpus.format == "examples" else "auto"
    return corpus.replace(encoding="utf-8", format=file_format)


class DataConfig(Reading, Folds):
    """The training and validation corpora, and how they are cut into examples."""

    train: Corpora | None = None
    """The training data: a file, folder, glob, URL, `hf://` name or saved corpus, or a list of
    them. An entry may be a mapping with the keys marked `[]` and any from `format` to `version`.
    In Python, it may also be [a dataset, a DataFrame or a list](notebooks.md#data)."""
    valid: Corpora | None = None
    """The validation data, written like `data.train`. The default is a slice of `data.train`."""
    seq_len: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """The maximum sequence length in tokens, including special tokens."""
    isolate_documents: bool | Auto = "auto"
    """Whether attention and positions stay inside each document that `lm` packs into a sequence.
    `auto` isolates documents if the model supports it."""
    long_records: Literal["auto", "skip", "truncate"] = "auto"
    """What to do with a conversation or a pair that is [too long](data.md#long-records) for
    `data.seq_len`. `auto` skips a few, and refuses a corpus that has many."""
    shuffle: bool = True
    """Whether to shuffle the examples. `false` reads each corpus in file order."""
    keep_split: bool = False
    """Whether `data.train` still leaves out its own validation records, although `data.valid` is
    given. A [branch](branches.md#other-data) that adds `data.valid` sets it."""
    workers: Whole | Auto = "auto"
    """The number of data loader processes (`num_workers` in PyTorch)."""

    def corpora(self, part: Literal["train", "valid"]) -> list[Corpus]:
        """Return the entries of `train` or `valid`, with this section's settings filled in."""
        shared = self.reading() | {"split": "train" if part == "train" else "validation"}
        shared["token_dtype"] = self.token_dtype
        if part == "train":
            shared |= {"folds": self.folds, "fold": self.fold}
        if part == "valid" and self.train:  # these two limit only the training data
            shared |= {"skip_records": 0, "max_records": None}
        entries = [corpus for corpus in getattr(self, part) or () if corpus.weight != 0]
        corpora = [Corpus.parse(shared | self._explicit_keys(corpus)) for corpus in entries]
        return [_for_stored_object(x) if is_reference(x.path) else x for x in corpora]

    @staticmethod
    def _explicit_keys(corpus: Corpus) -> dict[str, Any]:
        return corpus.model_dump(exclude_unset=True, exclude_none=True)
