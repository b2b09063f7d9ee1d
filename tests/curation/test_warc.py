"""Reading and splitting WARC and WET files."""

import bz2
import gzip
import io
import zlib
from pathlib import Path

import brotli
import pytest
from fastwarc.warc import ArchiveIterator

from pretrainer.core.compression import zstd
from pretrainer.curation.sources import warc
from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.curation.sources.reading import find_sources, read_documents, split_source
from pretrainer.data.config import Corpus
from pretrainer.data.io import limits

from support import shared

PACKERS = {"plain": bytes, "gzip": gzip.compress, "zstd": zstd.compress}


def record(content, kind="response", content_type="application/http", extra=""):
    header = (
        f"WARC/1.1\r\nWARC-Type: {kind}\r\nWARC-Target-URI: <http://example.org/>\r\n{extra}"
        f"WARC-Date: 2024-01-02T03:04:05Z\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    return header.encode() + content + b"\r\n\r\n"


def response(body, headers="", content_type="text/html", status="200 OK", extra=""):
    start = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n{headers}\r\n"
    return record(start.encode() + body, extra=extra)


def pages(count):
    return [response(b"<title>T</title><p>Page %d" % number) for number in range(count)]


def read(content, part_bytes=2**30, name="a.warc"):
    Path(name).write_bytes(content)
    corpus = Corpus(path=name)
    parts = split_source(find_sources(corpus).files[0], corpus, part_bytes, Path("scratch"))
    assert sum(part.size for part in parts) == len(content)
    read.parts = len(parts)
    return [x for part in parts for x in read_documents(part, corpus, ExtractionKeys())]


def chunked(body):
    return b"3;x=y\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (body[:3], len(body) - 3, body[3:])


@pytest.mark.parametrize("packer", PACKERS)
def test_parts_give_the_whole_files_documents_at_fastwarcs_offsets(packer):
    records = [x for page in pages(20) for x in (record(b"GET /", "request"), page)]
    content = b"".join(map(PACKERS[packer], records))
    whole = read(content)
    reference = ArchiveIterator(io.BytesIO(content), parse_http=False)
    offsets = [x.stream_pos for x in reference][1::2]
    assert [(x.id, x.text) for x in whole] == [
        (f"a.warc:{offset}", f"Page {number}") for number, offset in enumerate(offsets)
    ]
    assert whole[0].fields["url"] == "http://example.org/" and whole[0].fields["title"] == "T"
    for part_bytes in (1, 1000):
        assert read(content, part_bytes) == whole and read.parts > 3


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress, bz2.compress])
def test_records_may_be_compressed_together_or_in_arbitrary_blocks(pack):
    plain = b"".join(pages(9))
    blocks = b"".join(pack(plain[start : start + 333]) for start in range(0, len(plain), 333))
    for content in (pack(plain), blocks):
        documents = read(content, 100, "crawl")
        assert [x.text for x in documents] == [f"Page {number}" for number in range(9)]
        assert len({x.id for x in documents}) == 9


def test_a_zstd_dictionary_is_used():
    dictionary = zstd.train_dict(pages(200), 1000)
    packed = zstd.compress(dictionary.dict_content)
    content = b"\x5d\x2a\x4d\x18" + len(packed).to_bytes(4, "little") + packed
    content += b"".join(zstd.compress(page, zstd_dict=dictionary) for page in pages(3))
    assert [x.text for x in read(content, 1)] == ["Page 0", "Page 1", "Page 2"]


@pytest.mark.parametrize("packer", PACKERS)
def test_a_file_that_is_cut_anywhere_says_so(packer):
    first, second = map(PACKERS[packer], pages(2))
    for length in range(1, len(second) - 4, 7):
        documents = read(first + second[:length])
        assert documents[0].text == "Page 0" and documents[0].rule is None
        assert documents[-1].rule == "broken_record", length
        assert len({x.id for x in documents}) == len(documents)


@pytest.mark.parametrize("damage", ["flip", "junk", "short", "long"])
@pytest.mark.parametrize("part_bytes", [1, 2**20])
def test_reading_carries_on_after_damage(damage, part_bytes):
    before, middle, after = pages(3)
    if damage in ("short", "long"):
        wrong = b"Length: 6" if damage == "short" else b"Length: 9"
        content = (
            before + middle.replace(b"Length: 6", wrong).replace(b"Page 1", b"Page 111") + after
        )
    else:
        packed = bytearray(gzip.compress(middle))
        packed[-6] ^= 1  # only the checksum shows this
        content = gzip.compress(before) + (packed if damage == "flip" else b"junk")
        content += gzip.compress(after)
    assert [(x.text, x.rule) for x in read(content, part_bytes)] == [
        ("Page 0", None),
        ("", "broken_record"),
        ("Page 2", None),
    ]


