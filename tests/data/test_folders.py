"""Which files of a folder are read, and how they are split into documents."""

import bz2
import json
import lzma
import shutil
from pathlib import Path

import fsspec
import pytest

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.discovery.splits import group_by_split
from pretrainer.data.io.decompress import zstd
from pretrainer.data.readers.documents import DocumentReader

from support import command, refused, stories, succeed, train, write_jsonl


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(path, **keys):
    return list(
        DocumentReader(locate(Corpus.parse({"path": path, "split": "train"} | keys), "data.train"))
    )


def record(text):
    return json.dumps({"text": text}) + "\n"


@pytest.fixture(params=["folder", "glob", "store", "glob on a store"])
def named(request, tmp_path):
    """Return each way to name the files of the folder `c`."""

    def name():
        root = "c"
        if "store" in request.param:
            fsspec.filesystem("memory").put("c", f"/{tmp_path.name}", recursive=True)
            root = f"memory://{tmp_path.name}"
        return f"{root}/**/*.*" if "glob" in request.param else root

    return name


def test_temporary_files_and_run_outputs_are_not_read_as_data(named):
    write(
        {
            "c/part-0.jsonl": record("table"),
            "c/_temporary/0/part-0.jsonl": record("unfinished"),
            "c/_posts/a.md": "page",
            "c/~$notes.txt": "lock",
            "c/news/b.txt": "news",
            **{f"c/news/{x}": "{}" for x in ("run.json", "config.yaml", "metrics.jsonl")},
            "c/news/checkpoints/step-1/state.json": "{}",
            **{f"c/tok/{x}": "{}" for x in ("tokenizer.json", "tokenizer_config.json")},
        }
    )
    assert sorted(read(named())) == ["news", "page", "table"]


def test_only_the_requested_split_is_read(named):
    write({f"c/{name}.jsonl": record(name) for name in ("train", "validation", "test", "more")})
    path = named()
    assert read(path) == ["more", "train"]
    assert read(path, split="validation") == ["validation"]
    assert len(read(path, split="all")) == 4


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", "train validation test"),
        (
            "c4-train.00000-of-01024.json.gz c4-validation.00000-of-00008.json.gz",
            "train validation",
        ),
        ("data/train_sft-000.parquet data/test_sft-000.parquet", "train test"),
        ("train-clean-100/1.flac dev-other/2.flac", "train validation"),
        ("train/a-test.txt test/a-train.txt", "train test"),
        ("books.txt test.txt", "- test"),
        ("the-train-robbery.txt a-test-pilot.txt other.txt", "train - -"),
        ("docs/dev/setup.md src/test_app.py src/train.py test.md", "- - - -"),
        ("cats/test.jpg cats/1.jpg", "- -"),
    ],
)
def test_split_names_are_distinguished_from_words_in_titles(paths, expected):
    splits = {
        path: name for name, members in group_by_split(paths.split()).items() for path in members
    }
    assert [splits[path] or "-" for path in paths.split()] == expected.split()


def test_a_folders_validation_split_is_used_and_ignored_files_are_reported():
    Path("c").mkdir()
    for seed, name in enumerate(("train", "dev", "test")):
        write_jsonl(f"c/{name}.jsonl", [{"text": f"{name} {x}"} for x in stories(20 + seed, seed)])
    write({"c/logo.png": "x", "c/a.docx": "x", "c/b.docx": "x"})
    result = command("prepare", "data.train=c", "tokenizer.vocab_size=300", "--json")
    (trained,), (valid,) = (json.loads(result.out)[part] for part in ("train", "valid"))
    assert (trained["records"], trained["held_out_tokens"], valid["records"]) == (20, 0, 21)
    assert trained["ignored_by_extension"] == {".docx": 2, ".png": 1}
    assert "read 1 file: 1 .jsonl" in result.err and "not trained on: 1 test file" in result.err
    Path("c/train.jsonl").unlink()
    assert "split: all" in refused("prepare", "data.train=c")


