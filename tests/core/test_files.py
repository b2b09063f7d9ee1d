"""Atomic writes, the cache folder, versioned files, console output and registries."""

import stat
import sys

import pytest

from pretrainer import UserError
from pretrainer.core.console import Progress, escape_controls
from pretrainer.core.files import atomic_folder, cache_folder, read_versioned, write_versioned
from pretrainer.core.registry import Registry


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(tmp_path):
    with atomic_folder(tmp_path / "out") as folder:
        (folder / "a").write_text("old")
    with pytest.raises(RuntimeError), atomic_folder(tmp_path / "out") as folder:
        (folder / "a").write_text("new")
        raise RuntimeError
    assert (tmp_path / "out" / "a").read_text() == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.skipif(sys.platform != "linux", reason="checks Linux's locations")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ([], ".cache/pretrainer"),
        (["XDG_CACHE_HOME"], "XDG_CACHE_HOME/pretrainer"),
        (["XDG_CACHE_HOME", "PRETRAINER_CACHE"], "PRETRAINER_CACHE"),
    ],
)
def test_the_cache_is_private_and_in_the_usual_place(variables, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "PRETRAINER_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name in variables:
        monkeypatch.setenv(name, str(tmp_path / name))
    folder = cache_folder("tokens")
    assert folder == tmp_path / expected / "tokens"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)] == [0o700] * 2


def test_a_newer_format_is_refused(tmp_path):
    write_versioned(tmp_path / "a.json", "thing", 2, {"x": 1})
    assert read_versioned(tmp_path / "a.json", "thing", 2) == {"x": 1}
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        read_versioned(tmp_path / "a.json", "thing", 1)


def test_terminal_control_characters_are_escaped():
    assert escape_controls("a\x1b[2Jb\n書") == "a\\x1b[2Jb\n書"


def test_progress_in_a_log_file_is_a_few_plain_lines(capsys):
    with Progress("Work", 1000) as progress:
        for done in range(1, 1001):
            progress.update(done, "detail", milestone=done == 1000)
    assert capsys.readouterr().err == "Work 100%  detail\n"


def test_the_remaining_time_leaves_out_a_slow_start(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("pretrainer.core.console.time.monotonic", lambda: now[0])
    with Progress("Work", 100) as progress:
        for now[0], done in [(60, 1), (70, 11)]:
            progress.update(done, milestone=True)
    assert capsys.readouterr().err == "Work 1%\nWork 11%  1:29 left\n"


def test_an_installed_package_adds_to_a_registry(tmp_path, monkeypatch):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text(
        "[pretrainer.things]\nroot = math:sqrt\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert Registry("thing")["root"](9) == 3
