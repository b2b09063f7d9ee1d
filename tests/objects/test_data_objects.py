"""Data that is passed as a Python object is read exactly as the same records in a file are."""

import io
import os
import socket
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import pretrainer
from pretrainer import UserError
from pretrainer.training.load_config import load_config

from support import stories, write_jsonl

datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")

TEXTS = [*stories(60), "One document,\n\nin two paragraphs.", "渡船\u2028過港 🙂\x85 \r end"]
LABELS = ["wet" if "tide" in text else "dry" for text in TEXTS]
HALVES = [(text[:12], text[12:]) for text in stories(60)]


@pytest.fixture
def tokens(tokenizer):
    """Return a function that gives the fingerprint and size of each corpus that is prepared."""
    Path("tokenizer").mkdir()
    tokenizer.save(Path("tokenizer"))

    def prepared(train, *overrides, **keys):
        config = {"data.train": train, "tokenizer.path": "tokenizer", **keys}
        result = pretrainer.prepare(config, *overrides)
        facts = ("fingerprint", "records", "tokens", "skipped")
        return [[[x[fact] for fact in facts] for x in result[part]] for part in ("train", "valid")]

    return prepared


def text_file(texts, name="texts.jsonl"):
    return write_jsonl(name, [{"text": text} for text in texts])


def paths_of(train):
    return [corpus.path for corpus in load_config({"data.train": train}).data.train]


def dataset(texts=TEXTS, **columns):
    return datasets.Dataset.from_dict({"text": texts, **columns})


def polars_frame():
    return pytest.importorskip("polars").DataFrame({"text": TEXTS})


