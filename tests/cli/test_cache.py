"""The `cache` command lists what Pretrainer wrote, and prunes only what nobody needs."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pretrainer
from pretrainer.core import cache_usage
from pretrainer.core.files import cache_folder, locked, value_digest
from pretrainer.data.discovery.download import download_file
from pretrainer.data.store.cache import cached

from support import command, refused, succeed

pytestmark = pytest.mark.usefixtures("empty_cache")
FROZEN = Path(__file__).parents[1] / "frozen"
DAY = 24 * 3600


def set_age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def use(name, size=1000):
    def build(folder):
        (folder / "tokens.bin").write_bytes(bytes(size))

    return cached("tokens", value_digest(name), f"preparing {name}", build, Path)


def add_entry(name, size=1000, days=0):
    """Add an entry that a command used `days` ago."""
    with cache_usage.releases_cache():
        folder = use(name, size)
    usage = cache_folder(cache_usage.FOLDER)
    set_age(cache_usage.entry_record(usage, f"tokens/{folder.name}"), days)
    return folder


def origins(entries):
    return [entry["origin"].removeprefix("preparing ") for entry in entries]


def files_in(folder):
    """Return the content of each file by its relative path, apart from the claims' lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "claims.lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_the_list_has_each_entry_with_its_origin_and_size(corpus, empty_cache):
    pretrainer.prepare(None, f"data.train={corpus}", "tokenizer.vocab_size=300")
    listing = succeed("cache")
    assert listing == succeed("cache", "list") == pretrainer.list_cache()
    (tokens,) = (entry for entry in listing["entries"] if entry["kind"] == "tokens")
    assert tokens["origin"] == f"preparing {corpus}"
    assert tokens["bytes"] == sum(map(len, files_in(Path(tokens["path"])).values()))
    assert listing["bytes"] == sum(entry["bytes"] for entry in listing["entries"])
    assert not any(entry["in_use"] for entry in listing["entries"])
    assert str(corpus) in command("cache").out
    assert pretrainer.prune_cache(everything=True)["freed_bytes"] == listing["bytes"]
    assert files_in(empty_cache) == {}


def test_a_missing_cache_is_empty_and_is_not_created(empty_cache):
    assert succeed("cache")["entries"] == succeed("cache", "prune", "--all")["removed"] == []
    assert not empty_cache.exists()


def test_an_origin_shows_no_secret_and_cannot_control_the_terminal(empty_cache):
    add_entry("https://me:hunter2@example.org/a\x1b[2J\n.txt")
    assert "\x1b" not in (out := command("cache").out) and len(out.splitlines()) == 3
    assert not any(b"hunter2" in content for content in files_in(empty_cache).values())


@pytest.mark.parametrize(
    ("flags", "removed"),
    [
        (["--older-than", "30d"], ["old"]),
        (["--older-than", "12h"], ["old", "recent"]),
        (["--max-size", "25kB"], ["old"]),
        (["--max-size", "15 KiB"], ["old", "recent"]),
        (["--max-size", "1GB", "--older-than", "8w"], []),
        (["--max-size", "0"], ["old", "recent", "reused"]),
        (["--all"], ["old", "recent", "reused"]),
    ],
)
def test_pruning_takes_the_least_recently_used_first(flags, removed, empty_cache):
    ages = {"reused": 90, "recent": 2, "old": 40}
    folders = {name: add_entry(name, 10_000, days) for name, days in ages.items()}
    with cache_usage.releases_cache():
        use("reused")
    before = files_in(empty_cache)
    assert origins(succeed("cache", "prune", *flags, "--dry-run")["removed"]) == removed
    assert files_in(empty_cache) == before
    result = succeed("cache", "prune", *flags)
    assert origins(result["removed"]) == removed and result["bytes"] == succeed("cache")["bytes"]
    assert {name for name, folder in folders.items() if not folder.exists()} == set(removed)


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["prune"], "Say what to prune"),
        (["prune", "--max-size", "50"], "50GB"),
        (["prune", "--older-than", "3m"], "30d"),
        (["prune", "--older-than=-1d"], "30d"),
        (["prune", "--all", "--older-than", "1d"], "Remove it"),
        (["--all"], "Add `prune`"),
    ],
)
def test_an_unclear_request_deletes_nothing(args, hint):
    folder = add_entry("a")
    assert hint in refused("cache", *args) and folder.exists()


