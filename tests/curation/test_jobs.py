"""Whole curation jobs: what is stored, what may be replaced, and resuming."""

import json
import signal
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

import pretrainer
from pretrainer.core.errors import UserError
from pretrainer.curation import scan, shards, write
from pretrainer.curation.folder import OutputFolder

from curated import contents, essay, rows, write_dirty_corpus
from support import command, refused, spawn, succeed, write_jsonl

JOB = ["curate", "data.train=crawl", "engine.workers=1"]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 2**14)


def test_every_record_is_kept_or_stored_with_its_rule(small_shards):
    read = write_dirty_corpus("crawl", documents=100)
    result = succeed(*JOB, "out=out")
    kept, removed = rows("out"), rows("out", "removed")
    assert result["removed"] == {"broken_record": 3, "exact_duplicate": 30, "near_duplicate": 30}
    assert result["removed"] == Counter(row["rule"] for row in removed)
    assert (result["read"], result["kept"]) == (read, 240)
    expected = [n for n in range(300) if n % 10 < 8]
    assert [(row["number"], row["text"]) for row in kept] == [(n, essay(n)) for n in expected]
    assert (kept[-1]["id"], kept[-1]["source"]) == ("crawl/2.jsonl:98", "crawl/2.jsonl")
    originals = {row["duplicate_group"]: row for row in kept if row["copies"] > 1}
    for row in removed:
        if row["rule"] == "broken_record":
            assert row["text"] == '{"text": "cut' and row["id"].endswith(".jsonl:101")
        else:
            original = originals[row["duplicate_group"]]
            assert row["text"].startswith(original["text"]) and original["copies"] == 3
    assert [x["source"] for x in result["broken"]] == [f"crawl/{n}.jsonl" for n in range(3)]
    first_file = json.loads(Path("out/files.jsonl").read_text().splitlines()[0])
    counts = {"kept": 80, "removed": 21, "broken": 1}
    assert first_file == {"file": "crawl/0.jsonl", "status": "read", **counts}
    prepared = succeed("prepare", "data.train=out", "tokenizer.vocab_size=300")
    assert prepared["records"] == 240


def test_the_inputs_id_is_kept_and_colliding_fields_are_renamed():
    first = {"id": 7, "source": "wiki", "content": essay(0), "rule": "mine", "Text": "title"}
    write_jsonl("a.jsonl", [first, {"id": None, "content": essay(1)}])
    succeed("curate", "data.train=a.jsonl", "data.text_field=content", "out=out")
    one, two = rows("out")
    assert (one["id"], one["source"], one["text"]) == ("7", "a.jsonl", essay(0))
    assert (one["input_source"], one["input_rule"], one["input_Text"]) == ("wiki", "mine", "title")
    assert two["id"] == "a.jsonl:2"
    assert rows("out", "removed") == [] and len(list(Path("out/removed").iterdir())) == 1


def test_held_out_files_are_not_read_and_their_copies_are_removed():
    Path("crawl").mkdir()
    for name, seeds in {"train": [0, 1, 2, 3], "valid": [1, 4], "test": [2, 5]}.items():
        write_jsonl(f"crawl/{name}.jsonl", [{"text": essay(seed)} for seed in seeds])
    result = succeed(*JOB, "out=out")
    assert [row["text"] for row in rows("out")] == [essay(0), essay(3)]
    assert result["removed"] == {"held_out_copy": 2}
    assert result["files"] == {"read": 1, "validation_split": 1, "test_split": 1}


