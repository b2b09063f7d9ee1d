"""Input over a limit is refused with its location, before it is loaded into memory."""

import gzip
import json
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pretrainer import UserError
from pretrainer.core.errors import BadRecord
from pretrainer.core.files import read_json
from pretrainer.core.overrides import parse_override, read_yaml
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import decompress, limits
from pretrainer.data.preprocess import prepare, tokenize
from pretrainer.data.preprocess.assign_splits import open_reader
from pretrainer.data.preprocess.sentence_split import split_sentences
from pretrainer.media import audio, images
from pretrainer.tokenization.processor import Processor

from support import refused

LONG = 4_000_000


def read(name, layout="documents", **keys):
    return list(open_reader(locate(Corpus(path=name, **keys), "data", layout), layout))


@pytest.mark.parametrize(
    ("name", "before", "unit", "keys", "expected"),
    [
        ("a.txt", "one\n", "a", {}, "line 2: the line has over 10,000 characters"),
        ("a.txt", "one\n\n", "a\n", {}, "line 3: the document has over .*data.documents=line"),
        ("a.txt", "", "a\n", {"documents": "file"}, "the document has over"),
        ("a.jsonl", '"one"\n"', "a", {}, "line 2: the line has over"),
        ("a.json", '[\n"one", "', "a", {}, "line 2: the value has over"),
        ("a.csv", 'id,text\n1,"', "a\n", {}, "line 2: unbalanced quotes"),
    ],
)
def test_a_long_record_is_refused_before_being_loaded(
    name, before, unit, keys, expected, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_CHARS", 10_000)
    monkeypatch.setattr(decompress, "BLOCK_BYTES", 4096)
    Path("short.txt").write_text("a")
    read("short.txt")  # so that the first imports are not measured
    Path(name).write_text(before + unit * LONG)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}.*{expected}"):
            read(name, **keys)
        assert tracemalloc.get_traced_memory()[1] < LONG / 4
    finally:
        tracemalloc.stop()


def test_a_json_list_on_one_line_may_be_longer_than_a_record(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARS", 100)
    monkeypatch.setattr(decompress, "BLOCK_BYTES", 16)
    Path("a.json").write_text(json.dumps(texts := ["a" * 90] * 50))
    assert read("a.json") == texts


@pytest.mark.parametrize("layout", ["classes", "conversations"])
def test_records_that_cannot_be_chunked_have_a_lower_limit(layout, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ITEM_CHARS", 50)
    rows = [{"question": "a" * size, "answer": "b", "label": 1} for size in (49, 51)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=r"a.jsonl, line 2: the record has over 50 characters"):
        read("a.jsonl", layout)
    assert len(read("a.jsonl", layout, on_error="skip")) == 1


def test_decompression_bombs_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    Path("a.txt.gz").write_bytes(gzip.compress(b"a\n" * LONG))
    with pytest.raises(UserError, match=r"a.txt.gz unpacks to over 200 times its size"):
        read("a.txt.gz")
    table = pyarrow.table({"text": ["a", "a" * LONG], "other": ["b", "c"]})
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=1)
    with pytest.raises(UserError, match=r"a.parquet, from row 2: a row has over 1 MiB"):
        read("a.parquet")
    assert read("a.parquet", text_field="other") == ["b", "c"]


@pytest.mark.parametrize("layout", ["documents", "labelled", "conversations", "spans", "images"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deeply_nested_records_are_refused_without_a_crash(name, layout):
    for depth in (*range(900, 1000, 3), 100_000):
        deep = "[" * depth + "]" * depth
        fields = ("text", "label", "messages", "question", "image")
        record = "{" + ", ".join(f'"{x}": {deep}' for x in fields) + "}"
        Path(name).write_text(f"[{record}]" if name == "a.json" else record)
        with pytest.raises(UserError, match=f"{name}, line 1") as caught:
            read(name, layout)
    assert "nested too deeply" in str(caught.value)


BILLION_LAUGHS = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(20))
ALIAS_CHAIN = "k0: &k0 []\n" + "".join(f"k{n}: &k{n} [*k{n - 1}]\n" for n in range(1, 200))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("k0: &k0 ha\n" + BILLION_LAUGHS, "line 7: the aliases stand for over"),
        ("data: &a {train: *a}\n", "line 1: this is nested over 100"),
        ("out: " + "[" * 200, "line 1: this is nested over 100"),
        (ALIAS_CHAIN, "nested over"),
        ("a." * 500 + "b: c", "nested over 100"),
    ],
    ids=["aliases", "a circle", "brackets", "a chain of aliases", "dots"],
)
def test_a_config_that_expands_or_nests_too_much_is_refused(text, expected):
    Path("a.yaml").write_text(text)
    assert expected in refused("prepare", "a.yaml")


def test_aliases_within_the_limit_work():
    Path("a.yaml").write_text("a: &x {b: [c]}\nd: {<<: *x, e: f}\n")
    assert read_yaml(Path("a.yaml")) == {"a": {"b": ["c"]}, "d": {"b": ["c"], "e": "f"}}
    with pytest.raises(UserError, match=r"data\.train: cannot read"):
        parse_override("data.train=[&a [*a]]")


def test_settings_files_that_are_too_deep_or_too_large_are_refused():
    for depth in (100, 100_000):
        Path("a.json").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
        with pytest.raises(UserError, match=r"a.json is nested over 100 levels"):
            read_json(Path("a.json"))
    with open("a.yaml", "wb") as file:
        file.truncate(2**24 + 1)
    assert "a.yaml is over 16 MiB" in refused("prepare", "a.yaml")


def test_media_are_refused_by_their_headers():
    data = bytearray(images.encode_png(np.zeros((1, 1, 3), np.uint8)))
    data[16:24] = struct.pack(">II", 9000, 9000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadRecord, match="over 80,000,000 pixels"):
        images.decode(bytes(data))
    with pytest.raises(BadRecord, match="samples a second"):
        audio.decode(audio.encode_wav([0.0] * 10, 10**8), 60)


def test_audio_in_blocks_equals_audio_read_whole(monkeypatch):
    from pretrainer.media.config import AudioFeatureConfig

    data = audio.encode_wav(np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2)), 16000)
    whole = audio.log_mel_features(*audio.decode(data, 60), AudioFeatureConfig())
    monkeypatch.setattr(audio, "BLOCK", 999)
    np.testing.assert_array_equal(
        audio.log_mel_features(*audio.decode(data, 60), AudioFeatureConfig()), whole
    )


def test_a_text_without_a_break_is_encoded_in_chunks_and_kept_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenize, "MAX_CHUNK_CHARS", 10_000)
    monkeypatch.setattr(tokenize, "BATCH_CHARS", 10_000)
    sizes, encode = [], tokenizer.encode_batch
    monkeypatch.setattr(tokenizer, "encode_batch", lambda x: sizes.extend(map(len, x)) or encode(x))
    Path("a.txt").write_text(text := "ACGT" * 15_000)
    prepared = prepare.prepare_corpus(locate(Corpus(path="a.txt"), "data"), Processor(tokenizer))
    assert max(sizes) == 10_000
    assert tokenizer.decode(prepared.main.texts[0].tolist()) == text


def test_a_long_row_of_dots_ends_one_sentence():
    assert list(split_sentences(f"Wait{'.' * 10**6}x{'.' * 20} Then go."))[1:] == ["Then go."]
