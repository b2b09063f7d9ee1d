"""Which files `curate` reads, and how it reads those of a source tree."""

import gzip
import json
import os
import random
import subprocess
from pathlib import Path

import fsspec
import pytest

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.curation.sources.reading import find_sources, read_documents, split_source
from pretrainer.data.config import Corpus
from pretrainer.data.parts.split import FilePart

CODE = "\n\ndef f():\n\n\n\treturn 1  \n\n"


def write(files, root="c"):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def find(path="c", leave_out=None, **keys):
    return find_sources(Corpus.parse({"path": path, "split": "train"} | keys), leave_out)


def names(found):
    return [file.name.partition("c/")[2] for file in found.files]


def read(found):
    parts = [FilePart(file, file.size) for file in found.files]
    return [x for part in parts for x in read_documents(part, found.corpus, ExtractionKeys())]


@pytest.mark.parametrize("seed", range(12))
def test_gitignore_files_leave_the_files_that_git_lists(seed):
    rng = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "a/b/a/", "b/d e/"]
    write({f"{x}{name}": "x" for x in folders for name in ("x.py", "y.c", "#z.c", "1.py", "[.c")})
    patterns = r"""*.py;x.*;/x.py;a;a/;/a/;b/*;b/**;**/b;a/**/y.c;*/;*;a/b;?.c;[x1].py;[^x].py;\#z.c
    ;#z.c;d\ e/;y.c  ;**/a/*.py;[[:digit:]].py;\[.c;b/**/;x.py/;*/y.c;**""".replace("\n    ", "")
    for folder in rng.sample(folders, 4):
        lines = [rng.choice(["", "!"]) + x for x in rng.sample(patterns.split(";"), 4)]
        write({f"{folder}.gitignore": rng.choice(["\n", "\r\n"]).join([*lines, "!keep.py"])})
    write({"keep.py": "x"})
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["git", "init", "-q", "c"], check=True, env=environment)
    command = ["git", "-C", "c", "ls-files", "-oz", "--exclude-per-directory=.gitignore"]
    listed = subprocess.check_output(command, text=True, env=environment).split("\0")
    assert set(names(find())) == {x for x in listed if x and not x.endswith(".gitignore")}


@pytest.mark.parametrize("on_store", [False, True])
def test_every_file_is_read_or_reported(on_store, tmp_path):
    write(dict.fromkeys(["a.py", "b.log", "logo.png", "drafts/d.md", ".env", "id_rsa"], "x"))
    write(dict.fromkeys([".git/config", "node_modules/m/i.js", "build/x/o.c", "v/pyvenv.cfg"], "x"))
    write({".gitignore": "build/\ngen_*", "gen_a.py": "x", "out/curation.json": "{", "z.md": "x"})
    root = f"memory://{tmp_path.name}/" if on_store else ""
    if on_store:
        fsspec.filesystem("memory").put("c/", f"/{tmp_path.name}/c", recursive=True)
    found = find(f"{root}c", storage.locate(f"{root}c/out"), exclude="drafts")
    assert names(found) == ["a.py", "z.md"]
    assert [x.partition("c/")[2] for x in found.excluded] == ["drafts/d.md"]
    assert " ".join(x.partition("c/")[2] for x in found.ignored) == (
        ".env .git/ .gitignore b.log build/ gen_a.py id_rsa logo.png node_modules/ v/"
    )


def test_a_source_tree_is_read_unchanged_and_has_no_test_split():
    files = {
        "Makefile": "all:\n\n\tcc x.c\n",
        "README": "One\n\nTwo\n",
        "bin/run": "#!/bin/sh\n\nls\n",
        "docs/notes.txt": "One\n\nTwo\n",
        "package.json": '{"name": "x", "contributors": [{"name": "A"}]}',
        "requirements-dev.txt": "numpy\ntorch\n",
        "settings.json": '{\n  // a comment\n  "content": "src"\n}',
        "test/case.json": '{"body": "x", "status": 200}',
        "test/test_x.py": CODE,
        "train/loop.py": CODE,
        "web/templates/base.html": "{% block body %}\n  <p>{{ x }}</p>\n",
        "web/_locales/en.json": '{"hello": "Hello"}',
    }
    write(files)
    found = find()
    assert {x.id: (x.text, x.rule) for x in read(found)} == {
        f"c/{name}": (text, None) for name, text in files.items()
    }
    assert not found.other_splits and not found.ignored