class MapStyle(pytest.importorskip("torch.utils.data").Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        return {"text": TEXTS[index % len(TEXTS)]}


FORMS = {
    "strings": lambda: TEXTS,
    "tuple": lambda: tuple(TEXTS),
    "dicts": lambda: [{"text": text, "id": np.int64(n)} for n, text in enumerate(TEXTS)],
    "dicts with a path": lambda: [{"path": "src/a.py", "content": text} for text in TEXTS],
    "named tuples": lambda: [namedtuple("Row", "id text")(*row) for row in enumerate(TEXTS)],
    "array": lambda: np.array(TEXTS, object),
    "frame": lambda: pandas.DataFrame({"review": TEXTS}, index=range(len(TEXTS), 0, -1)),
    "frame of all types": lambda: pandas.DataFrame(
        {
            "text": pandas.Categorical(TEXTS),
            "when": pandas.to_datetime(["2020-01-01", None] * 31),
            "mixed": [1, "a"] * 31,
            "count": pandas.array([1, None] * 31, "Int64"),
        }
    ),
    "named index": lambda: pandas.DataFrame({"text": TEXTS, "n": 1}).set_index("text"),
    "series": lambda: pandas.Series(TEXTS, name="review"),
    "dataset": dataset,
    "reordered": lambda: dataset(TEXTS[::-1]).select(range(len(TEXTS) - 1, -1, -1)),
    "filtered": lambda: dataset(["no", *TEXTS]).filter(lambda row: row["text"] != "no"),
    "formatted": lambda: dataset(LABELS, body=TEXTS).with_format("numpy", columns=["body"]),
    "transformed": lambda: dataset([x[::-1] for x in TEXTS]).with_transform(
        lambda rows: {"text": [x[::-1] for x in rows["text"]]}
    ),
    "column": lambda: dataset()["text"],
    "arrow": lambda: pyarrow.table({"text": pyarrow.array(TEXTS).dictionary_encode()}),
    "arrow array": lambda: pyarrow.array(TEXTS),
    "polars": polars_frame,
    "map-style": MapStyle,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tokens_of_the_file(form, tokens):
    assert tokens(FORMS[form]()) == tokens(text_file(TEXTS))


def test_every_way_to_write_the_config_takes_objects(tokens):
    (reference,) = paths_of(dataset())
    configs = [
        {"data": {"train": dataset()}},
        {"data.train": {"path": dataset(), "max_records": 5}},
        {"data.train.path": dataset()},
        pretrainer.Config(data={"train": dataset()}),
    ]
    assert [load_config(config).data.train[0].path for config in configs] == [reference] * 4


def test_equal_content_is_stored_once_however_it_was_built(empty_cache):
    texts = stories(700)
    chunks = [dataset(texts[start : start + 77]) for start in range(0, 700, 77)]
    shuffled = dataset(texts).shuffle(seed=0)
    assert paths_of(datasets.concatenate_datasets(chunks)) == paths_of(dataset(texts))
    assert paths_of(shuffled) == paths_of(shuffled.flatten_indices()) != paths_of(dataset(texts))
    entries = [x for x in pretrainer.list_cache()["entries"] if x["kind"] == "objects"]
    assert len(entries) == 2 and all(x["origin"].endswith("/Dataset") for x in entries)
    assert os.name == "nt" or not (empty_cache / "objects").stat().st_mode & 0o077


def test_a_mixture_may_hold_objects_and_files_in_another_encoding(tokens):
    Path("old.txt").write_bytes("渡船過港\n蒼鷺數石\n".encode("big5"))
    files = [
        {"path": text_file(TEXTS), "weight": 2, "encoding": "utf-8"},
        {"path": "old.txt", "weight": 1},
    ]
    mixture = [{"path": TEXTS, "weight": 2}, {"path": "old.txt", "weight": 1}]
    assert tokens(mixture, "data.encoding=big5") == tokens(files, "data.encoding=big5")
    first, second = paths_of([dataset(), dataset(stories(9)), "old.txt"])[:2]
    assert (first[-10:], second[-10:]) == ("/Dataset-1", "/Dataset-2")  # `multi_task` needs two


def test_a_dataset_dict_gives_its_train_and_validation_splits_and_never_test(tokens):
    train, valid, test = TEXTS[:40], TEXTS[40:50], TEXTS[50:]
    splits = datasets.DatasetDict(train=dataset(train), dev=dataset(valid), test=dataset(test))
    files = [text_file(x, f"{name}.jsonl") for name, x in (("a", train), ("b", valid), ("c", test))]
    expected = tokens(files[0], **{"data.valid": files[1]})
    assert tokens(splits) == tokens(train, **{"data.valid": splits}) == expected
    assert tokens({"path": splits, "split": "test"}) == tokens(files[2])
    del splits["dev"]
    assert tokens(splits) == tokens(files[0])
    with pytest.raises(UserError, match=r"data\.valid: the DatasetDict has no validation split"):
        tokens(train, **{"data.valid": splits})


def test_missing_values_are_empty_and_never_the_text_nan(tokens):
    texts = [None, *TEXTS, None]
    frame = pandas.DataFrame({"review": pandas.Series([np.nan, *TEXTS, pandas.NA], dtype=object)})
    assert tokens(frame) == tokens(text_file(texts))


def test_class_labels_keep_their_names(tokens):
    labelled = dataset(label=LABELS).class_encode_column("label").shuffle(seed=1)
    names = labelled.features["label"].names
    file = write_jsonl("a.jsonl", [row | {"label": names[row["label"]]} for row in labelled])
    assert tokens(labelled, "objective=cls") == tokens(file, "objective=cls")


@pytest.mark.parametrize(
    ("objective", "rows", "names"),
    [
        ("mt", HALVES, ("source", "target")),
        ("cls", list(zip(TEXTS, LABELS, strict=True)), ("text", "label")),
        ("classifier", list(zip(TEXTS, LABELS, strict=True)), ("text", "label")),
        ("text2text", [list(pair) for pair in HALVES], ("source", "target")),
        (
            "ner",
            [(x.split(), ["B-N"] + ["O"] * x.count(" ")) for x in stories(30)],
            ("tokens", "tags"),
        ),
        ("retrieval", HALVES, ("query", "positive")),
        ("sft", HALVES, ("prompt", "completion")),
    ],
)
def test_tuples_get_the_objectives_field_names(objective, rows, names):
    def prepared(train, *overrides):
        keys = [f"objective={objective}", "tokenizer.vocab_size=400", *overrides]
        return pretrainer.prepare({"data.train": train}, *keys)["train"][0]["fingerprint"]

    expected = prepared(write_jsonl("a.jsonl", [dict(zip(names, x, strict=True)) for x in rows]))
    assert prepared(rows) == expected
    assert prepared([x[::-1] for x in rows], f"data.columns=[{names[1]}, {names[0]}]") == expected


def test_a_list_of_conversations():
    chats = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in HALVES
    ]
    file = write_jsonl("a.jsonl", [{"messages": chat} for chat in chats])
    results = [
        pretrainer.prepare({"data.train": x}, "objective=sft", "tokenizer.vocab_size=320")["train"]
        for x in (file, chats, pandas.DataFrame({"messages": chats}))
    ]
    assert len({result[0]["fingerprint"] for result in results}) == 1


@pytest.mark.thorough
def test_images_in_a_dataset_or_a_list_equal_those_in_parquet():
    image_module = pytest.importorskip("PIL.Image")
    rng = np.random.default_rng(0)
    images = [image_module.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)) for _ in range(12)]
    labels = ["cat", "dog"] * 6
    table = datasets.Dataset.from_dict({"image": images, "label": labels})
    table.to_parquet("images.parquet")
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    forms = [
        table,
        [{"image": x, "label": y} for x, y in zip(images, labels, strict=True)],
        pandas.DataFrame({"path": [f"{number}.png" for number in range(12)], "label": labels}),
    ]

    def examples(train):
        keys = ["objective=vit", "image.size=8", "image.patch_size=4", "data.shuffle=false"]
        shown = pretrainer.preview({"data.train": train}, *keys, count=4)["examples"]
        return [{k: v for k, v in x.items() if k not in ("source", "place")} for x in shown]

    assert [examples(form) for form in forms] == [examples("images.parquet")] * 3


