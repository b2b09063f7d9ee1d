"""The parts of a file give exactly the records, line numbers and errors of the whole file."""

import csv
import datetime
import gzip
import io
import json
import pickle
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import decompress
from pretrainer.data.io.formats import FileChanged
from pretrainer.data.io.skip_counter import SkipCounter
from pretrainer.data.parts import split
from pretrainer.data.parts.records import Record, SkippedRecord, document_reader, read_records
from pretrainer.data.parts.split import FilePart, split_file
from pretrainer.data.readers.documents import DocumentReader

CHINESE = "清晨的渡船離開碼頭，霧還沒有散，許多功夫蓋世的人在對岸。"
ROWS = [{"id": n, "text": f'Row {n},\nsaid "{"x" * (n % 7)}"'} for n in range(1, 61)]


def source(name, content=None, **keys):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    files = locate(Corpus.parse({"path": name, "split": "train"} | keys), "data.train")
    return files.files[0], files.corpus


def parts_of(file, corpus, part_bytes):
    return split_file(file, corpus, part_bytes, Path("scratch").absolute())


def records(name, content=None, **keys):
    file, corpus = source(name, content, **keys)
    return list(read_records(FilePart(file, file.size), corpus))


def as_trained(readers):
    """Return the texts with their places, the counts and the error that some readers give."""
    texts, total = [], SkipCounter()
    try:
        for reader in readers:
            texts.extend((text, reader.place) for text in reader)
            total.skipped += reader.skips.skipped
            total.remarks += reader.skips.remarks
            total.first_skipped = reader.skips.first_skipped | total.first_skipped
    except UserError as error:
        return texts, str(error)
    return texts, total


def as_curated(parts, corpus):
    found = []
    try:
        for part in parts:
            found.extend(read_records(part, corpus))
    except UserError as error:
        found.append(str(error))
    return found


def assert_parts_match(name, content, part_bytes, **keys):
    file, corpus = source(name, content, **keys)
    parts = pickle.loads(pickle.dumps(parts_of(file, corpus, part_bytes)))
    assert sum(part.size for part in parts) == file.size
    assert as_curated(parts, corpus) == as_curated([FilePart(file, file.size)], corpus)
    for on_error in ("stop", "skip"):
        corpus = corpus.replace(on_error=on_error)
        whole = as_trained([DocumentReader(locate(corpus, "data.train"))])
        assert as_trained(document_reader(part, corpus) for part in parts) == whole
    return parts


def table_file(kind, table, **options):
    sink = pyarrow.BufferOutputStream()
    if kind == "parquet":
        pyarrow.parquet.write_table(table, sink, **options)
    else:
        new = pyarrow.ipc.new_file if kind == "file" else pyarrow.ipc.new_stream
        with new(sink, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=7)
    return sink.getvalue().to_pybytes()


def csv_file(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def workbook(rows):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (rows[0].keys(), *(row.values() for row in rows)):
        book.active.append(list(row))
    book.save(content)
    return content.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


TABLE = pyarrow.Table.from_pylist(ROWS)
ENCODED = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "a.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": csv_file(ROWS),
    "a.tsv": csv_file(ROWS, "\t"),
    "a.xlsx": workbook(ROWS),
    "groups.parquet": table_file("parquet", TABLE, row_group_size=7),
    "one-group.parquet": table_file("parquet", TABLE),
    "stream.arrow": table_file("stream", TABLE),
    "file.arrow": table_file("file", TABLE, compression="zstd"),
    "dictionary.arrow": table_file("file", ENCODED),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_is_split_and_gives_its_fields(name):
    parts = assert_parts_match(name, FILES[name], 400)
    found = as_curated(parts, source(name)[1])
    assert len(parts) > 2 and len({part.digest for part in parts}) == len(parts)
    assert [{"id": int(x.fields.pop("id")), "text": x.text, **x.fields} for x in found] == ROWS


TEXT_LINES = ["one", "two words", "", "", " \t", "\u3000", "\ufeffjoined", "a\u2028b\fc", CHINESE]
JSON_LINES = [
    *(json.dumps({"content": "c", "text": CHINESE}, ensure_ascii=False), '{"content": "b"}'),
    *('{"text": "a", "n": [1.5]}', '{"text": null}', '{"text": 3}', '"bare"', "{}", "{oops", ""),
    *('{"text": "t", "split": "test"}', '{"text": "w", "weight": 0}', '{"text": "\\ud83d"}'),
    *('{"text": "h", "weight": 0.5}', '\ufeff{"text": "joined"}'),
]
CSV_LINES = [f"1,{CHINESE},1", '2,"a', 'b",1', "3,c,0", "4,d,2", "5,,1", "6", "id,text,weight", ""]
KINDS = {
    "a.txt": ("", TEXT_LINES),
    "a.jsonl": ("", JSON_LINES),
    "a.json": ("", JSON_LINES[:7] * 3 + JSON_LINES[7:]),
    "a.csv": ("Title\nid,text,weight\n", CSV_LINES),
}


@st.composite
def saved_files(draw, name):
    start, choices = KINDS[name]
    ends = draw(st.sampled_from([["\n"], ["\r\n"], ["\n", "\r\n", "\r"]]))
    line = st.tuples(st.sampled_from(choices), st.sampled_from(ends)).map("".join)
    text = start + "".join(draw(st.lists(line, min_size=4, max_size=30)))
    encoding = draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "big5"]))
    content = bytearray(text.encode(encoding, "ignore"))
    for junk in draw(st.lists(st.sampled_from([b"\xff", b"\0", b"\xe6"]), max_size=1)):
        position = draw(st.integers(0, len(content)))
        content[position:position] = junk
    if draw(st.booleans()):
        content = gzip.compress(content, mtime=0)
    cut = draw(st.sampled_from([0, 0, 1, 12]))
    return bytes(content[: len(content) - cut]), "big5" if encoding == "big5" else "auto"


