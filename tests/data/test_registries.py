"""Every layout and every file format has an entry, and the code that the entry names exists."""

from typing import get_args

from pretrainer.data.config import Format, Layout
from pretrainer.data.io.formats import FORMATS
from pretrainer.data.schemas import SCHEMAS


def test_every_layout_has_a_schema_whose_functions_exist():
    assert SCHEMAS.keys() == set(get_args(Layout))
    for schema in SCHEMAS.values():
        assert callable(schema.load("reader")) and callable(schema.load("training_records"))
        if schema.is_media or schema.is_task:  # texts and chats share one way of preparing
            assert callable(schema.load("prepare"))


def test_every_format_has_a_parser():
    assert FORMATS.keys() == set(get_args(Format))
    for file_format in FORMATS.values():
        assert callable(file_format.parser().read_texts)
        assert hasattr(file_format.parser(), "read_records") == file_format.has_records
