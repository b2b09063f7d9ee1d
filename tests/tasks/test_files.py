"""Tests which files the tasks read or refuse, and how they handle long records."""

import csv
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import pretrainer
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.tasks.data.parsers import task_reader
from pretrainer.tasks.prediction_files import tsv

from support import command, objective_on, refused, shared, succeed, tiny, write_jsonl
from task_files import table, task_args, task_file

ROWS = [("good", 'a "fine" day, we saw'), ("bad", "dull; awful"), ("good", "真好")]


def items(path, layout, answered=True, **reading):
    corpus_files = locate(Corpus(path=str(path), **reading), "data", layout)
    return list(task_reader(corpus_files, layout, answered))


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("file", "layout", "count", "texts", "facts"),
    [
        ("sst2/dev.tsv", "classes", 872, 1, {"labels": ["0"]}),
        ("stsb/dev.tsv", "scores", 1000, 2, {"score": 3.6, "id": "0"}),
        ("goemotions/dev.tsv", "class_sets", 1000, 1, {"labels": ["15"]}),
        ("wnut17/train.conll", "tags", 3394, 1, {}),
        ("drcd/dev.json", "spans", 467, 2, {}),
        ("openbookqa/dev.jsonl", "choices", 500, 5, {"correct": 0, "id": "8-376"}),
    ],
)
@pytest.mark.integration
def test_public_files_read_with_no_keys(file, layout, count, texts, facts):
    path = shared(f"data/tasks/{file}")
    labelled, inputs = items(path, layout), items(path, layout, answered=False)
    assert (len(labelled), len(labelled[0].texts)) == (count, texts)
    assert facts.items() <= labelled[0].facts.items()
    assert [x.texts for x in inputs] == [x.texts for x in labelled]


@pytest.mark.parametrize(
    ("name", "encoding", "delimiter", "above"),
    [
        ("a.csv", "utf-8-sig", ",", []),
        ("a.csv", "utf-8", ";", [["My reviews", "", ""], ["", "", ""]]),
        ("a.txt", "utf-16", "\t", []),
    ],
)
def test_a_spreadsheet_export_reads_like_a_clean_table(name, encoding, delimiter, above):
    with open(name, "w", encoding=encoding, newline="") as file:
        rows = [["Label ", "Text A", ""], *([*row, ""] for row in ROWS), ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(above + rows)
    assert [(*x.facts["labels"], *x.texts) for x in items(name, "classes")] == ROWS
    assert len(items(name, "classes", answered=False)) == len(ROWS)


def test_other_spellings_of_labels():
    scores = written("a.csv", "text;score\na b;3,5\nc d;-1e-2\n")
    assert [x.facts["score"] for x in items(scores, "scores")] == [3.5, -0.01]
    sets = written("b.csv", 'text,labels\na b,"[1, 2]"\nc d,\ne f,3.0\n')
    assert [x.facts["labels"] for x in items(sets, "class_sets")] == [["1", "2"], [], ["3"]]
    features = {"ner_tags": {"feature": {"names": ["O", "B-X"]}}}
    data = pyarrow.table({"tokens": [["a", "b c"]], "pos_tags": [[5, 6]], "ner_tags": [[1, 0]]})
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(data.replace_schema_metadata(about), "c.parquet")
    assert items("c.parquet", "tags")[0].facts == {"words": ["a", "b c"], "labels": ["B-X", "O"]}
    conll = written("d.txt", "-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\n# SYM O O\n\nhi UH O O\n")
    assert [x.facts["labels"] for x in items(conll, "tags")] == [["B-ORG", "O"], ["O"]]


QUESTIONS = [{"id": n, "question": "who", "answers": [{"text": n}]} for n in ("moth", "lynx")]
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "a moth", "qas": QUESTIONS}]}]}, indent=1)