def test_a_range_of_records_counts_over_all_files():
    write_dirty_corpus("crawl", documents=5)
    result = succeed(*JOB, "out=out", "data.skip_records=3", "data.max_records=5")
    assert result["read"] == 5 and [row["number"] for row in rows("out")] == [3, 4, 5, 6]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_the_corpus_as_text():
    markup = '</pre><script>alert("{{ 7 * 7 }}")</script><img src=x onerror=y>\x1b'
    Path("crawl").mkdir()
    name = "crawl/<img onerror=y>.jsonl"
    write_jsonl(name, [{"text": markup + essay(0), "id": markup}] * 3)
    with open(name, "a") as file:
        file.write("<script>broken\n")
    Path("crawl/<img>.png").write_bytes(b"\x89PNG\0")
    succeed(*JOB, "out=out")
    page = Page(Path("out/report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img"} and "onerror" not in page.attributes
    assert markup.replace("\x1b", "\\x1b") + essay(0)[:100] in page.text
    for expected in ("3 copies", "exact_duplicate removed 2", "<script>broken", "<img>.png", name):
        assert expected in page.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out=out"], "data.train: this key is required"),
        (["data.train=crawl"], "out: this key is required"),
        (["crawl", "out=out"], "To curate it, write data.train=crawl"),
        (["data.train=crawl", "out=crawl"], "out: crawl holds the input"),
        (["data.train=crawl", "out=notes"], "already holds other files, such as mine.txt"),
        (["data.train=crawl", "out=notes/mine.txt"], "is a file"),
        (["data.train=crawl", "out=out", "preset=web"], "Did you mean curate.preset?"),
        (["data.train=crawl", "out=out", "data.seq_len=8"], "data.seq_len: this key is for"),
        (["data.train=crawl", "out=out", "data.on_error=stop"], "crawl/0.jsonl"),
        (["data.train=crawl", "out=out", "data.text_field=body"], "Nothing in data.train can be"),
    ],
)
def test_a_mistake_is_refused_and_harms_nothing(arguments, message):
    write_dirty_corpus("crawl", documents=5)
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("Mine.")
    before = contents("crawl"), contents("notes")
    assert message in refused("curate", *arguments)
    assert (contents("crawl"), contents("notes")) == before
    assert contents("out") == {}


def test_a_finished_job_is_repeated_only_if_something_has_changed(small_shards):
    write_dirty_corpus("crawl", documents=30)
    first = succeed(*JOB, "out=crawl/out")
    assert "crawl/out is up to date" in command(*JOB, "out=crawl/out").err
    assert succeed(*JOB, "out=crawl/out") == first

    sorted(Path("crawl/out/removed").iterdir())[0].unlink()
    assert succeed(*JOB, "out=crawl/out") == first
    assert len(rows("crawl/out", "removed")) == first["read"] - first["kept"]

    Path("crawl/out/kept/notes.txt").write_text("Mine.")
    Path("crawl/2.jsonl").write_text(json.dumps({"text": "New."}))
    result = succeed(*JOB, "out=crawl/out", "curate.deduplicate=none")
    assert result["kept"] == len(rows("crawl/out")) == 61
    assert Path("crawl/out/kept/notes.txt").exists()

    before = contents("crawl/out")
    Path("crawl/1.jsonl").unlink()
    assert "holds documents from crawl/1.jsonl" in refused(*JOB, "out=crawl/out")
    assert contents("crawl/out") == before


def test_an_empty_result_is_announced_and_cannot_be_trained_on():
    write_dirty_corpus("crawl", documents=5)
    result = command(*JOB, "out=out", "curate.languages=ja")
    assert result.status == 0 and "no document was kept" in result.err
    assert "kept no document in out" in refused("prepare", "data.train=out")


def test_two_jobs_cannot_share_a_folder():
    write_dirty_corpus("crawl", documents=5)
    with OutputFolder("out").held():
        assert "in use by another job" in refused(*JOB, "out=out")


