"""Parquet and Arrow: JSON columns are decoded, and memory stays bounded."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrainer import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import arrow_sizes, limits
from pretrainer.data.readers.documents import DocumentReader
from pretrainer.data.readers.named_fields import ObjectReader

TURNS = [{"role": "user", "content": "Is the ferry in?"}, {"role": "assistant", "content": "No."}]
LONG = "the quick brown fox " * 2**14  # 320 KiB


def read_records(path, **keys):
    reader = ObjectReader(locate(Corpus(path=path, **keys), ""), "conversations")
    return [record for _, record in reader.read_records(())]


def documents(path):
    return DocumentReader(locate(Corpus(path=path), ""))


def write_arrow(table, path, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**22)
    monkeypatch.setattr(arrow_sizes, "MAX_BATCH_BYTES", 2**20)


def test_json_columns_equal_what_datasets_reads():
    import datasets

    rows = [
        {"messages": TURNS, "tools": [{"a": 1}], "meta": {"any": [1, "b"]}, "text": "one two"},
        {"messages": [], "tools": None, "meta": {"any": None}, "text": 3},
    ]
    anything = datasets.Json()
    kinds = {"messages": datasets.List(anything), "meta": {"any": anything}}
    features = datasets.Features(kinds | {"tools": anything, "text": anything})
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.to_parquet("a.parquet")
    write_arrow(dataset.data.table, "a.arrow")
    assert read_records("a.parquet") == read_records("a.arrow") == list(dataset) == rows
    assert json.loads(read_records("a.parquet", version=1)[0]["messages"][0]) == TURNS[0]
    texts = iter(documents("a.parquet"))
    assert next(texts) == "one two"
    with pytest.raises(UserError, match="row 2: expected text, not 3"):
        next(texts)


def test_a_map_is_read_as_a_mapping():
    column = pa.array([[("en", "cat"), ("de", "Katze")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"translation": column}), "a.parquet")
    assert read_records("a.parquet") == [{"translation": {"en": "cat", "de": "Katze"}}]


def repeated(count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([LONG]))


@pytest.mark.parametrize("form", ["dictionary", "typed dictionary", "prefixes", "arrow"])
def test_a_value_shared_by_many_rows_is_expanded_in_small_batches(form, small_limits):
    table, path = pa.table({"text": repeated(100)}), "a.parquet"
    if form == "arrow":
        write_arrow(table, path := "a.arrow")
    elif form == "prefixes":
        plain = table.cast(pa.schema({"text": pa.string()}))
        pq.write_table(plain, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
        del plain
    else:
        pq.write_table(table, path, store_schema=form != "dictionary", write_statistics=False)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for text in documents(path) if text == LONG]
    assert len(held) == 100 and max(held) < 20 * len(LONG)


def test_a_row_that_repeats_a_value_hugely_is_refused(small_limits):
    table = pa.table({"texts": pa.ListArray.from_arrays([0, 1, 100], repeated(100))})
    pq.write_table(table, "a.parquet", store_schema=False)
    write_arrow(table, "a.arrow")
    for path in ("a.parquet", "a.arrow"):
        with pytest.raises(UserError, match=f"{path}, row 2: a row has over 4 MiB"):
            read_records(path)


def test_compressed_columns_may_not_expand_hugely(small_limits):
    table = pa.table({"text": [LONG] * 20})
    pq.write_table(table, "a.parquet", compression="zstd", use_dictionary=False)
    write_arrow(table, "a.arrow", "zstd")
    for path in ("a.parquet", "a.arrow"):
        with pytest.raises(UserError, match=f"{path} unpacks to over 200 times"):
            read_records(path)
    write_arrow(table[:2], "b.arrow", "lz4")
    assert list(documents("b.arrow")) == [LONG] * 2
