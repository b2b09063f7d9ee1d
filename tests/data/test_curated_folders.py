"""Only the kept documents of a curated folder are data, however the folder is named."""

from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from pretrainer.core.errors import UserError
from pretrainer.core.files import write_versioned
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.readers.documents import DocumentReader

from support import command, refused, stories


def curated(folder, finished=True, kept=("one", "two")):
    for part, texts in {"kept": kept, "removed": ["junk"], ".work": ["unfinished"]}.items():
        Path(folder, part).mkdir(parents=True)
        for number, text in enumerate(texts):
            row = {"text": text, "id": "a:1", "source": "a", "copies": 3, "rejected": "a b c"}
            table = pyarrow.Table.from_pylist([row | {"masked": {"email": 1}, "language": "en"}])
            pyarrow.parquet.write_table(table, Path(folder, part, f"{number:05}.parquet"))
    Path(folder, "report.html").write_text("<p>junk</p>")
    Path(folder, "files.jsonl").write_text('{"text": "junk"}\n')
    manifest = {"finished": finished, "kept_files": len(kept)}
    write_versioned(Path(folder, "curation.json"), "curation", 1, manifest)


@pytest.fixture(params=["disk", "store"])
def find(request, tmp_path):
    def find(path, **keys):
        root = ""
        if request.param == "store":
            fsspec.filesystem("memory").put("c/", f"/{tmp_path.name}/c", recursive=True)
            root = f"memory://{tmp_path.name}/"
        corpus = Corpus.parse({"path": root + path, "split": "train"} | keys)
        return locate(corpus, "data.train")

    return find


@pytest.mark.parametrize("path", ["c/out", "c", "c/**/*.*", "c/*/*/*.parquet", "c/out/kept"])
def test_only_the_kept_files_are_read(find, path):
    curated("c/out")
    files = find(path)
    assert list(DocumentReader(files)) == ["one", "two"]
    assert files.ignored == [] and not files.needs_curate


def test_removed_documents_are_read_only_by_name(find):
    curated("c/out")
    assert list(DocumentReader(find("c/out/removed"))) == ["junk"]
    with pytest.raises(UserError, match="no data files"):
        find("c/*/removed/*.parquet")


def test_other_files_count_beside_a_curated_folder_but_not_in_it(find):
    curated("c/out")
    for name in ("c/a.txt", "c/out/notes.txt"):
        Path(name).write_text(name)
    Path("c/curation.json").write_text('{"text": "my own"}')
    files = find("c")
    assert list(DocumentReader(files)) == ["c/a.txt", "my own", "one", "two"]
    assert [Path(name).name for name in files.ignored] == ["notes.txt"]


@pytest.mark.parametrize("path", ["c/out", "c", "c/**/*.parquet", "c/out/kept"])
@pytest.mark.parametrize("fault", ["has not finished", "has 1 Parquet file, but", "not valid JSON"])
def test_an_incomplete_curation_is_refused(find, path, fault):
    curated("c/out", finished=fault != "has not finished")
    Path("c/out/kept/00001.parquet").unlink()
    if fault == "not valid JSON":
        Path("c/out/curation.json").write_text("{")
    with pytest.raises(UserError, match=fault):
        find(path)


def test_a_curation_without_its_manifest_or_any_document_is_refused(find):
    curated("c/out")
    Path("c/out/curation.json").unlink()
    curated("c/empty", kept=())
    with pytest.raises(UserError, match=r"curation\.json is missing"):
        find("c")
    with pytest.raises(UserError, match="kept no document"):
        find("c/empty")


def test_an_unfinished_curation_can_be_left_out(find):
    curated("c/out", finished=False)
    Path("c/out.txt").write_text("raw")
    assert list(DocumentReader(find("c", exclude="out"))) == ["raw"]


def test_ignored_documents_point_to_curate():
    Path("c").mkdir()
    Path("c/a.pdf").write_text("%PDF-")
    assert "pretrainer curate data.train=c" in refused("prepare", "data.train=c")
    Path("c/a.txt").write_text("\n".join(stories(20)))
    assert "pretrainer curate" in command("prepare", "data.train=c", "tokenizer.vocab_size=300").err
    Path("c/a.pdf").rename("c/a.png")
    for name in ("run.json", "config.yaml", "report.html", "README.md"):
        Path("c", name).write_text("{}")
    assert not locate(Corpus(path="c"), "data.train").needs_curate