def test_audio_in_a_dataset_equals_that_in_parquet():
    soundfile = pytest.importorskip("soundfile")
    clips = []
    for seed in range(6):
        file = io.BytesIO()
        samples = np.random.default_rng(seed).normal(0, 0.1, 8000)
        soundfile.write(file, samples, 16000, format="wav")
        clips.append({"bytes": file.getvalue(), "path": None})
    table = pyarrow.table({"audio": clips, "text": stories(6)})
    pyarrow.parquet.write_table(table, "clips.parquet")
    features = datasets.Features(audio=datasets.Audio(), text=datasets.Value("string"))
    clips = datasets.Dataset(table.cast(features.arrow_schema))
    results = [
        pretrainer.prepare({"data.train": x}, "objective=s2t")["train"][0]["fingerprint"]
        for x in (clips, "clips.parquet")
    ]
    assert results[0] == results[1]


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*args, **_):
        pytest.fail(f"a connection to {args} was attempted")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


URL = "http://127.0.0.1:9/a.txt"


@pytest.mark.parametrize(
    "paths",
    [
        ["a.txt", "typo.txt"],
        ["my corpus.txt"],
        ["books", "the complete works of a poet, as they were first printed."],
        ["books", "bo*", "~/nowhere/x", Path("typo")],
        [URL, "s3://bucket/my books", "hf://owner/name"],
        [f"shard-{number}.jsonl.gz" for number in range(50)],
    ],
)
def test_lists_of_paths_stay_paths(paths, no_network):
    Path("books").mkdir()
    Path("the complete works of a poet, as they were first printed.").mkdir()
    assert paths_of(paths) == list(map(str, paths))


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello there."],
        ["two\nlines"],
        [f"the cat sat on mat {number}" for number in range(5)],
        ["今天天氣很好。", "我們去公園散步吧！"],
        [f"{URL} is where I found it, and it was good.", "Is it /** or *?"],
        [URL, "books", "README.md", "hf://owner/name", "*", *stories(30)],
        [f"review {number}" for number in range(30)],
        [f"http://127.0.0.1:9/{number} look at this #bird" for number in range(30)],
        [f"look at this http://127.0.0.1:9/{number}.html" for number in range(5)],
        ["x" * 5000, "a b c d e f g h i"],
    ],
)
def test_lists_of_texts_are_never_looked_up(texts, tokens, no_network):
    Path("books").mkdir()
    assert tokens(texts) == tokens(text_file(texts))


@pytest.mark.parametrize(
    "doubtful",
    [
        ["boks"],
        ["books", "artciles"],
        ["my old books"],
        ["/mnt/My Drive/the big old corpus of all my books"],
        [f"my data/part {number}" for number in range(50)],
        ["data/my old books", "books"],
        [URL, "hello"],
        ["books", "It was a dark night.", "The end came soon."],
        [f"folder{number}" for number in range(50)],
    ],
)
def test_a_doubtful_list_is_refused_and_records_settle_it(doubtful, tokens, no_network):
    Path("books").mkdir()
    with pytest.raises(UserError, match=r"data\.train: cannot tell .* \[\{'text': text\} for"):
        tokens(doubtful)
    assert tokens([{"text": text} for text in doubtful]) == tokens(text_file(doubtful))