def test_a_save_to_disk_folder_gives_the_same_rows_as_datasets():
    datasets = pytest.importorskip("datasets")
    parts = {
        x: datasets.Dataset.from_dict({"text": [f"{x} a", f"{x} b"]}) for x in ("train", "test")
    }
    datasets.DatasetDict(parts).save_to_disk("c")
    datasets.load_from_disk("c/train").map(lambda row: {"text": row["text"].upper()})
    assert len(list(Path("c/train").glob("*.arrow"))) == 2
    assert read("c") == read("c/train") == list(datasets.load_from_disk("c/train")["text"])


def test_a_delta_table_with_a_history_is_refused():
    write({"c/a.jsonl": record("a"), "c/_delta_log/0.json": "{}"})
    assert read("c") == ["a"]
    write({"c/_delta_log/1.json": "{}"})
    with pytest.raises(UserError, match="Delta table"):
        read("c")


@pytest.mark.integration
def test_a_run_and_its_cache_may_lie_in_its_corpus(corpus, monkeypatch):
    Path("c").mkdir()
    shutil.copy(corpus, "c")
    monkeypatch.setenv("PRETRAINER_CACHE", "c/cache")
    train("c", "c", "train.steps=4", "train.stop_at=2", "model.embedding_norm=true")
    assert train("c", "c", "train.steps=4", "model.embedding_norm=true")["resumed_from"] == 2
    assert read("c") == read("c/**/*.*") == read(str(corpus))


def test_exclude_takes_the_patterns_of_gitignore():
    write({f"c/{x}": x for x in ("a.txt", "b.md", "drafts/c.txt", "news/old/d.txt", "old/e.txt")})
    assert read("c", exclude=["drafts", "*.md", "news/old"]) == ["a.txt", "old/e.txt"]
    assert read("c", exclude=["c/a.txt", "old", "./drafts/"]) == ["b.md"]
    with pytest.raises(UserError, match=r"data\.exclude leaves no data file"):
        read("c", exclude="*")


def test_a_stray_file_is_named_or_skipped():
    write(
        {"c/a.txt": "text", "c/package.json": '{"name": "x", "version": "1"}', "c/b.pdf": "%PDF-"}
    )
    with pytest.raises(UserError, match=r"'data\.exclude=package\.json'"):
        read("c")
    reader = DocumentReader(locate(Corpus(path="c/*", on_error="skip"), "data.train"))
    assert list(reader) == ["text"] and reader.skips.skipped == {"a file that is not data": 2}


def test_a_page_or_a_source_file_is_one_document():
    page, code = "# Title\n\nFirst.\n\nSecond.", "import os\n\n\ndef f():\n    pass"
    write({"c/a.md": page, "c/b.py": code, "c/c.txt": "One.\n\nTwo."})
    assert read("c/*") == [page, code, "One.", "Two."]
    assert len(read("c/a.md", documents="blank_line")) == len(read("c/a.md", version=1)) == 3


def test_a_folders_name_may_look_like_a_pattern():
    write({"x[1]/a.txt": "text"})
    assert read("x[1]/*.txt") == ["text"]


def test_a_saved_login_page_is_refused():
    write({"data.jsonl": "<!DOCTYPE html>\n<html><body>Sign in</body></html>"})
    with pytest.raises(UserError, match="is a web page"):
        read("data.jsonl")


@pytest.mark.parametrize("library", [lzma, bz2, zstd])
def test_every_stream_of_a_compressed_file_is_read(library):
    streams = [library.compress(f"line {number}\n".encode()) for number in range(10)]
    write({"a": (b"\0" * 4).join(streams), "b": streams[0] + b"junk" + streams[1]})
    assert read("a") == [f"line {number}" for number in range(10)]
    with pytest.raises(UserError, match="Cannot read b"):
        read("b")


def test_a_zstd_file_with_a_long_window_is_read():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    write({"a.txt.zst": packer.compress(b"one\ntwo\n") + packer.flush()})
    assert zstd.get_frame_info(Path("a.txt.zst").read_bytes()).decompressed_size is None
    assert read("a.txt.zst") == ["one", "two"]


def test_a_weight_of_zero_switches_a_corpus_off(corpus):
    entries = f"data.train=[{{path: {corpus}, weight: 1}}, {{path: missing, weight: 0}}]"
    assert len(succeed("prepare", entries, "tokenizer.vocab_size=320")["train"]) == 1
    assert "has only 120 records" in refused(
        "prepare", f"data.train={corpus}", "data.skip_records=1M"
    )
