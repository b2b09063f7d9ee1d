"""Tables of pairs and labelled texts are read correctly, or refused with the file and line."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrainer import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.readers.tabular import TableReader

from support import command, refused, shared, succeed, train, train_args

ROWS = [("good" if n % 3 else "bad", f'Film {n}, they say, is "fine" today') for n in range(40)]
PAIRS = [(f"the shop {n} is closed", f"商店 {n} 休息了") for n in range(40)]


def read(name, content, layout="labelled", encoding="utf-8", **keys):
    if content is not None:
        Path(name).write_text(content, encoding=encoding, newline="")
    reader = TableReader(locate(Corpus(path=str(name), **keys), ""), layout)
    rows = [(x.label, x.text) if layout == "labelled" else (x.text, x.pair) for x in reader]
    return rows, reader.skips.skipped


def lines(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def quoted(rows):
    return [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", lines(ROWS)),
        ("a.tsv", lines([("label", "text_a"), *ROWS], end="\r\n")),
        ("a.tsv", lines(row[::-1] for row in [("label", "sentence"), *ROWS])),
        ("a.tsv", lines((*row, "", "") for row in ROWS) + "\t\t\t\n\n"),
        ("a.csv", "\ufeff" + lines(quoted([("Label", "Review"), *ROWS]), ",", "\r\n")),
        ("a.csv", "sep=;\n" + lines(quoted(ROWS), ";")),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "text": x, "label": y}) for y, x in ROWS)),
        ("a.json", json.dumps([{"text": x, "category": y} for y, x in ROWS])),
    ],
)
def test_labelled_rows_are_read_from_any_format(name, content):
    assert read(name, content) == (ROWS, {})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", lines(PAIRS)),
        ("a.tsv", lines([("source", "target"), *PAIRS])),
        ("a.tsv", lines([("en", "zh"), *PAIRS])),
        ("a.csv", lines(row[::-1] for row in [("src", "tgt"), *PAIRS]).replace("\t", ",")),
        ("a.jsonl", "\n".join(json.dumps({"translation": {"en": x, "zh": y}}) for x, y in PAIRS)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_pairs_are_read_from_any_format(name, content, encoding):
    assert read(name, content, "pairs", encoding) == (PAIRS, {})


def test_whole_floats_in_parquet_become_integer_labels():
    pq.write_table(pa.table({"text": ["one", "two"], "label": [1.0, 0.0]}), "a.parquet")
    assert read("a.parquet", None)[0] == [("1", "one"), ("0", "two")]


@pytest.mark.parametrize(
    ("content", "layout", "expected"),
    [
        (lines([*PAIRS, ("alone",)]), "pairs", "line 41: 1 column where 2"),
        (lines([*PAIRS, ("a", "b", "c")]), "pairs", "line 41: 3 columns where 2"),
        (lines([*ROWS, ("", "no label")]), "labelled", "line 41: .*needs one label"),
        (lines(PAIRS, "|"), "pairs", r"line 1: .*no tab.*'data.delimiter=\|'"),
        (lines(PAIRS, " ||| "), "pairs", r"line 1: .*If \|\|\| separates them, replace it"),
        (lines((*x, "web") for x in PAIRS), "pairs", r"line 1: .*=\[source, target, other2\]"),
        (lines([("it", "es")] + [("cat", "Katze")] * 9), "pairs", "line 1: .*data.header=true"),
        (
            lines((str(n), *row) for n, row in enumerate(ROWS)),
            "labelled",
            r"line 1: .*columns=\[other0, label, text\]",
        ),
        (
            lines((*row, f"id{n}") for n, row in enumerate(ROWS)),
            "labelled",
            r"line 1: .*columns=\[label, text, other\]",
        ),
        (lines(PAIRS, "    "), "pairs", "line 1: .*no tab"),
        (lines(row[::-1] for row in ROWS), "labelled", r"line 1: .*columns=\[text, label\]"),
        (lines([("foo", "bar"), *PAIRS]), "pairs", "line 1: .*data.header=true"),
        (lines([("Original text", "Simpler version"), *PAIRS]), "pairs", "line 1: .*data.header"),
        (lines([("Intent name", "User utterance"), *ROWS]), "labelled", "line 1: .*data.header"),
        (
            lines((ROWS[n // 3][1], "So it is", "yes") for n in range(60)),
            "labelled",
            "line 1: .*not look like labels",
        ),
        (
            lines([("id", "label", "text", "lang"), ("good", "Fine", "en")]),
            "labelled",
            "line 2: 3 columns where 4",
        ),
        (
            lines([("instruction", "input", "output"), ("Add them", "1 2", "3")]),
            "pairs",
            "line 2: .*'instruction' holds text that would be left",
        ),
        (lines([("a", "b", "label"), ("x", "y", "1")]), "labelled", "line 1: .*data.text_field"),
    ],
)
def test_an_unreadable_table_is_refused_with_the_line_and_the_fix(content, layout, expected):
    with pytest.raises(UserError, match=f"^a.txt, {expected}"):
        read("a.txt", content, layout)


def test_the_suggested_settings_make_the_tables_readable():
    assert read("a.txt", lines(PAIRS, "|"), "pairs", delimiter="|")[0] == PAIRS
    assert read("a.txt", lines(x[::-1] for x in ROWS), columns=("text", "label"))[0] == ROWS
    assert read("a.txt", lines([("foo", "bar"), *PAIRS]), "pairs", header=True)[0] == PAIRS
    assert len(read("a.txt", None, "pairs", header=False)[0]) == 41


@pytest.mark.parametrize(
    "first", [("I like it", "Es gefällt mir"), ("I speak English", "Ich spreche Englisch")]
)
def test_a_short_first_row_is_not_taken_for_languages(first):
    rows = [first, *PAIRS]
    assert read("a.txt", lines(rows), "pairs")[0] == rows


def test_whatever_is_left_out_is_counted():
    header = ("source", "target")
    content = lines([header, *PAIRS, header, ("half", ""), ("short",)])
    rows, skipped = read("a.tsv", content, "pairs", on_error="skip")
    assert rows == PAIRS
    assert skipped == {"repeated header": 1, "empty": 1, "wrong number of columns": 1}


def test_a_row_of_totals_gets_a_warning():
    Path("a.tsv").write_text(lines([*ROWS, ("40", "Total")]))
    log = command("preview", "objective=cls", "data.train=a.tsv", "data.seq_len=32").err
    assert "a.tsv, line 41: no other record has the label '40'" in log


@pytest.mark.integration
def test_string_labels_reach_the_exported_model():
    Path("a.tsv").write_text(lines(ROWS))
    train("a.tsv", "run", "objective=cls", "train.steps=2")
    config = json.loads(Path("run/model/config.json").read_text())
    assert config["id2label"] == {"0": "bad", "1": "good"}
    Path("b.tsv").write_text(lines([*ROWS, ("ugly", "A third kind")]))
    assert "b.tsv, line 41: the label 'ugly'" in refused("eval", "run", "--data", "b.tsv")
    Path("c.tsv").write_text("0\tSome film\n1\tAnother film")
    assert "Reading 0 as 'bad', 1 as 'good'" in command("eval", "run", "--data", "c.tsv").err
    Path("b.tsv").write_text(lines([*ROWS[:2], ("ugly", "A third kind")]))
    args = train_args("a.tsv", "other", "objective=cls", "data.valid=b.tsv")
    assert "b.tsv, line 3: the label 'ugly'" in refused(*args)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([*ROWS, ("Good", "Spelt another way")], "line 41: the label 'Good' is 'good'"),
        ([("0.5", "A score"), ("1.5", "Another")], "line 1: the label '0.5' looks like a score"),
        ([("id", "text"), *((f"k{n}", x) for n, (_, x) in enumerate(ROWS))], "hardly classes"),
        ([("good", "All alike")] * 9, "only the label 'good'"),
    ],
)
def test_labels_that_do_not_look_like_classes_are_refused(rows, expected):
    Path("a.tsv").write_text(lines(rows))
    assert expected in refused("prepare", "objective=cls", "data.train=a.tsv")


@pytest.mark.parametrize(
    ("name", "objective", "count"),
    [("parallel/valid.tsv", "mt", 1014), ("tasks/sst2/dev.tsv", "cls", 872)],
)
def test_real_tables_lose_no_row(name, objective, count):
    result = succeed("prepare", f"objective={objective}", f"data.train={shared(f'data/{name}')}")
    assert (result["records"], result["skipped"]) == (count, 0)
