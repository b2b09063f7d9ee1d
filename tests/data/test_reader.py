"""Reading documents from every file format, compression and text encoding."""

import bz2
import csv
import gzip
import io
import json
import lzma
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pretrainer import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.io import decompress
from pretrainer.data.readers.documents import DocumentReader

from support import shared, stories, succeed

TEXTS = ["First, plain.", 'She said "no"; twice.\nThen\tleft.', "夜市十點以後最熱鬧。", "NA", "007"]
CHINESE = [
    "清晨的渡船離開碼頭，霧還沒有散，對岸的山只看得見一條線。",
    "他們在市場買了青菜、豆腐和兩條魚，然後沿著河走回家。",
]


def reader(path, content=None, **keys):
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return DocumentReader(locate(Corpus.parse({"path": path, **keys}), "data.train"))


def read(path, content=None, **keys):
    return list(reader(path, content, **keys))


def table(delimiter=",", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, **options)
    writer.writerows([("id", "text"), *enumerate(TEXTS)])
    return text.getvalue()


def parquet(**columns):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "\n".join(map(json.dumps, RECORDS))
FILES = {
    "a.txt": "\n\n".join(TEXTS),
    "a.jsonl": JSONL,
    "no-suffix": JSONL,
    "lines.json": JSONL,
    "list.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "a.csv": table(),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";"),
    "excel.csv": "\ufeffsep=;\r\n" + table(";") + ";\r\n",
    "capitals.CSV": table().replace("id,text", "ID, Text "),
    "a.tsv": table("\t"),
    "spaces.tsv": table("\t") + "  \n",
    "a.parquet": parquet(id=range(len(TEXTS)), text=TEXTS),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": zstd(JSONL.encode()),
    "frames.jsonl.zst": zstd(JSONL.encode()[:50]) + zstd(JSONL.encode()[50:]),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "gzip-in-disguise.jsonl": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("block", [7, decompress.BLOCK_BYTES])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, block, monkeypatch):
    monkeypatch.setattr(decompress, "BLOCK_BYTES", block)
    assert read(name, FILES[name]) == TEXTS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", [0, 1, 3])
def test_no_text_vanishes_at_the_edges(end, last, monkeypatch):
    monkeypatch.setattr(decompress, "BLOCK_BYTES", 5)
    lines = [f"marker {number}" for number in range(9)]
    assert read("a.txt", end + end.join(lines) + end * last) == lines
    blocks = f"a{end}b{end} \t{end}{end}c{end * last}"
    assert read("b.txt", blocks) == ["a\nb", "c"]
    assert read("b.txt", documents="line") == ["a", "b", "c"]
    assert read("b.txt", documents="file") == ["a\nb\n \t\n\nc"]


def test_only_line_ends_split_lines():
    assert read("a.txt", "a\u2028b\x0cc\x85d\ne") == ["a\u2028b\x0cc\x85d", "e"]


@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "big5", "cp950", "gb18030"],
)
def test_encodings_are_recognised(encoding):
    assert read("a.txt", "\r\n".join(CHINESE).encode(encoding)) == CHINESE


@pytest.mark.parametrize("encoding", ["cp950", "big5hkscs", "gb18030", "utf-16"])
def test_real_chinese_is_recognised(encoding):
    whole = shared("data/zh-tw/valid.txt").read_text(encoding="utf-8")
    content = whole.encode("cp950", "ignore").decode("cp950").encode(encoding, "ignore")
    documents = read("a.txt", content)
    assert len(documents) == 30
    assert documents == read("b.txt", content.decode(encoding)) or encoding == "big5hkscs"