def test_other_peoples_files_survive_in_a_home_folder(empty_cache, tmp_path):
    key, outside = "0123456789abcdef" * 2, tmp_path / "outside"
    own = [f"models/{key}/weights.bin", f"downloads/{key}", f"runs/{key}/a/run.json", "notes.txt"]
    own += [f"machines/{key}.json", f"tokens/{key}/manifest.json", "datasets/.partial-notes"]
    for path in [*(empty_cache / name for name in own), outside / key / "a.txt"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"format": "mine"}')
    (outside / f"{key}.lock").touch()
    (empty_cache / "tasks").symlink_to(outside)
    (empty_cache / "tokens" / ("f" * 32)).symlink_to(outside / key)
    (empty_cache / "tokens" / f"{'f' * 32}.lock").touch()
    before = files_in(tmp_path)
    with cache_usage.releases_cache():
        cache_usage.use_entry(unsealed := cache_folder("downloads") / ("e" * 32), "downloading")
    unsealed.mkdir()
    (unsealed / "link").symlink_to(outside)
    plain, annotated = add_entry("plain"), add_entry("annotated")
    (annotated / "mine.txt").write_text("mine")
    result = command("cache", "prune", "--all")
    assert before.items() <= files_in(tmp_path).items()
    assert not plain.exists() and not unsealed.exists() and (annotated / "mine.txt").exists()
    assert "tasks is a link" in result.err and "someone else's mine.txt" in result.out


def test_the_entries_of_release_0_1_are_listed_and_pruned(empty_cache):
    shutil.copytree(FROZEN / "0.1.0" / "cache", empty_cache)
    folders = {str(path) for path in empty_cache.glob("*/*")}
    assert {entry["path"] for entry in succeed("cache")["entries"]} == folders
    building = next(empty_cache.glob("tokens/*"))
    with locked(building.with_suffix(".lock"), "", wait=False):
        assert [x["path"] for x in succeed("cache", "prune", "--all")["kept"]] == [str(building)]
    succeed("cache", "prune", "--all")
    assert files_in(empty_cache) == {}


def test_what_a_killed_writer_left_is_pruned_once_nobody_can_be_writing_it():
    abandoned, unclear = (cache_folder("downloads") / f".partial-{x * 32}-0123abcd" for x in "ab")
    for path in (abandoned, unclear):
        path.write_text("half")
    set_age(abandoned, 2)
    succeed("cache", "prune", "--all")
    assert not abandoned.exists() and unclear.exists()


def test_a_download_stays_while_it_may_be_read_and_then_goes_with_its_checksums(empty_cache):
    import fsspec

    Path("a.txt").write_text("text")
    with cache_usage.releases_cache():
        copy = download_file(fsspec.filesystem("file"), os.path.abspath("a.txt"))
        assert succeed("cache", "prune", "--all")["removed"] == [] and copy.read_text() == "text"
    assert len(succeed("cache", "prune", "--all")["removed"]) == 1
    assert files_in(empty_cache) == {}


JOB = """
import os, sys
from pretrainer.core.cache_usage import releases_cache
from pretrainer.data.store.cache import cached
cached("tokens", sys.argv[1], "preparing used", None, str)
if hasattr(os, "fork"):  # a loader worker that ends must not give up the job's claims
    if not os.fork():
        with releases_cache():
            sys.exit()
    os.wait()
print(flush=True)
input()
"""


@pytest.mark.integration
def test_a_running_job_keeps_its_entries_until_it_is_killed(empty_cache):
    used, _ = add_entry("used", days=9), add_entry("unused", days=5)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", JOB, used.name], **pipes) as job:
        assert job.stdout.readline()
        result = succeed("cache", "prune", "--all", "--include-stopped")
        job.kill()
    assert (origins(result["removed"]), origins(result["kept"])) == (["unused"], ["used"])
    assert origins(succeed("cache", "prune", "--all")["removed"]) == ["used"]
    assert files_in(empty_cache) == {}
