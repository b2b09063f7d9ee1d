"""A compressed pickle is found under any file name, and compressed text is left alone."""

import bz2
import gzip
import lzma
import pickle
import random

import pyarrow
import pytest

from pretrainer.pickles.sniff import HEAD_BYTES, PACKED_FORMATS, sniff

CODECS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def format_of(content):
    return sniff(content[:HEAD_BYTES], len(content))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("size", [10, 4 * HEAD_BYTES])
def test_a_compressed_pickle_is_never_taken_for_harmless(codec, size):
    payload = pickle.dumps({"weights": random.Random(0).randbytes(size).hex()})
    assert format_of(CODECS[codec](payload)) in PACKED_FORMATS


@pytest.mark.parametrize("codec", sorted(CODECS.keys() - {"lz4"}))
def test_compressed_text_is_not_refused(codec):
    assert format_of(CODECS[codec](b"Words in a row.\n" * 1000)) == "other"
