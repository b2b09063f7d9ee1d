"""The input's own fields reach Parquet with their values, however they differ between batches."""

import datetime
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrainer.curation.fields import MAX_FIELDS, FieldTypes, convert_columns, to_columns

DAY = datetime.date(2024, 2, 29)


def stored(*batches):
    """Return the records after a round trip, with each batch in a shard of its own."""
    staged, total = [to_columns(batch) for batch in batches], FieldTypes()
    for columns in staged:
        types = FieldTypes()
        types.add_columns(columns)
        total.add_serialized(types.serialize())
    tables = [
        pa.table(convert_columns(columns, total.final(), len(batch)))
        for columns, batch in zip(staged, batches, strict=True)
    ]
    file = io.BytesIO()
    pq.write_table(pa.concat_tables(tables), file)
    return pq.read_table(file).to_pylist()


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1], [None, 1]),
        ([1, 0.5], [1.0, 0.5]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**64, 1], [str(2**64), "1"]),
        ([True, 2], ["true", "2"]),
        ([1, "one"], ["1", "one"]),
        ([DAY, None], [DAY, None]),
        ([DAY, "never"], ['"2024-02-29"', "never"]),
        ([[], ["a"]], [[], ["a"]]),
        ([["a"], "b"], ['["a"]', "b"]),
        ([{}, {}], ["{}", "{}"]),
        ([{"a": 1}, {"b": "字"}], [{"a": 1, "b": None}, {"a": None, "b": "字"}]),
        ([{"a": 1}, {"a": "x"}], ['{"a": 1}', '{"a": "x"}']),
        ([{"a": 2**60 + 1}, {"a": 0.5}], [f'{{"a": {2**60 + 1}}}', '{"a": 0.5}']),
        (["\ud800", "a"], ["\\ud800", "a"]),
    ],
)
def test_values_keep_a_common_type_or_become_text(values, expected, together):
    records = [{"field": value} for value in values]
    batches = [records] if together else [[record] for record in records]
    assert [row["field"] for row in stored(*batches)] == expected


def test_an_open_mapping_is_stored_as_json():
    counts = [{f"word{row}-{n}": n for n in range(100)} for row in range(5)]
    rows = stored([{"counts": entry} for entry in counts])
    assert [json.loads(row["counts"]) for row in rows] == counts


@pytest.mark.parametrize("batch_size", [100, 400])
def test_fields_beyond_the_limit_share_one_column(batch_size):
    records = [{f"field{n}": n} for n in range(400)]
    rows = stored(*(records[n : n + batch_size] for n in range(0, 400, batch_size)))
    assert len(rows[0]) == MAX_FIELDS + 1
    for row, record in zip(rows, records, strict=True):
        row |= json.loads(row.pop("other_fields") or "{}")
        assert {name: value for name, value in row.items() if value is not None} == record
