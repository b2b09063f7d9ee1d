"""A user's own filters, given in Python or named in the config."""

import threading
from pathlib import Path

import pytest

import pretrainer

from curated import essay, rows, write_dirty_corpus
from support import refused, succeed, write_jsonl

JOB = {"data.train": "a.jsonl", "out": "out"}


@pytest.fixture(autouse=True)
def _documents():
    write_jsonl("a.jsonl", [{"text": f"Menu. {essay(n)}", "year": 2000 + n} for n in range(4)])


def test_filters_remove_and_rewrite_under_their_own_names():
    def recent(document):
        return document.fields["year"] > 2000

    def without_menu(document):
        document.text = document.text.removeprefix("Menu. ")
        return True

    filters = [recent, without_menu, lambda x: x.id != "a.jsonl:2", lambda x: x.id != "a.jsonl:3"]
    result = pretrainer.curate(JOB, filters=filters)
    assert result["removed"] == {"recent": 1, "filter": 1, "filter_2": 1}
    assert [row["text"] for row in rows("out")] == [essay(3)]
    assert "recent" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_filter_in_a_file_runs_again_with_what_it_reads():
    Path("year.txt").write_text("2001")
    Path("mine.py").write_text(
        "from pathlib import Path\n"
        "def recent(document):\n"
        "    return document.fields['year'] >= int(Path('year.txt').read_text())\n"
    )
    job = ["curate", "data.train=a.jsonl", "out=out", "curate.filters=mine.py:recent"]
    assert succeed(*job)["removed"] == {"recent": 1}
    Path("year.txt").write_text("2003")
    assert succeed(*job)["removed"] == {"recent": 3}


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def keep(x): pass", "keep", "returned None for a.jsonl:1"),
        ("def keep(x): return x.text", "keep", "returned 'Menu."),
        ("def keep(x): x.text = None; return True", "keep", "set the text of a.jsonl:1 to None"),
        ("\ndef keep(x): return x.fields['day']", "keep", "mine.py, line 2"),
        ("def keep(x): return True", "kep", "Did you mean keep?"),
        ("def keep(x) return True", "keep", "cannot import mine.py: SyntaxError"),
        ("", "", "Write FILE.py:FUNCTION"),
    ],
)
def test_a_faulty_filter_is_named_and_leaves_the_earlier_output(source, name, message):
    pretrainer.curate(JOB)
    Path("mine.py").write_text(source)
    job = ["data.train=a.jsonl", "out=out", f"curate.filters=mine.py:{name}"]
    assert message in refused("curate", *job)
    assert len(rows("out")) == 4


def test_a_filter_that_cannot_reach_a_worker_is_refused_with_any_number_of_them():
    lock = threading.Lock()
    with pytest.raises(pretrainer.UserError, match="cannot be sent to the workers"):
        pretrainer.curate(JOB, filters=[lambda _: not lock.locked()])


@pytest.mark.integration
def test_a_closure_runs_in_workers():
    write_dirty_corpus("crawl")
    limit = 5
    job = {"data.train": "crawl", "out": "out", "engine.workers": 2}
    job["curate.identify_language"] = False
    assert pretrainer.curate(job, filters=[lambda x: x.fields["number"] < limit])["kept"] == limit