def check_saved_file(name, data, monkeypatch):
    monkeypatch.setattr(decompress, "BLOCK_BYTES", data.draw(st.sampled_from([2**20, 64, 7])))
    content, encoding = data.draw(saved_files(name))
    # Detecting the format reads a file's start, which in so small a file would meet a cut end.
    keys = {"encoding": encoding, "format": name[2:].replace("txt", "text")}
    parts = assert_parts_match(name, content, data.draw(st.integers(8, 120)), **keys)
    event(f"split: {len(parts) > 1}")


QUIETLY = {"deadline": None, "suppress_health_check": list(HealthCheck)}


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=15, derandomize=True, **QUIETLY)
@given(data=st.data())
def test_parts_match_the_whole_file_however_it_is_saved(name, data, monkeypatch):
    check_saved_file(name, data, monkeypatch)


@pytest.mark.thorough
@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=300, **QUIETLY)
@given(data=st.data())
def test_parts_match_the_whole_file_in_many_more_cases(name, data, monkeypatch):
    check_saved_file(name, data, monkeypatch)


def test_a_late_blank_line_decides_how_every_part_is_read():
    parts = assert_parts_match("a.txt", "line\n" * 50 + "\nb\n\nc\nd", 20)
    assert [x.text.count("\n") for x in as_curated(parts, source("a.txt")[1])] == [49, 0, 1]


