"""A field that affects training is either applied, or refused in an error that names it."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.assign_splits import open_reader
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from support import refused, stories, succeed, write_jsonl

FORMATS = ["jsonl", "csv", "parquet", "xlsx"]


def save(extension, rows):
    name, table = f"a.{extension}", [list(rows[0]), *(list(row.values()) for row in rows)]
    if extension == "jsonl":
        write_jsonl(name, rows)
    elif extension == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif extension == "csv":
        with open(name, "w", newline="", encoding="cp1252") as file:  # as Excel does on Windows
            csv.writer(file).writerows(table)
    else:
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(name)
    return name


def read(path, layout, **keys):
    corpus = Corpus.parse({"path": path, "split": "train"} | keys)
    return list(open_reader(locate(corpus, "data.train", layout), layout))


def texts(*arguments, **keys):
    records = read(*arguments, **keys)
    return [x if isinstance(x, str) else getattr(x, "text", None) or x.texts[0] for x in records]


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("layout", ["documents", "labelled", "classes"])
def test_a_records_split_and_weight_are_followed(extension, layout):
    marks = [("train", 1), ("train", 0), ("dev", 1), ("test", 1)]
    rows = [{"text": f"{x} {n}", "label": "a", "split": x, "weight": n} for x, n in marks]
    assert texts(save(extension, rows), layout) == ["train 1"]
    assert texts(f"a.{extension}", layout, split="validation") == ["dev 1"]
    assert len(texts(f"a.{extension}", layout, ignore_fields=["split", "weight"])) == 4
    assert len(texts(save(extension, rows[:2]), layout, split="validation")) == 2
    with pytest.raises(UserError, match=r"'weight' is 0\.5"):
        read(save(extension, [rows[0] | {"weight": 0.5}]), layout)


@pytest.mark.parametrize("extension", FORMATS)
def test_a_table_as_excel_saves_it_gives_the_same_records(extension):
    reviews = ["Très bon café, à 5 € — “merci”", "Zu süß,\nund größer als erwartet", "It’s naïve"]
    rows = [{"label": number, "text": text} for number, text in enumerate(reviews)]
    records = read(save(extension, rows), "labelled")
    assert [(x.label, x.text) for x in records] == [(str(n), x) for n, x in enumerate(reviews)]


def test_latin_1_means_windows_1252():
    Path("a.txt").write_text("“5 €”", encoding="cp1252")
    assert read("a.txt", "documents", encoding="latin-1") == ["“5 €”"]


def test_a_workbook_is_refused_where_it_is_ambiguous():
    book = openpyxl.load_workbook(save("xlsx", [{"text": "one", "label": "=1+1"}]))
    with pytest.raises(UserError, match="cell B2: the formula"):
        read("a.xlsx", "labelled")
    book.create_sheet("More").append(["text"])
    book["More"].append(["two"])
    book.save("a.xlsx")
    with pytest.raises(UserError, match=r"data\.sheet"):
        read("a.xlsx", "documents")
    assert read("a.xlsx", "documents", sheet="More") == ["two"]


@pytest.mark.parametrize("names", [("query", "passage"), ("anchor", "positive")])
def test_simcse_reads_both_texts_of_a_pair(names):
    path = save("jsonl", [dict(zip(names, ("Who came?", "The ferry came."), strict=True))])
    assert [x.texts for x in read(path, "similar")] == [["Who came?", "The ferry came."]]


@pytest.mark.parametrize(
    ("layout", "used", "unused"),
    [
        ("similar", ("query", "passage"), "negative"),
        ("pairs", ("source", "target"), "context"),
        ("pairs", ("prompt", "response"), "rejected"),
        ("classes", ("text", "label"), "evidence"),
        ("labelled", ("question", "label"), "passage"),
    ],
)
def test_a_text_that_would_be_left_out_is_refused(layout, used, unused):
    rows = [dict.fromkeys(used, "a b") | {unused: text, "id": 7} for text in stories(9)]
    with pytest.raises(UserError, match=f"the field '{unused}'"):
        read(save("jsonl", rows), layout)
    assert len(read("a.jsonl", layout, ignore_fields=[unused])) == 9


def test_a_class_label_has_its_names_and_no_class_for_the_unlabelled():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]})
    table.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])).to_parquet("a.parquet")
    assert [x.label for x in read("a.parquet", "labelled", on_error="skip")] == ["pos", "neg"]
    with pytest.raises(UserError, match="row 3: the record needs one label"):
        read("a.parquet", "labelled")


def test_a_title_above_a_table_without_a_header_is_named():
    Path("a.tsv").write_text("Reviews of May\n" + "1\tA good book.\n0\tA dull one.\n" * 5)
    with pytest.raises(UserError, match="line 1: 'Reviews of May' looks like a title"):
        read("a.tsv", "labelled")


def test_a_corpus_full_of_special_tokens_needs_an_explicit_setting(tokenizer):
    tokenizer.save(Path("tok"))
    path = write_jsonl(
        "a.jsonl", [{"text": f"{x}<|endoftext|>yes<|endoftext|>"} for x in stories(9)]
    )
    args = ["tokenizer.path=tok", "data.seq_len=16"]
    assert "data.special_tokens=tokens" in refused("prepare", f"data.train={path}", *args)
    for choice, count in {"tokens": 1, "text": 0}.items():
        config = load_config(None, [f"data.train={path}", *args, f"data.special_tokens={choice}"])
        first = prepare_data(config).datasets[0].texts[0]
        assert (first == tokenizer.end_id).sum() == count


@pytest.mark.parametrize("objective", ["sft", "mt", "prefixlm"])
def test_a_long_record_is_truncated_only_on_request(objective):
    def preview_args(long, *args):
        replies = [f"{n}" for n in range(100)] + [f"{n} " + "long " * 80 for n in range(long)]
        rows = [{"prompt": f"Say {n}", "completion": x} for n, x in enumerate(replies)]
        data = [f"data.train={write_jsonl('a.jsonl', rows)}", "data.valid=v.jsonl"]
        return ["preview", f"objective={objective}", *data, "data.seq_len=48", *args]

    write_jsonl("v.jsonl", [{"prompt": "Say", "completion": "no"}])
    shown = json.dumps(succeed(*preview_args(2), "--count", 102))
    assert "long" not in shown and "Say" in shown
    assert "9 of 109 records are too long" in refused(*preview_args(9))
    assert "long" in json.dumps(
        succeed(*preview_args(9, "data.long_records=truncate"), "--count", 109)
    )


def test_a_pandas_json_table_is_read_without_the_id_column():
    Path("a.json").write_text(
        '{"id": {"0": 1, "1": 2}, "en": {"0": "a", "1": "b"}, "de": {"0": "c", "1": "d"}}'
    )
    assert [x[:2] for x in read("a.json", "pairs")] == [("a", "c"), ("b", "d")]