@pytest.mark.parametrize(("module", "name"), [(scan, "_scan_shard"), (write, "_write_shard")])
def test_an_interrupted_job_repeats_no_task(small_shards, monkeypatch, module, name):
    write_dirty_corpus("crawl", documents=50)
    task, calls = getattr(module, name), []

    def interrupt_the_third(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return task(*arguments)

    succeed(*JOB, "out=whole")
    monkeypatch.setattr(module, name, interrupt_the_third)
    assert command(*JOB, "out=out").status == 130
    with pytest.raises(pretrainer.UserError, match="finish"):
        pretrainer.prepare(None, "data.train=out")
    succeed(*JOB, "out=out")
    assert contents("out") == contents("whole")
    assert len(calls) == len(list(Path("out/kept").iterdir())) + 1 > 4


KILLING_FILTER = """
import os, signal
from pathlib import Path

def keep(document):
    order = Path(f"kill-{document.fields['number']}")
    if order.exists():
        victim = os.getppid() if order.read_text() == "driver" else os.getpid()
        order.unlink()
        os.kill(victim, signal.SIGKILL)
    return True
"""


@pytest.mark.integration
def test_two_workers_give_the_same_bytes_after_a_worker_and_the_driver_are_killed():
    write_dirty_corpus("crawl")
    Path("filters.py").write_text(KILLING_FILTER)
    keys = ["curate.filters=filters.py:keep", "curate.identify_language=false"]
    job = ["curate", "data.train=crawl", *keys]
    succeed(*job, "out=one", "engine.workers=1")
    Path("kill-1700").write_text("driver")
    process = spawn(*job, "out=two", "engine.workers=2")
    process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL
    Path("kill-1750").write_text("worker")
    for summary in Path("two/.work").glob("scan-*/*.json"):
        summary.unlink()  # so that more than one task is left, and each runs in a worker
    assert "A worker has died" in command(*job, "out=two", "engine.workers=2").err
    assert contents("two") == contents("one")


@pytest.mark.integration
def test_a_file_that_crashes_its_parser_is_a_broken_file(tmp_path, monkeypatch):
    (tmp_path / "pypdfium2.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)  # the workers inherit the path
    Path("crawl").mkdir()
    Path("crawl/a.html").write_text(f"<p>{essay(0)}</p>")
    Path("crawl/b.pdf").write_bytes(b"%PDF-1.7\n")
    Path("crawl/c.txt").write_text(essay(1))
    result = succeed(*JOB, "out=out", "curate.identify_language=false")
    assert [row["text"] for row in rows("out")] == [essay(0), essay(1)]
    (broken,) = result["broken"]
    assert broken["source"] == "crawl/b.pdf" and "crashed" in broken["detail"]


def test_masking_leaves_no_part_of_a_value_in_messages_or_in_the_keys_of_a_field():
    token = "ghp_" + "a1B2c3D4e5F6" * 3
    roles = {"jane.roe@acme.org": "owner", "jane.roe@acme.de": "guest"}
    values = [token, "jane.roe@acme.org", "4111 1111 1111 1111"]
    broken = [{"text": ["x" * length, value]} for value in values for length in (5, 17, 22)]
    Path("crawl").mkdir()
    write_jsonl("crawl/a.jsonl", [{"text": essay(0), "roles": roles}, *broken])
    Path("crawl/b.csv").write_text(f"1,{token},jane.roe@a-company-with-a-long-name.org\n")
    result = succeed(*JOB, "out=out", "curate.mask=true", "curate.identify_language=false")
    assert result["removed"] == {"broken_record": 9, "broken_file": 1}
    stored = [rows("out"), rows("out", "removed")]
    stored += [Path("out", name).read_text() for name in ("report.html", "curation.json")]
    assert not [part for part in ("jane.roe", "a1B2c3", "4111 1111") if part in str(stored)]
    assert list(rows("out")[0]["roles"].values()) == ["owner", "guest"]


def test_a_book_stays_whole_with_the_setting_that_the_command_names(capsys):
    book = f"{essay(0)}\n\nYes.\n\n{essay(1)}\n\nYes.\n"
    Path("book.txt").write_text(book)
    job = {"data.train": "book.txt", "out": "out", "curate.identify_language": False}
    assert pretrainer.curate(job)["removed"] == {"exact_duplicate": 1}
    assert "set data.documents=file" in capsys.readouterr().err
    pretrainer.curate(job | {"data.documents": "file"})
    assert [row["text"].strip() for row in rows("out")] == [book.strip()]


def test_an_error_in_the_good_examples_says_where_their_keys_go():
    write_jsonl("a.jsonl", [{"text": essay(0)}])
    write_jsonl("good.jsonl", [{"question": "a", "answer": "b"}])
    job = {"data.train": "a.jsonl", "out": "out", "curate.identify_language": False}
    with pytest.raises(UserError, match=r"good_examples=\[\{path: good.jsonl"):
        pretrainer.curate(job | {"curate.good_examples": "good.jsonl"})


@pytest.mark.integration
def test_a_missing_bucket_is_refused_before_any_work(s3, corpus, empty_cache):
    data = f"data.train={corpus}"
    assert "out: cannot write to s3://none/a" in refused("curate", data, "out=s3://none/a")
    assert "--save: cannot write to s3://none/a" in refused(
        "prepare", data, "--save", "s3://none/a"
    )
    assert not (empty_cache / "tokenizers").exists()
