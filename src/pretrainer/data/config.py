"""The `data` section."""

import codecs
import os
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from pretrainer.core.config import Auto, Count, Location, Section, Whole
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS

Format = Literal["text", "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "examples"]
TaskLayout = Literal[
    "classes", "class_sets", "scores", "rankings", "similar", "tags", "spans", "choices", "blanks",
    "rewrites",
]  # fmt: skip
# What an objective reads: whole documents, their sentences, the rows of a table, records that
# are only partly scored, images or recordings, or a task's items.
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
TASK_LAYOUTS = get_args(TaskLayout)
PARTLY_SCORED = ("conversations", "preferences", "tokens")


class Media(NamedTuple):
    medium: Literal["image", "audio"]
    companion: Literal["text", "label"] | None
    extensions: tuple[str, ...]


MEDIA = {
    "images": Media("image", None, IMAGE_EXTENSIONS),
    "labelled_images": Media("image", "label", IMAGE_EXTENSIONS),
    "captioned_images": Media("image", "text", IMAGE_EXTENSIONS),
    "recordings": Media("audio", None, AUDIO_EXTENSIONS),
    "transcribed": Media("audio", "text", AUDIO_EXTENSIONS),
}


def _known_encoding(name: str) -> str:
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


def _one_character(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if text != "auto" and (len(text) != 1 or text in '"\r\n'):
        raise ValueError(f"expected one character, tab or auto, not {text!r}.")
    return text


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Reading(Section):
    """How files become records. Set under `data` for all files, or in one entry of a list."""

    format: Format | Auto = "auto"
    """The files' [format](data.md#formats). `examples` are
    [ready-made](data.md#ready-made-examples)."""
    exclude: Annotated[tuple[Location, ...], BeforeValidator(_as_list)] = ()
    """Glob patterns of [files to leave out](data.md#folders), as in `[drafts, "*.json"]`."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "auto"
    """Any of Python's, such as `utf-8`, `big5`, `gb18030` or `cp1252`."""
    documents: Literal["auto", "blank_line", "line", "file"] = "auto"
    """What a document is in a text file. `auto` takes markup and source code whole."""
    special_tokens: Literal["auto", "text", "tokens"] = "auto"
    """Whether text that [spells a special token](data.md#special-tokens-in-the-text) stays text or
    becomes that token. `auto` keeps it as text, but refuses a corpus that is full of them."""
    sheet: str = "auto"
    """The name of the sheet to read from an `.xlsx` file that has several."""
    text_field: str = "auto"
    """The field or column that holds the text."""
    pair_field: str = "auto"
    """That of the second text or the target."""
    label_field: str = "auto"
    """That of the label."""
    media_field: str = "auto"
    """That of [the image or the recording](media-data.md)."""
    ignore_fields: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """Fields to [leave unread](data.md#other-fields), though they would change what is learnt."""
    header: bool | Auto = "auto"
    """Whether the first row of pairs or labelled texts names its columns."""
    columns: tuple[str, ...] | None = None
    """Names for a table without a header, such as `[label, text]`."""
    delimiter: Annotated[str, AfterValidator(_one_character)] = "auto"
    """One character, or `tab`."""
    quoting: bool | Auto = "auto"
    """Whether `"` encloses cells or is ordinary text."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves broken records out and counts them."""
    skip_records: Whole = 0
    """Pass over so many training records first; in an entry, of that corpus alone."""
    max_records: Count | None = None
    """Take at most so many training records; in an entry, of that corpus alone."""
    max_seconds: Annotated[PositiveFloat, Field(le=3600)] = 60.0
    """The longest recording."""
    version: Annotated[int, Field(ge=1, le=2)] = 2
    """The [version of the rules](formats.md#data-versions) by which files become examples. A
    stopped run resumes under its own, whatever this key says."""

    def reading(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(Reading.model_fields))


class Folds(Section):
    """For cross-validation: the number of folds, and which one is held out."""

    folds: Annotated[Count, Field(ge=2)] | None = None
    """[Cross-validate](tasks.md#grid-search-and-cross-validation) a task in so many folds."""
    fold: Whole | None = None
    """Run only this fold, counting from 0."""

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError("data.fold counts from 0, and needs a larger data.folds.")
        return self


class Corpus(Reading, Folds):
    path: Location
    """The corpus."""
    weight: NonNegativeFloat | None = None
    """Its share of the tokens; 0 leaves it out. Give one to every entry or to none."""
    split: str | None = Field(default=None, pattern=r"^\w+$")
    """The [split](data.md#splits) to read, or `all`. The default is `train`, or `validation` under
    `data.valid`."""
    answers: Location | None = None
    """For `cloze`, a file that holds the answers."""


def _as_entries(value: Any) -> Any:
    entries = _as_list(value)
    return [{"path": entry} if isinstance(entry, str | os.PathLike) else entry for entry in entries]


def _weighted_alike(corpora: tuple[Corpus, ...]) -> tuple[Corpus, ...]:
    if not corpora:
        raise ValueError("the list is empty. Name at least one file.")
    if len({corpus.weight is None for corpus in corpora}) > 1:
        raise ValueError("give a weight to every entry or to none.")
    if all(corpus.weight == 0 for corpus in corpora):
        raise ValueError("every weight is 0. Raise one.")
    if any(corpus.folds for corpus in corpora):
        raise ValueError("folds are drawn over all entries. Set data.folds instead.")
    return corpora


Corpora = Annotated[
    tuple[Corpus, ...], BeforeValidator(_as_entries), AfterValidator(_weighted_alike)
]


class DataConfig(Reading, Folds):
    train: Corpora | None = None
    """A file, folder, glob, URL or `hf://` name, or a list of them. An entry of the list may be a
    section, with the keys marked `[]` and any of those from `format` to `version`."""
    valid: Corpora | None = None
    """Held-out data, in the same forms. The default is a slice of `data.train`."""
    seq_len: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """The most tokens in an example, special ones included."""
    isolate_documents: bool | Auto = "auto"
    """Keep attention and positions inside each document that `lm` packs. `auto` does so wherever
    the model allows it."""
    long_records: Literal["auto", "skip", "truncate"] = "auto"
    """What becomes of a conversation or a pair that is [too long](data.md#long-records) for
    `data.seq_len`. `auto` skips a few, and refuses a corpus that has many."""
    shuffle: bool = True
    """`false` takes each corpus in its own order."""
    workers: Whole | Auto = "auto"
    """Processes that make batches ahead of the model."""

    def corpora(self, part: Literal["train", "valid"]) -> list[Corpus]:
        """Return the entries of `train` or `valid`, with this section's settings filled in."""
        shared = self.reading() | {"split": "train" if part == "train" else "validation"}
        if part == "train":
            shared |= {"folds": self.folds, "fold": self.fold}
        if part == "valid" and self.train:  # a part of the training data leaves the other whole
            shared |= {"skip_records": 0, "max_records": None}
        entries = [corpus for corpus in getattr(self, part) or () if corpus.weight != 0]
        return [Corpus.parse(shared | self._given(corpus)) for corpus in entries]

    @staticmethod
    def _given(corpus: Corpus) -> dict[str, Any]:
        return corpus.model_dump(exclude_unset=True, exclude_none=True)
