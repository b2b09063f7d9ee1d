"""Records with no split field are training data, whatever lies before or after them."""

import csv
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.assign_splits import find_marked_validation, open_reader
from pretrainer.data.readers import base

from support import write_jsonl

RECORDS = {
    "documents": lambda x: {"text": x},
    "pairs": lambda x: {"source": x, "target": "back"},
    "labelled": lambda x: {"text": x, "label": "yes"},
    "conversations": lambda x: {"prompt": x, "completion": "back"},
    "classes": lambda x: {"text": x, "label": "yes"},
    "captioned_images": lambda x: {"file_name": "a.png", "text": x},
}
MARKS = {"first": "train", "second": "validation", "third": "test"}


def marked(layout):
    return [RECORDS[layout](text) | {"split": split} for text, split in MARKS.items()]


def write(name, records):
    Path("c").mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name)
    elif name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(x.values() for x in records)])
    else:
        write_jsonl(name, records)


def files_of(split, layout):
    return locate(Corpus(path="c", split=split), "data.train", layout)


def texts_of(split, layout):
    records = list(map(repr, open_reader(files_of(split, layout), layout)))
    return {text for text in (*MARKS, "unmarked") if any(f"'{text}'" in x for x in records)}


@pytest.mark.parametrize("layout", RECORDS)
@pytest.mark.parametrize("name", ["a.jsonl", "z.jsonl", "a.csv", "z.parquet"])
def test_a_file_with_no_split_field_is_only_trained_on(layout, name):
    Path("a.png").touch()
    write("c/m.jsonl", marked(layout))
    write(f"c/{name}", [RECORDS[layout]("unmarked")])
    assert texts_of("train", layout) == {"first", "unmarked"}
    assert texts_of("validation", layout) == {"second"}
    assert texts_of("test", layout) == {"third"}
    assert layout == "captioned_images" or find_marked_validation(files_of("train", layout), layout)


def test_a_table_with_no_header_is_only_trained_on():
    write("c/m.jsonl", marked("pairs"))
    Path("c/a.txt").write_text("unmarked\tAnd this is what it means.\n" * 5)
    assert texts_of("validation", "pairs") == {"second"}


def test_marks_are_found_after_unmarked_records_of_the_same_file():
    write("c/a.jsonl", [{"text": "unmarked"}, *marked("documents")])
    assert texts_of("validation", "documents") == {"second"}


def test_a_corpus_of_many_files_is_sampled_for_marks(monkeypatch):
    monkeypatch.setattr(base, "SURVEYED_FILES", 2)
    for name in "abc":
        write(f"c/{name}.jsonl", [{"text": "unmarked"}])
    write("c/d.jsonl", marked("documents"))
    assert not find_marked_validation(files_of("train", "documents"), "documents")
    assert texts_of("train", "documents") == {"first", "unmarked"}
    assert texts_of("validation", "documents") == {"second"}
