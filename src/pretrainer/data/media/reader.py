"""Finds each image or audio clip of a corpus, with its text or its label."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core.errors import BadRecord, UserError, suggest
from pretrainer.core.files import user_path
from pretrainer.core.objects import is_reference
from pretrainer.data.config import Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import MEDIA_METADATA
from pretrainer.data.io.columns import ignored_fields, normalize_name
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.formats import ARCHIVE, ARROW_FORMATS, File
from pretrainer.data.io.text_stream import TextSource, find_damage
from pretrainer.data.media.webdataset import tar_records
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.data.readers.tabular import (
    formula_error,
    normalize_label,
    parse_number,
    sample_rows,
)
from pretrainer.data.schemas import schema_of

_PATHS = "file_name filename path file filepath file_path"
USUAL_FIELDS = {
    "image": f"image img image_path img_path image_file jpg png {_PATHS}",
    "audio": f"audio speech wav_path audio_path audio_filepath wav flac mp3 {_PATHS}",
    "text": "text caption captions transcription transcript sentence txt normalized_text title",
    "label": "label labels class cls category fine_label target",
}
_START_FIELDS = ("offset", "start", "start_time", "begin_time")
_END_FIELDS = ("end", "end_time")
_TRANSCRIPT_SUFFIX = ".trans.txt"  # as in LibriSpeech


def _is_metadata(file: File) -> bool:
    return bool(MEDIA_METADATA.fullmatch(os.path.basename(file.name)))


def _is_shard(file: File) -> bool:
    return file.format in ARROW_FORMATS or bool(ARCHIVE.search(file.name))


def _folder_name(file: File, level: int) -> str:
    folders = Path(os.path.abspath(file.name)).parents
    return folders[level].name if level < len(folders) else ""


def _class_folder_level(files: Sequence[File]) -> int:
    """Return 0 if the files' folders name the classes, or 1 as in `cat/images/0.png`."""
    parents, grandparents = ({_folder_name(file, level) for file in files} for level in (0, 1))
    return int(len(parents) == 1 and len(grandparents) > 1)


class MediaRow(NamedTuple):
    """One image or audio clip, with its text or its label."""

    place: str
    source: bytes | Path  # the file's content, or its path
    name: str  # the file's name, if it has one
    annotation: str = ""  # its text or its label
    segment: tuple[float, float | None] | None = None  # a part of an audio file: (start, duration)