@pytest.mark.parametrize(
    ("task", "name", "text", "message"),
    [
        (
            "classifier",
            "a.tsv",
            "label\ttext_a\ngood\ta\nmeh\tb\n",
            "line 3: the label 'meh' is not",
        ),
        (
            "classifier",
            "a.tsv",
            "text_a\ttext_b\na\tb\n",
            "line 1: cannot tell .* data.label_field",
        ),
        ("classifier", "a.tsv", "text_a\na b\n", "line 1: cannot tell .* data.label_field"),
        ("classifier", "a.tsv", "label\ttext_a\ngood\n", "line 2: 1 column"),
        ("classifier", "a.tsv", "label\ttext_a\n\ta b\n", "line 2: the record needs one label"),
        (
            "classifier",
            "a.jsonl",
            '{"label": "bad", "text": "a"}\n{"text": "b"}',
            "line 2: .* 'label'",
        ),
        ("siamese", "a.tsv", "label\ttext_a\ngood\ta\n", "line 2: the model takes two texts"),
        ("regression", "a.tsv", "label\ttext_a\n1,000\ta\n", "line 2: expected a number"),
        ("ranking", "a.tsv", "label\ttext_a\ttext_b\n2\ta\tb\n", "line 2: .* neither 0 nor 1"),
        ("ner", "a.tsv", "text_a\tlabel\na b\tO O\na b c\tO O\n", "line 3: 3 words have 2 tags"),
        ("ner", "a.conll", "a\tO\nb\tO\n\nc\tO\nd\n", "line 5: 1 column"),
        ("ner", "a.conll", "a\tO\nb\tB-NEW\n", "line 2: the label 'B-NEW' is not among"),
        (
            "extractive_qa",
            "a.json",
            SQUAD,
            "line 19, .*question 2: the answer 'lynx' is not in its",
        ),
        (
            "multiple_choice",
            "a.jsonl",
            '{"question": "q", "choices": ["x", "y"], "answer": "z"}',
            "line 1: the answer 'z' is none",
        ),
        (
            "cloze",
            "a.jsonl",
            '{"content": ["#idiom1#"], "candidates": ["a", "b"]}',
            "has no answers",
        ),
    ],
)
def test_bad_input_is_named_with_its_file_and_line(task, name, text, message, bert):
    args = task_args(task, "run", f"model.path={bert}", f"data.valid={written(name, text)}")
    assert re.match(f"{name},? {message}", error := refused(*args)), error


def test_predictions_line_up_with_their_inputs(bert):
    succeed(*task_args("classifier", "run", f"model.path={bert}", "train.steps=2"))
    lines = ["fine", "", "we saw " * 60, "awful"]
    result = command(
        "predict", "run", "--data", written("a.txt", "\n".join(lines)), "--prob", "--logits"
    )
    header, *rows = (line.split("\t") for line in result.out.splitlines())
    assert header == ["label", "logits", "prob"] and len(rows) == 4
    assert "1 truncated" in result.err
    alone = pretrainer.predict("run", written("b.txt", "awful"), out="b.tsv")["predictions"][0]
    assert list(map(float, rows[3][1].split())) == pytest.approx(alone["logits"], abs=1e-5)
    assert Path("b.tsv").read_text() == f"label\n{alone['label']}\n"
    assert "a new file" in refused("predict", "run", "--data", "a.txt", "--out", "b.tsv")
    assert "every record" in refused("predict", "run", "--data", "a.txt", "data.on_error=skip")
    assert "not fine-tuned" in refused("predict", bert, "--data", "a.txt")


@pytest.mark.integration
def test_every_word_of_a_long_text_is_tagged():
    result = command(*task_args("ner", "run", *tiny("train.steps=60", "data.seq_len=6")))
    assert "windowed" in result.err
    words = ["we", "heron", "\u200b", "saw", "otter"] * 9
    inputs = write_jsonl("a.jsonl", [{"tokens": words}])
    (prediction,) = pretrainer.predict("run", inputs)["predictions"]
    assert len(prediction["tags"]) == 45 and set(
        prediction["tags"][1::5] + prediction["tags"][4::5]
    ) == {"B-PET"}


def test_an_answer_at_any_position_is_in_some_window(tokenizer):
    tokenizer.save(Path("bytes"))
    passage = "孫權封割據遼東的公孫淵為燕王 and then the ferry crosses the tide. " * 2 + "水"
    spans = [(0, 2), (8, 11), (24, 33), (len(passage) - 1, len(passage))]
    answers = [{"text": passage[a:b], "answer_start": a} for a, b in spans]
    write_jsonl(
        "a.jsonl", [{"context": passage, "question": "who", "answers": [x]} for x in answers * 3]
    )
    write_jsonl("b.jsonl", [{"context": passage, "question": "what", "answers": answers[:1]}])
    keys = ["objective=cmrc", "tokenizer.path=bytes", "data.seq_len=48", "data.valid=b.jsonl"]
    _, task, source = objective_on("a.jsonl", *keys)
    decoded = {}
    for index in range(len(source)):
        example = task.example(source, index, None)
        assert len(example["inputs"]) <= 48
        if example["start"]:
            ids = example["inputs"][example["start"] : example["end"] + 1].tolist()
            decoded[source[index].facts["answers"][0]] = tokenizer.decode(ids).strip()
    assert decoded == {x["text"]: x["text"] for x in answers}