def test_transfer_and_content_encodings_are_undone():
    page = "<html><p>臺灣的天氣很好".encode("big5")
    both = "Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n"
    bodies = [(chunked(gzip.compress(page)), both), (page, both)]
    for name, body in [
        ("br", brotli.compress(page)),
        ("zstd", zstd.compress(page)),
        ("deflate", zlib.compress(page)),
        ("deflate", zlib.compress(page)[2:-4]),
        ("utf-8", page),
    ]:
        bodies.append((body, f"content-encoding: {name}\r\n"))
    content = b"".join(response(*x, content_type='text/html; charset="Big5"') for x in bodies)
    assert [x.text for x in read(content)] == ["臺灣的天氣很好"] * len(bodies)


def test_each_record_without_text_has_its_rule(monkeypatch):
    monkeypatch.setattr(warc, "MAX_PAGE_BYTES", 2**20)
    cases = [
        (response(b"<p>Gone", status="404 Not Found"), "http_status"),
        (response(b"x", content_type="image/png"), "not_text"),
        (response(b"<script>f()</script>"), "empty"),
        (response(b"<p>The start", extra="WARC-Truncated: length\r\n"), "truncated"),
        (response(gzip.compress(b"<p>x" * 99)[:-9], "Content-Encoding: gzip\r\n"), "broken_record"),
        (response(b"9\r\n<p>x", "Transfer-Encoding: chunked\r\n"), "broken_record"),
        (response(gzip.compress(bytes(2**21)), "Content-Encoding: gzip\r\n"), "too_large"),
        (response(b"%PDF-1.4 x", content_type="application/pdf"), "broken_record"),
        (record(b"no response"), "broken_record"),
        (record(b"", "revisit"), "not_text"),
        (record(b"<p>Saved", "resource", "text/html"), None),
        (record("Line\r\n第二\n".encode(), "conversion", "text/plain"), None),
    ]
    documents = read(b"".join(content for content, _ in cases))
    assert [x.rule for x in documents] == [rule for _, rule in cases]
    assert [x.text for x in documents[-2:]] == ["Saved", "Line\n第二"]


def test_a_wrong_length_in_one_compressed_stream_costs_only_its_record():
    before, middle, after = pages(3)
    documents = read(gzip.compress(before + middle.replace(b"Page", b"A long page") + after))
    assert [x.rule for x in documents] == [None, "broken_record", None]


def test_a_missing_length_in_one_compressed_stream_costs_only_its_record():
    before, middle, after = pages(3)
    documents = read(gzip.compress(before + middle.replace(b"Content-Length", b"Size") + after))
    assert [x.rule for x in documents] == [None, "broken_record", None]


def test_interim_responses_and_bare_line_feeds_are_read():
    interim = record(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n<html>One")
    bare = record(b"HTTP/1.0 200 OK\nContent-Type: text/html\n\nTwo").replace(b"\r", b"")
    assert [x.text for x in read(b"\xef\xbb\xbf" + interim + bare)] == ["One", "Two"]


@pytest.mark.parametrize("bomb", [record(bytes(2**20)), b"\n" * 2**20], ids=["record", "blank"])
def test_a_file_that_expands_too_far_is_refused(bomb, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**16)
    last = read(gzip.compress(pages(1)[0]) + gzip.compress(bomb))[-1]
    assert last.rule == "broken_file" and "times its size" in last.detail


def test_common_crawls_page_agrees_with_its_wet_text():
    (page,) = read(shared("fixtures/web/whirlwind.warc.gz").read_bytes())
    (wet,) = read(shared("fixtures/web/whirlwind.warc.wet.gz").read_bytes(), name="a.wet.gz")
    assert page.fields["url"] == wet.fields["url"] == "https://an.wikipedia.org/wiki/Escopete"
    sentence = "d'estilo romanico, d'o sieglo XIII"
    assert sentence in page.text and sentence in wet.text
    assert "Menú principal" in wet.text and "Menú principal" not in page.text


@pytest.mark.integration
def test_a_warc_on_an_object_store_is_split_and_read_in_place(s3):
    s3.pipe_file("bucket/c/a.warc.gz", b"".join(map(gzip.compress, pages(4))))
    s3.pipe_file("bucket/c/.gitignore", b"*.py")
    s3.pipe_file("bucket/c/b.py", b"x")
    corpus = Corpus(path="s3://bucket/c")
    (file,) = find_sources(corpus).files
    parts = split_source(file, corpus, 1, Path("scratch"))
    texts = [[x.text for x in read_documents(part, corpus, ExtractionKeys())] for part in parts]
    assert file.is_remote and texts == [[f"Page {number}"] for number in range(4)]