class MediaReader(ObjectReader):
    """Yields a `MediaRow` for each row, in order, without opening the files that rows refer to.

    A corpus is loose files, tables that list or contain files, or WebDataset archives.
    """

    def __init__(self, corpus_files: CorpusFiles, layout: Layout) -> None:
        super().__init__(corpus_files, layout)
        self._schema = schema_of(layout)
        self.modality = self._schema.modality
        self.companion = self._schema.companion
        self.extensions = self._schema.extensions
        self._left_out = corpus_files.held_out_paths
        self.classes: list[str] = []  # the class names, in the order that the files declare
        self.used_cwd = False  # whether a path was resolved from the working directory
        self._local_paths = {os.path.normpath(file.name): file.path for file in self.files}

    def __iter__(self) -> Iterator[MediaRow]:  # type: ignore[override]
        return self.take_range(self._read())

    def tokenizer_texts(self, records: Iterable[Any], columns: Sequence[int]) -> Iterable[str]:
        return records  # `training_annotations` yields the texts themselves

    def _is_media_file(self, name: str) -> bool:
        return name.strip().lower().endswith(self.extensions)

    def _files_with_records(self) -> Sequence[File]:
        others = [file for file in self.files if not self._is_media_file(file.name)]
        if len(others) < len(self.files):
            return list(filter(_is_metadata, others))
        return [file for file in others if not ARCHIVE.search(file.name)]

    def _read(self) -> Iterator[MediaRow]:  # type: ignore[override]
        self.record_filter.settle_split()
        loose = [file for file in self.files if self._is_media_file(file.name)]
        others = [file for file in self.files if not self._is_media_file(file.name)]
        metadata = [x for x in others if _is_metadata(x) or x.name.endswith(_TRANSCRIPT_SUFFIX)]
        if loose and not metadata:
            if shard := next(filter(_is_shard, others), None):
                raise UserError(
                    f"{shard.name} lies beside loose files, such as {loose[0].name}. Name one kind "
                    "with a pattern, or move the other."
                )
            yield from self._read_loose_files(loose, {os.path.normpath(x.name): x for x in others})
            return
        unlisted = {file.path for file in loose}
        for file in metadata if loose else others:
            for row in self._read_rows(file):
                unlisted.discard(row.source)  # type: ignore[arg-type]
                if self._left_out and self._is_left_out(row.source):
                    self.skips.skip("of another split", row.place)
                else:
                    yield row
        for path in sorted(unlisted):
            self.skips.skip("not listed", str(path))

    def _is_left_out(self, source: bytes | Path) -> bool:
        return isinstance(source, Path) and os.path.realpath(source) in self._left_out

    def _read_loose_files(
        self, files: Sequence[File], others: dict[str, File]
    ) -> Iterator[MediaRow]:
        """Yield a row per file. Its label is its folder's name, and its text is in `NAME.txt`."""
        level = 0
        if self.reading.version > 1 and self.companion == "label":
            level = _class_folder_level(files)
        for file in files:
            annotation = _folder_name(file, level) if self.companion == "label" else ""
            text_file = others.pop(os.path.normpath(os.path.splitext(file.name)[0] + ".txt"), None)
            if self.companion == "text" and text_file:
                lines = TextSource(ByteSource(text_file), self.reading).lines()
                annotation = " ".join(lines).strip()
            self._finished_bytes += file.signature[1]
            if self.companion == "text" and not annotation:
                problem = "it has no text. Add a .txt file of its name, name a table that lists it"
                self.skips.reject("no text", file.name, problem)
            else:
                yield MediaRow(file.name, file.path, file.name, annotation)
        if self.companion == "label":
            self.skips.remark("each file's folder is its class")
        if others:
            self.skips.remark(f"Warning: {min(others)} is not used. To go by a table, name it")

    def _read_transcripts(self, file: File) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield records from a LibriSpeech transcript file, whose lines are `ID TEXT`."""
        for _, _, text in self.open_files([file]):
            if text is None:
                continue
            for count, line in enumerate(text.lines(), 1):
                if line.strip():
                    stem, _, transcript = line.strip().partition(" ")
                    names = (stem + extension for extension in self.extensions)
                    name = next(
                        (x for x in names if self._path_beside(file, x).exists()), f"{stem}.flac"
                    )
                    place = f"{file.name}, line {count}"
                    yield place, {self.modality: name, "text": transcript.lower()}

    def _read_rows(self, file: File) -> Iterator[MediaRow]:
        """Yield the rows of one archive, transcript file or table."""
        label_names: dict[str, list[str]] = {}
        if ARCHIVE.search(file.name):
            self._source = ByteSource(file)
            records = tar_records(self._source, self._schema, self.reading.media_field, self.skips)
        elif file.name.endswith(_TRANSCRIPT_SUFFIX):
            records = self._read_transcripts(file)
        else:
            records = self.read_records(USUAL_FIELDS["text"].split(), [file])
            if file.format in ARROW_FORMATS:
                from pretrainer.data.io.parquet import read_class_names

                label_names = read_class_names(ByteSource(file), file.format)
        keys: list[str] = []
        for place, record in records:
            if not isinstance(record, dict):
                self.skips.reject_for(not_a_record(record), place)
                continue
            keys = keys or self._find_fields(list(record), place)
            source = self._parse_source(record.get(keys[0]), file, place)
            if source is None:
                continue
            annotations = self._parse_annotations(
                record, keys[-1], label_names.get(keys[-1], []), place
            )
            try:
                segment = self._parse_segment(record)
            except BadRecord as error:
                self.skips.reject_for(error, place)
            else:
                for annotation in annotations:
                    yield MediaRow(place, *source, annotation, segment)

    def _parse_segment(self, record: Mapping[str, Any]) -> tuple[float, float | None] | None:
        """Return (start, duration) in seconds, from NeMo's fields or a start and an end."""
        if self.modality != "audio" or self.reading.version == 1:
            return None
        ignored = ignored_fields(self.reading)
        fields = {normalize_name(name): x for name, x in record.items() if x not in (None, "")}
        fields = {name: value for name, value in fields.items() if name not in ignored}
        start, end, seconds = (
            next((parse_number(fields[name], name) for name in names if name in fields), None)
            for names in (_START_FIELDS, _END_FIELDS, ("duration",))
        )
        if start is None and (seconds is None or "audio_filepath" not in fields):
            return None
        seconds = seconds if end is None else end - (start or 0)
        if (start or 0) < 0 or (seconds is not None and seconds < 0):
            raise BadRecord("no such segment", "its segment runs backwards. Correct it")
        return start or 0, seconds

    def _find_fields(self, names: Sequence[str], place: str) -> list[str]:
        """Return the name of the media field, and then of any text or label field."""
        by_normalized = {normalize_name(name): name for name in reversed(names)}
        fields: list[str] = []
        roles: dict[str, str] = {"media_field": self.modality}
        if self.companion:
            roles[f"{self.companion}_field"] = self.companion
        for key, role in roles.items():
            given = getattr(self.reading, key)
            usual = USUAL_FIELDS[role].split() if given == "auto" else [normalize_name(given)]
            choices = [by_normalized[name] for name in usual if name in by_normalized]
            choices = [name for name in choices if name not in fields]
            if given != "auto" and not choices:
                raise UserError(
                    f"{place}: there is no field {given!r} (data.{key}). {suggest(given, names)}"
                )
            remaining = [name for name in names if name not in fields and str(name).strip()]
            if not choices and len(remaining) != 1:
                raise UserError(
                    f"{place}: cannot tell which of {[x[:30] for x in names[:20]]} holds the "
                    f"{role}. "
                    + (f"Name it with data.{key}." if remaining else "Add a column for it.")
                )
            fields.append((choices or remaining)[0])
        uses = (f"data.{key}={name}" for key, name in zip(roles, fields, strict=True))
        self.skips.remark(f"read with {' '.join(uses)}")
        return fields

    def _path_beside(self, table: File, name: str) -> Path:
        """Resolve `name` from the table's folder, using the downloaded copy of a remote file."""
        folder = "" if is_reference(table.name) else os.path.dirname(table.name)
        path = os.path.normpath(os.path.join(folder, name))
        return self._local_paths.get(path) or Path(path)

    def _resolve_path(self, name: str, table: File, place: str) -> Path:
        """Resolve a path from the table's folder, or the working directory (TencentPretrain)."""
        name = name.replace("\\", "/") if os.sep == "/" else name
        from_cwd = user_path(name)
        from_table = self._path_beside(table, str(from_cwd))
        if _is_metadata(table) or from_cwd.is_absolute() or not os.path.exists(from_cwd):
            return from_table
        if os.path.exists(from_table) and not os.path.samefile(from_table, from_cwd):
            raise UserError(
                f"{place}: {name} may be {from_table} or {from_cwd.absolute()}. Write it in full."
            )
        self.used_cwd |= not os.path.exists(from_table)
        return from_table if os.path.exists(from_table) else from_cwd

    def _parse_source(self, value: Any, table: File, place: str) -> tuple[bytes | Path, str] | None:
        """Return (content or path, file name) for a media field, or None if it is rejected."""
        match value:
            case {"bytes": bytes(data)} | bytes(data):
                return data, (isinstance(value, dict) and value.get("path")) or ""
            case {"array": list(samples), "sampling_rate": int(rate)} if self.modality == "audio":
                from pretrainer.media.audio import encode_wav

                if data := encode_wav(samples, rate):
                    return data, ""
            case {"path": str(name)} | str(name) if name.strip() and "://" not in name:
                return self._resolve_path(name.strip(), table, place), name.strip()
        problem = (
            f"expected the {self.modality} or the path of its file, not {value!r:.40}. Correct it"
        )
        self.skips.reject(f"no {self.modality}", place, problem)
        return None

    def _parse_annotations(
        self, record: Mapping[str, Any], key: str, label_names: list[str], place: str
    ) -> Iterable[str]:
        """Return a record's label or texts. An image with several captions gives a row for each."""
        if not self.companion:
            return [""]
        value: Any = record.get(key)
        values: list[Any]
        if label_names and type(value) is int:
            self.classes = self.classes or label_names
            values = label_names[value : value + 1] if value >= 0 else []
        elif self.companion == "text":
            values = value if isinstance(value, list) else [value]
            if self.reading.text_field != "auto" or key.lower() in USUAL_FIELDS["text"].split():
                values = [str(x) if type(x) in (int, float) else x for x in values]
        else:
            values = [None if formula_error(label := normalize_label(value)) else label]
        if values and all(isinstance(x, str) and x.strip() and not find_damage(x) for x in values):
            return [text.strip() for text in values]
        problem = f"expected a {self.companion} in {key}, not {value!r:.40}. Correct it"
        self.skips.reject(f"no {self.companion}", place, problem)
        return ()

    def _detect_delimiter(self, lines: list[tuple[int, str]], name: str, file_format: str) -> str:
        if self.companion or file_format == "csv" or self.reading.delimiter != "auto":
            try:
                return super()._detect_delimiter(lines, name, file_format)
            except UserError:
                if self.companion:
                    raise
        return "\t"  # a list of paths, with only one column

    @property
    def row_description(self) -> str:
        return f"a {self.companion} and the path of a file"

    def _read_table(self, text: TextSource, file_format: str) -> Iterator[tuple[str, Any]]:
        """Read a table of files.

        The header is the last row that has a usual column name and is above any media file's name.
        """
        rows, reading = self.rows(text, file_format), self.reading
        start = sample_rows(rows)
        known = {*USUAL_FIELDS[self.modality].split(), "text", normalize_name(reading.media_field)}
        first = next((n for n, (_, x) in enumerate(start) if any(map(self._is_media_file, x))), 1)
        named = [n for n, (_, x) in enumerate(start[:first]) if known & set(map(normalize_name, x))]
        header = {True: 0, False: None, "auto": max(named, default=None)}[reading.header]
        names = list(reading.columns or ())
        if header is not None and start and len(start[header][1]) < 2 and self.companion:
            raise UserError(
                f"{start[header][0]}: expected {self.row_description}. Remove this row."
            )
        if header is not None and start:
            for place, _ in start[:header]:
                self.skips.skip("above the header", place)
            names, start = names or start[header][1], start[header + 1 :]
        elif not names and start:
            names = self._names_by_position(*start[min(first, len(start) - 1)])
        return self._rows_to_records(names, chain(start, rows))

    def _names_by_position(self, place: str, cells: list[str]) -> list[str]:
        """Name the columns of a table with no header, going by which cell names a media file."""
        cells = cells[: max(n for n, cell in enumerate(cells, 1) if cell.strip())]
        media_column = max(
            (n for n, x in enumerate(cells) if self._is_media_file(x)), default=len(cells) - 1
        )
        if self.companion and len(cells) > 2:
            raise UserError(
                f"{place}: {len(cells)} columns where 2 are expected. Name them, as in "
                f"'data.columns=[{self.companion}, {self.modality}, other]'."
            )
        return [
            self.modality if n == media_column else self.companion or f"other{n}"
            for n in range(len(cells))
        ]
