"""Finding each image or recording of a corpus, with its text or its label."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pretrainer.core.errors import BadRecord, UserError, suggest
from pretrainer.core.files import user_path
from pretrainer.data.config import MEDIA, Layout
from pretrainer.data.discovery.corpus_files import ARCHIVE, CorpusFiles, File
from pretrainer.data.discovery.locate import MEDIA_LISTING
from pretrainer.data.io.columns import field_name, ignored_fields
from pretrainer.data.io.decompress import Bytes
from pretrainer.data.io.fields import not_a_record
from pretrainer.data.io.text_stream import Text, find_damage
from pretrainer.data.media.webdataset import tar_records
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.data.readers.tabular import first_rows, formula_error, spelt_label
from pretrainer.tasks.data.item import number

_PATHS = "file_name filename path file filepath file_path"
USUAL = {
    "image": f"image img image_path img_path image_file jpg png {_PATHS}",
    "audio": f"audio speech wav_path audio_path audio_filepath wav flac mp3 {_PATHS}",
    "text": "text caption captions transcription transcript sentence txt normalized_text title",
    "label": "label labels class cls category fine_label target",
}
_STARTS = ("offset", "start", "start_time", "begin_time")
_ENDS = ("end", "end_time")
_TRANSCRIPTS = ".trans.txt"  # LibriSpeech's


def _is_listing(file: File) -> bool:
    return bool(MEDIA_LISTING.fullmatch(os.path.basename(file.name)))


def _is_shard(file: File) -> bool:
    return file.format in ("parquet", "arrow") or bool(ARCHIVE.search(file.name))


def _folder_name(file: File, level: int) -> str:
    folders = Path(os.path.abspath(file.name)).parents
    return folders[level].name if level < len(folders) else ""


def _level_of_classes(files: Sequence[File]) -> int:
    """In cat/images/0.png and dog/images/0.png, the classes are one folder up."""
    own, above = ({_folder_name(file, level) for file in files} for level in (0, 1))
    return int(len(own) == 1 and len(above) > 1)


class Row(NamedTuple):
    place: str
    source: bytes | Path
    name: str  # of its file, if it has one
    about: str = ""  # its text or its label
    segment: tuple[float, float | None] | None = None  # of a recording: its start and its seconds


class MediaReader(ObjectReader):
    """Yields every row once, in order, and opens no file that a row only names."""

    def __init__(self, located: CorpusFiles, layout: Layout) -> None:
        super().__init__(located, layout)
        self.medium, self.companion, self.extensions = self._media = MEDIA[layout]
        self._left_out = located.left_out
        self.classes: list[str] = []  # in the order that the files declare
        self.used_cwd = False
        self._copies = {os.path.normpath(file.name): file.path for file in self.files}

    def __iter__(self) -> Iterator[Row]:  # type: ignore[override]
        return self.wanted(self._read())

    def _is_medium(self, name: str) -> bool:
        return name.strip().lower().endswith(self.extensions)

    def _read(self) -> Iterator[Row]:  # type: ignore[override]
        loose = [file for file in self.files if self._is_medium(file.name)]
        others = [file for file in self.files if not self._is_medium(file.name)]
        listings = [x for x in others if _is_listing(x) or x.name.endswith(_TRANSCRIPTS)]
        if loose and not listings:
            for file in filter(_is_shard, others):
                raise UserError(
                    f"{file.name} lies beside loose files, such as {loose[0].name}. Name one kind "
                    "with a pattern, or move the other."
                )
            yield from self._loose(loose, {os.path.normpath(x.name): x for x in others})
            return
        unlisted = {file.path for file in loose}
        for file in listings if loose else others:
            for row in self._rows_of(file):
                unlisted.discard(row.source)  # type: ignore[arg-type]
                if self._left_out and self._is_left_out(row.source):
                    self.skips.skip("of another split", row.place)
                else:
                    yield row
        for path in sorted(unlisted):
            self.skips.skip("not listed", str(path))

    def _is_left_out(self, source: bytes | Path) -> bool:
        return isinstance(source, Path) and os.path.realpath(source) in self._left_out

    def _loose(self, files: Sequence[File], others: dict[str, File]) -> Iterator[Row]:
        """The label is the folder's name, and the text is in a .txt file of the same name."""
        level = (
            _level_of_classes(files)
            if self.reading.version > 1 and self.companion == "label"
            else 0
        )
        for file in files:
            about = _folder_name(file, level) if self.companion == "label" else ""
            beside = others.pop(os.path.normpath(os.path.splitext(file.name)[0] + ".txt"), None)
            if self.companion == "text" and beside:
                about = " ".join(Text(Bytes(beside), self.reading).lines()).strip()
            self._finished += file.stamps[1]
            if self.companion == "text" and not about:
                problem = "it has no text. Add a .txt file of its name, name a table that lists it"
                self.skips.reject("no text", file.name, problem)
            else:
                yield Row(file.name, file.path, file.name, about)
        if self.companion == "label":
            self.skips.remark("each file's folder is its class")
        if others:
            self.skips.remark(f"Warning: {min(others)} is not used. To go by a table, name it")

    def _transcripts(self, file: File) -> Iterator[tuple[str, dict[str, str]]]:
        for _, _, text in self.opened([file]):
            for count, line in enumerate(text.lines() if text else (), 1):
                if line.strip():
                    stem, _, said = line.strip().partition(" ")
                    names = (stem + ending for ending in self.extensions)
                    name = next(
                        (x for x in names if self._beside(file, x).exists()), f"{stem}.flac"
                    )
                    yield f"{file.name}, line {count}", {self.medium: name, "text": said.lower()}

    def _rows_of(self, file: File) -> Iterator[Row]:
        declared: dict[str, list[str]] = {}
        if ARCHIVE.search(file.name):
            self._source = Bytes(file)
            records = tar_records(self._source, self._media, self.reading.media_field, self.skips)
        elif file.name.endswith(_TRANSCRIPTS):
            records = self._transcripts(file)
        else:
            records = self.objects(USUAL["text"].split(), [file])
            if file.format in ("parquet", "arrow"):
                from pretrainer.data.io.parquet import class_names

                declared = class_names(Bytes(file), file.format)
        keys: list[str] = []
        for place, record in records:
            if not isinstance(record, dict):
                self.skips.reject_for(not_a_record(record), place)
                continue
            keys = keys or self._columns(list(record), place)
            source = self._source_of(record.get(keys[0]), file, place)
            if source is None:
                continue
            abouts = self._abouts(record, keys[-1], declared.get(keys[-1], []), place)
            try:
                segment = self._segment(record)
            except BadRecord as fault:
                self.skips.reject_for(fault, place)
            else:
                yield from (Row(place, *source, about, segment) for about in abouts)

    def _segment(self, record: Mapping[str, Any]) -> tuple[float, float | None] | None:
        """Read NeMo's `offset` and `duration`, or a start and an end, in seconds."""
        if self.medium != "audio" or self.reading.version == 1:
            return None
        plain = {field_name(name): x for name, x in record.items() if x not in (None, "")}
        plain = {name: x for name, x in plain.items() if name not in ignored_fields(self.reading)}
        start, end, seconds = (
            next((number(plain[name], name) for name in names if name in plain), None)
            for names in (_STARTS, _ENDS, ("duration",))
        )
        if start is None and (seconds is None or "audio_filepath" not in plain):
            return None
        seconds = seconds if end is None else end - (start or 0)
        if (start or 0) < 0 or (seconds is not None and seconds < 0):
            raise BadRecord("no such segment", "its segment runs backwards. Correct it")
        return start or 0, seconds

    def _columns(self, names: Sequence[str], place: str) -> list[str]:
        plain, found = {field_name(name): name for name in reversed(names)}, []
        wanted = {"media_field": self.medium} | {f"{x}_field": x for x in [self.companion] if x}
        for key, role in wanted.items():
            given = getattr(self.reading, key)
            usual = USUAL[role].split() if given == "auto" else [field_name(given)]
            choices = [plain[x] for x in usual if x in plain and plain[x] not in found]
            if given != "auto" and not choices:
                raise UserError(
                    f"{place}: there is no field {given!r} (data.{key}). {suggest(given, names)}"
                )
            left = [name for name in names if name not in found and str(name).strip()]
            if not choices and len(left) != 1:
                raise UserError(
                    f"{place}: cannot tell which of {[x[:30] for x in names[:20]]} holds the "
                    f"{role}. " + (f"Name it with data.{key}." if left else "Add a column for it.")
                )
            found.append((choices or left)[0])
        uses = (f"data.{key}={name}" for key, name in zip(wanted, found, strict=True))
        self.skips.remark(f"read with {' '.join(uses)}")
        return found

    def _beside(self, table: File, name: str) -> Path:
        there = os.path.normpath(os.path.join(os.path.dirname(table.name), name))
        return self._copies.get(there) or Path(there)

    def _path(self, name: str, table: File, place: str) -> Path:
        """A list's paths start from its own folder or, as in TencentPretrain, the working one."""
        name = name.replace("\\", "/") if os.sep == "/" else name
        near, here = self._beside(table, str(user_path(name))), user_path(name)
        if _is_listing(table) or here.is_absolute() or not os.path.exists(here):
            return near
        if os.path.exists(near) and not os.path.samefile(near, here):
            raise UserError(
                f"{place}: {name} may be {near} or {here.absolute()}. Write it in full."
            )
        self.used_cwd |= not os.path.exists(near)
        return near if os.path.exists(near) else here

    def _source_of(self, value: Any, table: File, place: str) -> tuple[bytes | Path, str] | None:
        match value:
            case {"bytes": bytes(data)} | bytes(data):
                return data, (isinstance(value, dict) and value.get("path")) or ""
            case {"array": list(samples), "sampling_rate": int(rate)} if self.medium == "audio":
                from pretrainer.media.audio import wav

                if data := wav(samples, rate):
                    return data, ""
            case {"path": str(name)} | str(name) if name.strip() and "://" not in name:
                return self._path(name.strip(), table, place), name.strip()
        problem = (
            f"expected the {self.medium} or the path of its file, not {value!r:.40}. Correct it"
        )
        self.skips.reject(f"no {self.medium}", place, problem)
        return None

    def _abouts(
        self, record: Mapping[str, Any], key: str, names: list[str], place: str
    ) -> Iterable[str]:
        """An image with a list of captions is a row for each."""
        if not self.companion:
            return [""]
        value: Any = record.get(key)
        found: list[Any]
        if names and type(value) is int:
            self.classes = self.classes or names
            found = names[value : value + 1] * (value >= 0)
        elif self.companion == "text":
            found = value if isinstance(value, list) else [value]
            if self.reading.text_field != "auto" or key.lower() in USUAL["text"].split():
                found = [str(x) if type(x) in (int, float) else x for x in found]
        else:
            found = [None if formula_error(label := spelt_label(value)) else label]
        if found and all(isinstance(x, str) and x.strip() and not find_damage(x) for x in found):
            return [text.strip() for text in found]
        problem = f"expected a {self.companion} in {key}, not {value!r:.40}. Correct it"
        self.skips.reject(f"no {self.companion}", place, problem)
        return ()

    def _delimiter(self, lines: list[tuple[int, str]], name: str, kind: str) -> str:
        if self.companion or kind == "csv" or self.reading.delimiter != "auto":
            try:
                return super()._delimiter(lines, name, kind)
            except UserError:
                if self.companion:
                    raise
        return "\t"  # a list of paths alone

    @property
    def row_holds(self) -> str:
        return f"a {self.companion} and the path of a file"

    def _with_header(self, text: Text, kind: str) -> Iterator[tuple[str, Any]]:
        """The header is the last row before the first that names a file, if it has usual names."""
        rows, reading = self.rows(text, kind), self.reading
        start = first_rows(rows)
        known = {*USUAL[self.medium].split(), "text", field_name(reading.media_field)}
        first = next((n for n, (_, x) in enumerate(start) if any(map(self._is_medium, x))), 1)
        named = [n for n, (_, x) in enumerate(start[:first]) if known & set(map(field_name, x))]
        header = {True: 0, False: None, "auto": max(named, default=None)}[reading.header]
        names = list(reading.columns or ())
        if header is not None and start and len(start[header][1]) < 2 and self.companion:
            raise UserError(f"{start[header][0]}: expected {self.row_holds}. Remove this row.")
        if header is not None and start:
            for place, _ in start[:header]:
                self.skips.skip("above the header", place)
            names, start = names or start[header][1], start[header + 1 :]
        elif not names and start:
            names = self._by_position(*start[min(first, len(start) - 1)])
        return self._under(names, chain(start, rows))

    def _by_position(self, place: str, cells: list[str]) -> list[str]:
        cells = cells[: max(n for n, cell in enumerate(cells, 1) if cell.strip())]
        at = max((n for n, x in enumerate(cells) if self._is_medium(x)), default=len(cells) - 1)
        if self.companion and len(cells) > 2:
            raise UserError(
                f"{place}: {len(cells)} columns where 2 are expected. Name them, as in "
                f"'data.columns=[{self.companion}, {self.medium}, other]'."
            )
        return [
            self.medium if n == at else self.companion or f"other{n}" for n in range(len(cells))
        ]