@pytest.mark.parametrize("beside", ["get.py", ".git/HEAD"])
def test_a_dataset_beside_code_keeps_its_records_and_splits(beside):
    rows = json.dumps([{"text": "one", "id": 7}, {"text": "two"}, {"text": ""}])
    write({beside: "x", "train.json": rows, "train.txt": "a\n\nb", "test.txt": "c", "val.csv": "d"})
    found = find()
    assert found.other_splits == {"test": ["c/test.txt"], "validation": ["c/val.csv"]}
    assert [(x.id, x.text, x.rule) for x in read(found) if "train" in x.id] == [
        ("c/train.json:1", "one", None),
        ("c/train.json:1+1", "two", None),
        ("c/train.json:1+2", "", "empty"),
        ("c/train.txt:1", "a", None),
        ("c/train.txt:3", "b", None),
    ]


def test_split_folders_of_documents_are_recognized():
    write(dict.fromkeys(["train/a.html", "test/a.html", "test/b.md"], "x"))
    assert find().other_splits == {"test": ["c/test/a.html", "c/test/b.md"]}


def test_keys_binaries_and_links_out_of_a_source_tree_give_no_text():
    key = "-----BEGIN RSA PRIVATE KEY-----\nAAAA"
    write({"go.mod": "x", "deploy": key, "sa.json": json.dumps({"private_key": key})})
    write({"tool": b"\x7fELF\0\0\0\0"})
    write({"diary.txt": "private"}, "home")
    Path("c/link.txt").symlink_to("../home/diary.txt")
    Path("c/folder").symlink_to("../home")
    found = find()
    assert found.ignored == ["c/folder/", "c/link.txt"]
    assert [(x.text, x.rule) for x in read(found)] == [
        ("", "secret_file"),
        ("x", None),
        ("", "secret_file"),
        ("", "not_text"),
    ]


def test_a_plain_glob_overrides_gitignore_and_a_recursive_one_does_not():
    write({".gitignore": "*.jsonl\nenv", "a.jsonl": '{"text": "x"}', "env/b.py": "x"})
    with pytest.raises(UserError, match=r"\.gitignore lists"):
        find()
    assert names(find("c/*.jsonl")) == ["a.jsonl"]
    write({"s/a.py": "x"})
    assert names(find("c/**/*.py")) == ["s/a.py"]


def test_broken_tables_and_notebooks_are_yielded():
    cells = [{"source": ["# A\n", "b"]}, {"source": "f()", "outputs": ["1"]}]
    write({"a.jsonl": '{"text": "x"}\n{', "b.csv": "p,q\n1,2\n", "d.txt": ""})
    write({"n.ipynb": json.dumps({"cells": cells})})
    documents = read(find())
    assert [x.rule for x in documents] == [None, "broken_record", "broken_file", "empty", None]
    assert "data.text_field" in documents[2].detail
    assert documents[-1].text == "# A\nb\n\nf()"


def test_the_records_of_one_split_line_have_distinct_ids(tmp_path):
    write({"a.json": json.dumps([{"text": f"Record {number}"} for number in range(300)])})
    found = find()
    parts = split_source(found.files[0], found.corpus, 1000, tmp_path / "scratch")
    ids = {x.id for part in parts for x in read_documents(part, found.corpus, ExtractionKeys())}
    assert len(parts) > 1 and len(ids) == 300


def test_each_ignored_file_has_a_reason_and_a_broken_link_stops_nothing():
    write(dict.fromkeys(["a.md", "b.zip", "c.epub", ".d.md", "e.pem", "f.md", "g/h.md"], "x"))
    write({".gitignore": "f.md\ng/", "node_modules/i.js": "x"})
    Path("c/link.txt").symlink_to("nowhere")
    os.mkfifo("c/pipe.jsonl")
    found = find()
    assert names(found) == ["a.md"]
    assert {x.removeprefix("c/"): found.why_ignored[x] for x in found.ignored} == {
        ".d.md": "hidden",
        ".gitignore": "hidden",
        "b.zip": "archive",
        "c.epub": "unknown kind",
        "e.pem": "named like a secret",
        "f.md": "in .gitignore",
        "g/": "in .gitignore",
        "link.txt": "broken link or special file",
        "node_modules/": "made by a tool",
        "pipe.jsonl": "broken link or special file",
    }


def test_a_packages_notes_are_read_whole_with_any_suffix():
    text = "One\n\nTwo\n"
    write(dict.fromkeys(["README.Debian", "TODO", "copyright", "README.png", "news.2019"], text))
    write(dict.fromkeys(["NEWS.gz", "changelog.Debian.gz"], gzip.compress(text.encode())))
    found = find()
    assert found.ignored == ["c/README.png", "c/news.2019"]
    assert [x.text for x in read(found)] == [text] * 5
