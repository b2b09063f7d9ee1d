"""Documents on S3 are listed without a request per file, and read where they lie."""

import gzip
import hashlib
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from pretrainer.core import retries, storage
from pretrainer.core.errors import Outage
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.download import cached_copy
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import remote_stream
from pretrainer.data.io.formats import FileChanged
from pretrainer.data.parts.records import document_reader
from pretrainer.data.parts.split import FilePart, split_file
from pretrainer.data.readers.documents import DocumentReader

pytestmark = pytest.mark.integration
TEXTS = [f"Document number {n}" for n in range(100)]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def find(path, **keys):
    return locate(Corpus(path=path, **keys), "data.train")


def test_a_start_needs_only_the_listing(s3, empty_cache, monkeypatch):
    names = ["a #1?.jsonl", "b[2] 100%.jsonl", *(f"c{n}.jsonl" for n in range(4))]
    for name in names:
        s3.call_s3("put_object", Bucket="bucket", Key=f"data/{name}", Body=JSONL)
    calls, call = [], type(s3)._call_s3

    async def counted(self, method, *args, **options):
        calls.append(options.get("Key", ""))
        return await call(self, method, *args, **options)

    monkeypatch.setattr(type(s3), "_call_s3", counted)
    files = find("s3://bucket/data")
    assert files.digest == find("s3://bucket/data/*.jsonl").digest
    assert files.size == len(names) * len(JSONL)
    assert not [key for key in calls if key.endswith(tuple(names))]
    assert [file.name for file in files.files] == [f"s3://bucket/data/{x}" for x in names]
    assert list(DocumentReader(pickle.loads(pickle.dumps(files)))) == TEXTS * len(names)
    files.require_unchanged()
    with files.files[1].local_copy() as copy:
        assert copy.read_bytes() == JSONL
    assert not copy.exists() and not list(empty_cache.glob("downloads/*"))
    assert cached_copy(files.files[0]).path.read_bytes() == JSONL
    released = find("s3://bucket/data/c0.jsonl", version=1)
    assert released.file_digests() == [hashlib.sha256(JSONL).hexdigest()]


def test_parts_are_read_by_ranges_and_a_change_is_noticed(s3, monkeypatch):
    monkeypatch.setattr(remote_stream, "BLOCK_BYTES", 1000)
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), sink, row_group_size=20)
    contents = {"a.jsonl": JSONL, "b.jsonl.gz": gzip.compress(JSONL), "c.parquet": sink.getvalue()}
    for name, content in contents.items():
        s3.pipe_file(f"bucket/data/{name}", bytes(content))
    files, scratch = find("s3://bucket/data"), storage.locate("s3://bucket/scratch")
    for file in files.files:
        parts = pickle.loads(pickle.dumps(split_file(file, files.corpus, 1500, scratch)))
        assert len(parts) > 1 and split_file(file, files.corpus, 1500, scratch) == parts
        assert [text for part in parts for text in document_reader(part, files.corpus)] == TEXTS
    s3.pipe_file("bucket/data/a.jsonl", JSONL.upper())
    assert find("s3://bucket/data").digest != files.digest
    with pytest.raises(FileChanged):
        list(document_reader(FilePart(files.files[0], len(JSONL)), files.corpus))

    def unreachable(*args, **options):
        raise ConnectionError("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
        patch.setattr(file.path.fs, "cat_file", unreachable)
        with pytest.raises(Outage):  # which must not pass for a broken file
            list(document_reader(parts[0], files.corpus))