def test_only_python_lists_may_be_texts_and_absent_folders_may_be_planned():
    sentence = "It was a dark night."
    assert load_config(None, [f"data.train=[{sentence}]"]).data.train[0].path == sentence
    assert pretrainer.Config(data={"train": ["books", "wiki"]}).data.train[1].path == "wiki"
    assert load_config({"data.train": ["books", "wiki"]}, data=False).data.train[1].path == "wiki"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iter(TEXTS), r"is a stream.*Pass list\("),
        (lambda: dataset().to_iterable_dataset(), "the IterableDataset is a stream"),
        (lambda: set(TEXTS), "has no fixed order"),
        (lambda: dataset().select([]), "the Dataset has no rows"),
        (lambda: pandas.DataFrame({"text": []}), "the DataFrame has no rows"),
        (lambda: [{"input_ids": [1, 2]}], "Set objective=tokenized"),
        (lambda: {"text": TEXTS}, "Pass columns as a DataFrame"),
        (lambda: [{"path": "a.txt", "wieght": 2}], "Did you mean data.train.0.weight"),
        (lambda: [{"file": "a.txt"}], "data.train.0.file: unknown key"),
        (lambda: {"path": ["a.txt", "b.txt"]}, "an entry's path is one corpus"),
        (lambda: pandas.Series(["a.txt", "b.txt"]), "holds file names"),
        (lambda: [("a.txt", 2), ("b.txt", 1)], "holds file names"),
        (lambda: pandas.DataFrame([["a", "b"]], columns=["x", "x"]), "two columns are named 'x'"),
        (lambda: [{"text": "a"}, {"text": "b", "f": len}], "row 2: the column 'f' holds a builtin"),
        (lambda: [{"text": "a"}, {"text": b"b"}], "row 2: the column 'text' holds bytes"),
        (lambda: pandas.DataFrame({"body": ["a", 5]}), "DataFrame, row 2: expected text in 'body'"),
        (lambda: [{"text": "a"}, {"text": "\ud800"}], "/list, row 2: the text holds"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing_behind(make, message, tokens, empty_cache):
    with pytest.raises(UserError, match=message):
        tokens(make())
    assert not list(empty_cache.glob("objects/.partial-*"))


def test_data_in_place_of_the_config_is_refused():
    with pytest.raises(UserError, match="A DataFrame is not a config"):
        pretrainer.train(pandas.DataFrame({"text": TEXTS}))


def test_an_object_in_place_of_a_section_or_an_override_is_refused():
    with pytest.raises(UserError, match=r"not a list\. Pass it as data\.train"):
        pretrainer.train({"data": TEXTS})
    with pytest.raises(UserError, match=r"Pass it as model\.path"):
        pretrainer.Config(model=object())
    with pytest.raises(UserError, match="a key=value string, not a dict"):
        pretrainer.train("demo", {"data.train": TEXTS})


def test_overrides_need_no_config_before_them(monkeypatch):
    monkeypatch.setattr("pretrainer.training.sweep.folds.train_all_folds", lambda config, _: config)
    config = pretrainer.finetune("classifier_cv", "data.folds=2", "data.train=a.tsv", "out=run")
    assert config.data.folds == 2
    assert load_config("out=run", data=False).out == "run"
    Path("lr=1.yaml").write_text("out: other")
    assert load_config("lr=1.yaml", data=False).out == "other"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pandas.DataFrame({"text": TEXTS}), "not a DataFrame. Pass one column"),
        (lambda: {"text": TEXTS}, "not a dict. Pass one column"),
        (lambda: dataset(), "not a Dataset. Pass one column"),
        (lambda: pandas.Series(["a", float("nan")]), "Text 2 is nan, not a string"),
        (lambda: None, "Text 1 is None"),
    ],
)
def test_embed_takes_only_strings(make, message):
    with pytest.raises(UserError, match=message):
        pretrainer.embed("model", make())


def test_a_tokenizer_is_trained_on_objects_as_on_files():
    pretrainer.train_tokenizer(text_file(TEXTS), "a", vocab_size=300)
    pretrainer.train_tokenizer(dataset(), "b", vocab_size=300)
    assert Path("a/tokenizer.json").read_bytes() == Path("b/tokenizer.json").read_bytes()


@pytest.mark.integration
def test_curate_takes_objects_and_keeps_their_columns():
    frame = pandas.DataFrame({"text": [*TEXTS, TEXTS[0]], "n": range(len(TEXTS) + 1)})
    file = write_jsonl("a.jsonl", frame.to_dict("records"))
    kept = []
    for number, train in enumerate([file, frame, datasets.Dataset.from_pandas(frame)]):
        pretrainer.curate({"data.train": train, "out": f"out{number}", "engine.workers": 1})
        kept.append(pyarrow.parquet.read_table(f"out{number}/kept").select(["text", "n"]))
    assert kept[0].to_pylist() == kept[1].to_pylist() == kept[2].to_pylist()
    assert 0 < len(kept[0]) <= len(TEXTS)


@pytest.mark.integration
def test_a_list_needs_neither_pandas_nor_datasets_nor_torch():
    program = (
        f"import sys, pretrainer; pretrainer.prepare({{'data.train': {stories(30)}}});"
        "assert not {'pandas', 'datasets', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