@pytest.mark.integration
def test_a_record_uses_each_candidate_once_and_masks_its_other_blanks(bert):
    record = {"content": ["we #idiom000001# saw #idiom000002# it"], "candidates": ["moth", "attic"]}
    write_jsonl("train.json", [record])
    written("train_answer.json", json.dumps({"#idiom000001#": 1, "#idiom000002#": 0}))
    args = ["chid", f"model.path={bert}", "data.train=train.json", "data.shuffle=false"]
    succeed("finetune", *args, "out=run", "train.steps=1")
    first = succeed("preview", "run/config.yaml")["examples"][0]
    assert first["text"].startswith("[CLS] moth [SEP] we [SEP] saw [MASK] it [SEP] [CLS] attic")
    chosen = json.loads(command("predict", "run", "--data", "train.json").out)
    assert list(chosen) == ["#idiom000001#", "#idiom000002#"] and set(chosen.values()) == {0, 1}


@pytest.mark.integration
def test_a_folder_of_splits_and_a_file_of_labels(bert):
    for split, count in {"train": 96, "dev": 24, "test": 96}.items():
        task_file("multi_label", split, count)
    names = written("names.txt", "heron\notter\nmoth\nlynx\n")
    args = [f"model.path={bert}", "data.train=multi_label", f"objective.labels={names}", "out=run"]
    result = succeed("finetune", "multi_label", *args)
    assert result["steps"] == 3 * 96 / 32
    assert set(result["valid"]["by_label"]) == {"heron", "otter", "moth", "lynx"}
    assert succeed("eval", "run", "--data", "multi_label")["tokens"] == result["valid"]["tokens"]


@pytest.mark.integration
def test_several_tasks_are_written_side_by_side(bert):
    succeed(*task_args("multi_task", "run", f"model.path={bert}", "train.steps=2"))
    out = command(
        "predict", "run", "--data", written("a.tsv", table("text_a", [["moth"]])), "--prob"
    ).out
    labels, probabilities = (cell.split("|") for cell in out.splitlines()[1].split("\t"))
    assert labels[0] in ("good", "bad") and [len(x.split()) for x in probabilities] == [2, 4]
    other = written("other.tsv", table("label text_a", ROWS))
    assert "is of the task 'other'" in refused("eval", "run", "--data", other)


def test_a_suspicious_multi_task_label_points_to_objective_tasks(bert):
    names = [written(f"{x}.tsv", table("label text_a", [*ROWS, ["NaN", "moth"]])) for x in "ab"]
    args = [f"model.path={bert}", f"data.train=[{', '.join(map(str, names))}]", "out=run"]
    assert "list the classes in objective.tasks." in refused("finetune", "multi_task", *args)


@pytest.mark.parametrize("cell", ["[1, 0, 0, 1]", "[1. 0. 0. 1.]", "0 3", "[0 3]", "0,3"])
def test_label_sets_are_read_as_multi_hot_vectors_or_as_indices(cell):
    (item,) = items(written("a.tsv", f"text\tlabels\na b\t{cell}\n"), "class_sets")
    assert item.facts["labels"] == ["0", "3"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "id\ttoken\ttag\n1\ta\tO\n2\tb\tB-X\n\n1\tc\tO\n"),
        ("a.csv", "sentence_id,words,labels\n0,a,O\n0,b,B-X\n1,c,O\n"),
        ("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,a,DT,O\n,b,NN,B-X\nSentence: 2,c,NN,O\n"),
    ],
)
def test_a_word_in_each_row_under_a_header(name, text):
    found = [(x.facts["words"], x.facts["labels"]) for x in items(written(name, text), "tags")]
    assert found == [(["a", "b"], ["O", "B-X"]), (["c"], ["O"])]


@pytest.mark.integration
@pytest.mark.parametrize(
    "names", [["train.tsv", "test.tsv", "raw/in_train.tsv"], ["train/0.tsv", "test/0.tsv"]]
)
def test_a_folders_splits_stay_apart_and_its_columns_are_remembered(names, bert):
    for name, count in zip(names, (8, 3, 5), strict=False):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        written(f"data/{name}", "label\ttitle\tcontent\n" + "a\tfine\tx\nb\tdull\tx\n" * count)
    args = [f"model.path={bert}", "data.train=data", "data.text_field=title", "train.steps=1"]
    assert succeed("prepare", "objective=classifier", *args)["records"] == 16
    succeed("finetune", "classifier", *args, "out=run")
    assert sum(map(sum, succeed("eval", "run", "--data", "data")["confusion"])) == 6
    predictions = pretrainer.predict("run", "data")["predictions"]
    (alone,) = pretrainer.predict("run", written("a.txt", "dull\n"))["predictions"]
    assert len(predictions) == 6 and predictions[1]["logits"] == pytest.approx(
        alone["logits"], abs=1e-5
    )


def test_predictions_are_escaped_against_spreadsheet_formulas():
    assert tsv([["=1+1", "@x", "-1.5", "-1 2", "a=b"]]) == "'=1+1\t'@x\t-1.5\t-1 2\ta=b\n"