def test_an_encoding_is_recognised_after_a_long_stretch_of_ascii():
    lines = ["plain"] * 300_000 + CHINESE
    assert read("a.txt", "\n".join(lines).encode("gb18030")) == lines


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ok\nThe café’s “crème” is naïve.", "cp1252"),
        ("\n".join(x.replace(" the ", " it’s ") for x in stories(300)).replace("á", "a"), "cp1252"),
        ("ok\n오늘은 날씨가 좋아서 친구들과 함께 공원에 가서 점심을 먹었습니다.", "euc_kr"),
        ("ok\n今日は天気が良いので、友達と一緒に公園へ行ってお昼を食べました。", "shift_jis"),
    ],
    ids=["accents", "only apostrophes", "Korean", "Japanese"],
)
def test_a_legacy_encoding_is_recognised(text, encoding):
    assert read("a.txt", text.encode(encoding)) == text.split("\n")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ok\n你好", "big5"),
        ("ok\nСегодня хорошая погода, и мы пошли гулять по набережной до вечера.", "cp1251"),
        ("Sinoć smo se kasno vratili kući, a djeca su već čekala večeru.", "cp1250"),
        ("Tegnap késő este értünk haza, és a gyerekek már az első szobában ültek.", "cp1250"),
        ("Dün akşam eve geç geldik ve çocuklar bizi kapının dışında bekliyordu.", "cp1254"),
    ],
)
def test_an_ambiguous_encoding_is_refused_and_can_be_named(text, encoding):
    with pytest.raises(UserError, match=r"a.txt .*ambiguous.*data.encoding"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", encoding=encoding) == text.split("\n")


def test_joined_files_lose_every_byte_order_mark():
    assert read("a.jsonl", '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n') == ["a", "b"]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(("line", "encoding"), [(b"plain", "utf-8"), ("café".encode(), "auto")])
def test_a_bad_byte_is_named_by_its_line(line, encoding, end, monkeypatch):
    monkeypatch.setattr(decompress, "BLOCK_BYTES", 1000)
    content = end.join([line] * 899 + [b"bad \xff byte"] + [line] * 100)
    with pytest.raises(UserError, match=r"a.txt, line 900: byte 0xff"):
        read("a.txt", content, encoding=encoding)
    lenient = reader("a.txt", on_error="skip", encoding="utf-8")
    assert len(list(lenient)) == 999
    assert lenient.skips.first_skipped == {"undecodable": "a.txt, line 900"}


GOOD = '{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "line", "reason"),
    [
        ("a.jsonl", GOOD + '{"text": "cut\n' + GOOD, 2, "broken JSON"),
        ("a.jsonl", GOOD + "[" * 100_000 + "\n" + GOOD, 2, "broken JSON"),
        ("a.jsonl", GOOD + '\n{"txt": "b"}\n' + GOOD, 3, "no text field"),
        ("a.jsonl", GOOD + '{"text": 5}\n' + GOOD, 2, "not text"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}\n' + GOOD, 2, "undecodable"),
        ("a.tsv", "id\ttext\n1\ta\n\n2\n3\ta\n", 4, "wrong number of columns"),
        ("a.csv", "id,text\n1,a\n2,one, two\n3,a\n", 3, "wrong number of columns"),
        ("a.csv", 'id,text\n1,a\n2,"x" y\n3,a\n', 3, "unbalanced quotes"),
    ],
)
def test_a_broken_record_is_refused_or_counted(name, content, line, reason):
    with pytest.raises(UserError, match=rf"{name}, line {line}: .*data.on_error=skip"):
        read(name, content)
    lenient = reader(name, on_error="skip")
    assert list(lenient) == ["a", "a"]
    assert lenient.skips.skipped == {reason: 1}


def test_rows_without_text_are_counted():
    rows = reader("a.csv", "My export\n\nid,text\n1,a\n2,\n\nid,text\n3,  \n4,b\n")
    assert list(rows) == ["a", "b"]
    assert rows.skips.skipped == {"above the header": 1, "empty": 2, "repeated header": 1}
    assert read("a.parquet", parquet(text=["a", None, ""])) == ["a"]


def test_a_table_without_a_header_needs_its_columns_declared():
    with pytest.raises(UserError, match=r"a.tsv, line 1: .*data.columns"):
        read("a.tsv", "1\tfirst\n0\ttext\n")
    assert read("a.tsv", columns=["label", "text"]) == ["first", "text"]