def test_a_file_that_is_cut_short_gives_the_records_before_the_cut():
    rows = [{"text": f"text {n}"} for n in range(2000)]
    parts = assert_parts_match("a.jsonl.gz", gzip.compress(jsonl(rows).encode())[:-40], 9000)
    *found, error = as_curated(parts, source("a.jsonl.gz")[1])
    assert len(parts) > 2 and len(found) > 1900 and "cut short" in error
    assert [x.text for x in found] == [row["text"] for row in rows[: len(found)]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_appending_or_moving_keeps_the_digests_of_earlier_parts(name):
    write = jsonl if name == "a.jsonl" else csv_file
    before = [part.digest for part in parts_of(*source(name, write(ROWS[:40])), 400)]
    after = [part.digest for part in parts_of(*source(f"moved-{name}", write(ROWS)), 400)]
    assert len(before) > 2 and after[: len(before) - 1] == before[:-1]
    edited = parts_of(*source(name, write(ROWS).replace("Row 1,", "Row 0,")), 400)
    assert [part.digest in after for part in edited] == [False] + [True] * (len(after) - 1)


def test_a_survey_is_remembered_and_a_damaged_spool_is_made_again(monkeypatch):
    file, corpus = source("a.csv", FILES["a.csv"])
    parts = parts_of(file, corpus, 400)
    expected = as_curated(parts, corpus)
    with monkeypatch.context() as patch:
        patch.delattr(split, "_survey")
        assert parts_of(*source("a.csv", on_error="skip"), 400) == parts
    parts[1].spool.write_bytes(parts[1].spool.read_bytes()[:-5])
    with pytest.raises(PretrainerError, match="Run the same command again"):
        as_curated(parts, corpus)
    assert as_curated(parts_of(file, corpus, 400), corpus) == expected


def test_a_file_that_changes_after_its_survey_is_refused():
    file, corpus = source("a.jsonl", FILES["a.jsonl"])
    parts = parts_of(file, corpus, 400)
    Path("a.jsonl").write_text("\n" + FILES["a.jsonl"])
    for part in (parts[1], FilePart(file, file.size)):
        with pytest.raises(FileChanged):
            list(document_reader(part, corpus))


def test_a_part_is_read_from_another_working_folder(monkeypatch):
    file, corpus = source("a.jsonl", FILES["a.jsonl"])
    part = parts_of(file, corpus, 400)[0]
    monkeypatch.chdir("scratch")
    reader = document_reader(part, corpus)
    assert next(iter(reader)) == ROWS[0]["text"] and reader.place == "a.jsonl, line 1"


def test_validation_data_takes_the_splits_of_the_whole_corpus():
    file, corpus = source("a.jsonl", '{"text": "a", "split": "train"}', split="validation")
    part = FilePart(file, file.size)
    assert list(document_reader(part, corpus, splits={"train", "validation"})) == []


@pytest.mark.parametrize("name", ["b.jsonl", "b.csv", "b.parquet", "b.txt"])
def test_a_file_with_no_split_field_is_training_data_beside_marked_records(name):
    Path("c").mkdir()
    marked = [{"text": split, "split": split} for split in ("train", "validation")]
    Path("c/a.jsonl").write_text(jsonl(marked))
    contents = {"b.jsonl": jsonl(ROWS), "b.csv": csv_file(ROWS), "b.txt": "text\n" * 200}
    file, corpus = source(
        f"c/{name}", contents.get(name, FILES["groups.parquet"]), split="validation"
    )
    whole = DocumentReader(locate(corpus.replace(path="c"), "data.train"))
    assert list(whole) == ["validation"]
    for part in parts_of(file, corpus, 400):
        assert not list(document_reader(part, corpus, splits=whole.find_splits()))
        assert list(document_reader(part, corpus))


def test_skipped_records_keep_their_raw_text_and_cause():
    lines = [
        b'{"text": "a", "url": "caf\xe9 \\ud83d", "weight": 0.5}',
        *(b"{oops", b'{"text": " ", "n": 1}', b'{"text": "b", "split": "test"}'),
        *(b'{"text": "c\xff"}', b'{"title": "d"}', b'{"text": [1]}'),
        b'{"text": "e", "deep": ' + b"[" * 200 + b"]" * 200 + b"}",
        json.dumps(CHINESE, ensure_ascii=False).encode(),
    ]
    first, *skipped, last = records("a.jsonl", b"\n".join(lines))
    assert first == Record(1, "a", {"url": "caf\ufffd \ufffd", "weight": 0.5})
    assert last == Record(9, CHINESE, {})
    assert [(x.number, x.text, x.fields, x.reason, bool(x.problem)) for x in skipped] == [
        (2, "{oops", {}, "broken JSON", True),
        (3, " ", {"n": 1}, "empty", False),
        (4, "b", {"split": "test"}, "of the split 'test'", False),
        (5, "c\ufffd", {}, "undecodable", True),
        (6, '{"title": "d"}', {}, "no text field", True),
        (7, "[1]", {}, "not text", True),
        (8, "e", {}, "nested too deeply", True),
    ]


def test_every_line_of_a_broken_table_is_accounted_for():
    found = records("a.csv", 'Title\n,text,x,x\n0,a,1,2\n1,b\n2,"c,1,2\n3,d,1,2\n')
    assert found[1] == Record(3, "a", {"column_1": "0", "x": "1", "x_4": "2"})
    assert [(x.number, x.text, x.reason) for x in found if isinstance(x, SkippedRecord)] == [
        (1, "Title", "above the header"),
        (4, "1,b", "wrong number of columns"),
        (5, '2,"c,1,2', "unbalanced quotes"),
        (6, "3,d,1,2", "unbalanced quotes"),
    ]


def test_no_value_in_another_column_makes_a_parquet_file_unreadable():
    columns = {
        "text": ["a", "b"],
        "time": pyarrow.array([1_001, None], pyarrow.timestamp("ns")),
        "day": pyarrow.array([1, 2**31 - 1], pyarrow.date32()),
        "title": pyarrow.array([b"caf\xe9", b"tea"]).view(pyarrow.string()),
        "tags": pyarrow.array([[("k", 1)], None], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    first, second = records("a.parquet", table_file("parquet", pyarrow.table(columns)))
    assert first.fields == {
        "time": datetime.datetime(1970, 1, 1, microsecond=1),
        "day": datetime.date(1970, 1, 2),
        "title": "caf\ufffd",
        "tags": {"k": 1},
    }
    assert (second.text, second.fields["title"]) == ("b", "tea")
