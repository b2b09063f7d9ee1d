"""Every reader gives the same result however an editor or a spreadsheet saved the file."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest

from pretrainer import UserError
from pretrainer.cli.chat import converse
from pretrainer.core.files import read_json
from pretrainer.core.overrides import read_yaml
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.assign_splits import open_reader
from pretrainer.data.readers.documents import read_all_lines
from pretrainer.evaluation.benchmarks.items import parse_open_question, read_items
from pretrainer.objectives.cls import ClassOptions
from pretrainer.tokenization.chat import with_template
from pretrainer.tokenization.vocab_files import read_vocabulary

from support import refused, succeed, write_jsonl

TEXT = "Tomás mends the kite, twice"
# The header and a row for each layout, and for open questions.
TABLES = {
    "documents": ("id text", ["7", TEXT]),
    "pairs": ("source target", [TEXT, "早安 你好"]),
    "labelled": ("label text", ["good", TEXT]),
    "conversations": ("instruction output", [TEXT, "So he does"]),
    "preferences": ("prompt chosen rejected", [TEXT, "Well done", "So what"]),
    "classes": ("text label", [TEXT, "1"]),
    "class_sets": ("text labels", [TEXT, "a,b"]),
    "scores": ("sentence1 sentence2 score", [TEXT, "He mends", "3.5"]),
    "rankings": ("text_a text_b label", [TEXT, "He mends", "1"]),
    "rewrites": ("source target", [TEXT, "He mends"]),
    "tags": ("sentence_id word tag", ["1", "Tomás", "B-PER"]),
    "spans": ("context question answer", [TEXT, "What is mended", "the kite"]),
    "choices": ("question A B answer", [TEXT, "so so", "no no", "B"]),
    "labelled_images": ("file_name label", ["Tomás.png", "kite"]),
    "transcribed": ("audio text", ["a.wav", TEXT]),
    "questions": ("question answer", [TEXT, "He does"]),
}


def table(rows, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


SHEETS = {
    "semicolons": lambda head, rows: table([head, *rows], delimiter=";"),
    "Excel's hint": lambda head, rows: "sep=;\n" + table([head, *rows], delimiter=";"),
    "quoted tabs": lambda head, rows: table([head, *rows], delimiter="\t", quoting=csv.QUOTE_ALL),
    "a title": lambda head, rows: table([["My data", ""], ["", ""], head, *rows]),
    "capitals": lambda head, rows: table([[x.upper() for x in head], *rows]),
    "empty cells": lambda head, rows: table([*([*x, ""] for x in [head, *rows]), [""] * 3]),
    "two files": lambda head, rows: table([head, *rows[:4], [x.upper() for x in head], *rows[4:]]),
}
BYTES = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
}


def read_records(layout, content, name="a.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    if layout == "questions":
        return read_items([locate(Corpus(path=name), "data")], parse_open_question, None)
    items = list(open_reader(locate(Corpus(path=name), "data", layout), layout))
    for record in items:
        getattr(record, "facts", {}).pop("lines", None)
    return [x if isinstance(x, str) else x._replace(place="") for x in items]


@pytest.mark.parametrize("layout", TABLES)
def test_a_table_gives_the_same_records_however_it_was_saved(layout):
    head, rows = TABLES[layout][0].split(), [TABLES[layout][1]] * 9
    plain = table([head, *rows])
    expected = read_records(layout, plain)
    assert repr(expected).count("Tomás") >= 9
    for how, save in SHEETS.items():
        name = "a.tsv" if "tabs" in how else "a.csv"
        assert read_records(layout, save(head, rows), name) == expected, how
    for how, save in BYTES.items():
        assert read_records(layout, save(plain)) == expected, how
    western = plain.encode("cp1252", "replace")
    assert read_records(layout, western) == read_records(layout, western.decode("cp1252"))


TEMPLATE = "{% for m in messages %}é:\n{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}é:\n{% endif %}"


@pytest.mark.parametrize(
    ("name", "text", "read", "expected"),
    [
        ("a.txt", "a\nTomás\n", lambda x, _: read_all_lines(x, "key"), ["a", "Tomás"]),
        ("a.txt", "a\nTomás\n", lambda x, _: ClassOptions(labels=x).labels, ("a", "Tomás")),
        ("a.txt", "a\nTomás\n", lambda x, _: read_vocabulary(Path(x)), {"a": 0, "Tomás": 1}),
        ("a.json", '{\n"é": 0}\n', lambda x, _: read_vocabulary(Path(x)), {"é": 0}),
        ("a.json", '{\n"é": [1]}\n', lambda x, _: read_json(Path(x)), {"é": [1]}),
        ("a.yaml", "a:\n  b: é\n", lambda x, _: read_yaml(Path(x)), {"a": {"b": "é"}}),
        (
            "a.jinja",
            TEMPLATE,
            lambda x, base: with_template(base, x, "key").chat_template,
            TEMPLATE,
        ),
    ],
    ids=["lines", "labels", "vocab.txt", "vocab.json", "settings", "config", "template"],
)
def test_hand_edited_files_are_read_in_any_unicode_encoding(name, text, read, expected, tokenizer):
    for how, save in BYTES.items():
        Path(name).write_bytes(save(text))
        assert read(name, tokenizer) == expected, how
    Path(name).write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match=rf"{name}.*not UTF-8"):
        read(name, tokenizer)


@pytest.mark.integration
@pytest.mark.parametrize("how", ["Notepad", "PowerShell"])
def test_a_byte_order_mark_in_model_files_is_accepted_or_named(how, trained):
    shutil.copytree(trained / "model", "model")
    args = ["generate", "model", "A heron", "--max-new-tokens", 4, "--seed", 0]
    expected = succeed(*args)

    def save(name):
        Path(name).write_bytes(BYTES[how](Path(name).read_text(encoding="utf-8")))

    save("model/tokenizer.json")
    save("model/tokenizer_config.json")
    assert succeed(*args)["text"] == expected["text"]
    Path("model/special_tokens_map.json").write_text("{}")  # forces AutoTokenizer
    assert re.match(r"model/tokenizer\w*.json starts with a byte-order mark", refused(*args))
    save("model/config.json")
    assert "model/config.json starts with a byte-order mark" in refused(*args)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("out:\xa0a\ndata: b\n", "Line 1 has a no-break space"),
        ("data:\n\ttrain: a\n", "Line 2 has a tab"),
        ("out: a\ndata：b\n", "Line 2 has a full-width colon"),
        ('out: "C:\\data"\n', "line 1: .* single quotes"),
    ],
)
def test_lookalike_characters_in_yaml_are_named(text, expected):
    Path("a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=expected):
        read_yaml(Path("a.yaml"))


@pytest.mark.parametrize("objective", ["cls", "classifier", "multi_label"])
@pytest.mark.parametrize(
    ("classes", "odd", "expected"),
    [
        ("yes no", "#DIV/0!", "spreadsheet's error.*on_error=skip"),
        ("yes no", "#N/A", "spreadsheet's error"),
        ("yes no", "NaN", "missing value.*objective.labels"),
        ("yes no", "Label", "looks like a header"),
        ("0 1", "NA", "is no number"),
        ("0 1", "１", "is '1' in"),
        ("yes no", "yes.", "is 'yes' in"),
        ("sí no", "si\u0301", r"'si\\u0301' is 's\\xed'"),
    ],
)
def test_junk_does_not_become_a_class(objective, classes, odd, expected, tokenizer):
    tokenizer.save(Path("tokenizer"))
    rows = [("label", "text"), *((x, TEXT) for x in [*classes.split() * 4, odd])]
    Path("a.csv").write_text(table(rows), encoding="utf-8")
    args = [f"objective={objective}", "data.train=a.csv", "tokenizer.path=tokenizer"]
    assert re.match(f"a.csv, line 10: .*{expected}", message := refused("prepare", *args)), message


def test_chat_turns_on_standard_input_must_be_utf8(monkeypatch):
    def user_turns(content):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8"))
        return [x["content"] for x in converse(lambda _: "So", [], lambda _: None)[::2]]

    assert user_turns(BYTES["Notepad"]("Tomás\nmends\n")) == ["Tomás", "mends"]
    with pytest.raises(UserError, match="Standard input is not utf-8"):
        user_turns(BYTES["PowerShell"]("Tomás\n"))


def test_repeated_headers_and_total_rows_are_left_out():
    rows = [{"label": "a", "text": TEXT}, {"label": "label", "text": "text"}]
    content = Path(write_jsonl("a.jsonl", rows)).read_bytes()
    assert [len(read_records(x, content, "a.jsonl")) for x in ("labelled", "classes")] == [1, 1]
    tagged = read_records("tags", "word tag\na O\n\nword tag\nb B-X\n", "a.conll")
    assert [x.facts["labels"] for x in tagged] == [["O"], ["B-X"]]
    scores = "text,score\na b,1\nc d,2\nTotal,0.5\nTotal,3.5\n"
    assert [x.facts["score"] for x in read_records("scores", scores)] == [1, 2, 0.5]


def test_a_choice_index_may_be_written_as_a_float():
    content = json.dumps({"question": TEXT, "choices": ["a", "b"], "answer": 1.0})
    assert read_records("choices", content, "a.jsonl")[0].facts["correct"] == 1


def test_a_tsv_whose_every_text_is_quoted_needs_no_header():
    content = table([(1, TEXT)] * 9, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC)
    assert {x.text for x in read_records("labelled", content, "a.tsv")} == {TEXT}


@pytest.mark.parametrize("start", ["a", "ab"])
def test_a_zero_byte_does_not_make_a_file_utf16(start):
    with pytest.raises(UserError, match="line 1: a zero byte"):
        read_records("documents", f"{start} first line\0\nand the second\n", "a.txt")