def test_quotes_in_a_tsv_are_text_unless_a_writer_added_them():
    assert read("a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"open\n') == ['"Go," he said', '"open']
    with pytest.raises(UserError, match=r"line 2: it is ambiguous.*data.quoting"):
        read("b.tsv", 'id\ttext\n1\t"a, b"\n')
    assert read("b.tsv", quoting=True) == ["a, b"]
    assert read("b.tsv", quoting=False) == ['"a, b"']


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(
    st.lists(st.text('ab ,;\t"\n', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back_or_refused_as_ambiguous(texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    try:
        assert read("a.csv", content.getvalue()) == texts
    except UserError as error:
        assert delimiter == "\t" and "ambiguous" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"id": "1", "story": "a"}', "data.text_field"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: not JSON"),
        ("a.json", '[{"text": "a"},\n', "line 2: not JSON"),
        ("a.jsonl", json.dumps(RECORDS, indent=1), "data.format=json"),
        ("a.txt", JSONL, "data.format=jsonl"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "If it is text"),
        ("a.docx", b"PK\x03\x04rest", "Office"),
        ("a.xlsx", b"PK\x03\x04rest", "save it again"),
        ("a.txt.gz", gzip.compress(JSONL.encode())[:-20], "cut short"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-20], "cut short"),
        ("a.parquet", FILES["a.parquet"][:-20], "cut short"),
        ("a.parquet", parquet(text=[1]), "not text"),
    ],
)
def test_an_unreadable_file_is_named_with_the_fix(name, content, expected):
    with pytest.raises(UserError, match=f"{name}.*{expected}"):
        read(name, content)


def test_folders_and_globs_are_read_in_name_order(tmp_path):
    for name in ("d/b.txt", "d/a.txt", "d/x/c.txt", "d/README.md", "d/.hidden.txt", "d/p.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read("d") == read("d/**/*.txt") == ["d/a.txt", "d/b.txt", "d/x/c.txt"]
    assert locate(Corpus(path="d"), "data.train").ignored == ["d/README.md", "d/p.png"]
    assert read("odd[1].txt", "a name, not a pattern") == ["a name, not a pattern"]


@pytest.mark.integration
def test_a_url_is_fetched_and_a_change_is_noticed(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl.gz"
        (tmp_path / "a.jsonl.gz").write_bytes(FILES["a.jsonl.gz"])
        assert read(url) == TEXTS
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(GOOD.encode()))
        assert read(url) == ["a"]
        with pytest.raises(UserError, match="404"):
            read(url + "x")
        server.shutdown()


def test_a_hub_dataset_is_read_with_a_config_and_a_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "owner" / "name"  # `datasets` takes a folder of this name as the Hub's
    repository.mkdir(parents=True)
    (repository / "t.parquet").write_bytes(FILES["a.parquet"])
    (repository / "v.parquet").write_bytes(parquet(id=[0], text=["held out"]))
    files = "[{split: train, path: t.parquet}, {split: validation, path: v.parquet}]"
    (repository / "README.md").write_text(
        f"---\nconfigs:\n- config_name: small\n  data_files: {files}\n---\n"
    )
    assert read("hf://owner/name:small") == TEXTS
    assert read("hf://datasets/owner/name", split="validation") == ["held out"]
    with pytest.raises(UserError, match=r"hf://owner/name:large.*not found"):
        read("hf://owner/name:large")
    (plain := tmp_path / "owner" / "plain").mkdir()
    (plain / "train.parquet").write_bytes(parquet(text=[f"line {n}" for n in range(200)]))
    both = succeed("prepare", "data.train=[hf://owner/name:small, hf://owner/plain]")
    assert [part["records"] for part in both["valid"]] == [1]
    assert [part["held_out_tokens"] > 0 for part in both["train"]] == [False, True]


def test_a_range_of_records_is_read():
    assert read("a.txt", b"a\nb\nc\nd\n", skip_records=1, max_records=2) == ["b", "c"]


def test_a_named_encoding_does_not_garble_the_utf8_files_beside_it(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "a.txt").write_text("café", encoding="cp1252")
    (tmp_path / "d" / "b.txt").write_text("café", encoding="utf-8")
    assert read("d", encoding="cp1252") == ["café", "café"]
    assert read("c.txt", "联通".encode("gbk"), encoding="gbk") == ["联通"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,text,,\n1,spilt, into, spare columns\n", "line 2: 4 columns"),
        ("a.csv", 'id,article\n1,"Intro\nContent\nmore"\n', "line 1: no text column"),
        ("a.json", GOOD + '{"txt": "b", "tags": []}', "line 2: the record has no field"),
        ("a.json", '{"content": "title", "data": [{"text": "a"}]}', "ambiguous"),
        ("part-0", GOOD + "{oops\n", "line 2: not JSON"),
        ("a.json.txt", FILES["list.json"], "data.format=json,"),
    ],
)
def test_near_misses_are_refused_rather_than_misread(name, content, expected):
    with pytest.raises(UserError, match=expected):
        read(name, content)


def test_declared_columns_do_not_turn_a_header_into_text():
    assert read("a.csv", "Label,Text\n1,a\n", columns=["label", "text"]) == ["a"]
