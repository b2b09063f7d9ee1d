"""Tests the driver of `benchmarks/gpu.py`: time limits, results and offline packages."""

import fcntl
import json
import os
import platform
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from qualification import cases, environment, summary, wheels
from qualification.results import Results
from qualification.scheduler import Case, Scheduler

TOY_CASES = """
import fcntl, os, signal, subprocess, sys, time
from pathlib import Path

def succeed(job, **fields):
    job.record(**fields)

def fail(job):
    job.record(partial=1)
    print("some output")
    raise ValueError("a wrong value")

def crash(job):
    os.kill(os.getpid(), signal.SIGKILL)

def hang_with_a_child(job):
    lock = open(Path(job.scratch, "lock"), "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "600"], pass_fds=[lock.fileno()])
    job.record(partial=2)
    time.sleep(600)

def count_lines(job, path):
    job.record(lines=len(Path(path).read_text().splitlines()))

def meet(job, own, other):
    Path(job.scratch, own).touch()
    while not Path(job.scratch, other).exists():
        time.sleep(0.01)

def interrupt_the_driver(job):
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)
"""


def toy(name, function, arguments=None, **settings):
    return Case(name, f"toy_cases:{function}", arguments or {}, **{"min_seconds": 0} | settings)


def run(*toys, seconds=600, workers=2):
    """Run toy cases, and return the results with their lines as the file has them, by name."""
    Path("toy_cases.py").write_text(TOY_CASES)
    results = Results(Path("out").absolute(), {"part": 1, "device": "cpu"})
    env = os.environ | {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{environment.ROOT / 'benchmarks'}"}
    deadline = time.monotonic() + seconds
    Scheduler(results, Path.cwd(), env, {"device": "cpu"}, deadline, workers).run(toys)
    lines = map(json.loads, results.path.read_text().splitlines())
    return results, {line["case"]: line for line in lines}


def statuses(lines):
    return {name: line["status"] for name, line in lines.items()}


@pytest.mark.integration
def test_the_scheduler_continues_after_a_failure_and_keeps_the_output():
    results, lines = run(toy("a", "fail"), toy("b", "crash"), toy("c", "succeed", {"speed": 3}))
    assert statuses(lines) == {"a": "failed", "b": "failed", "c": "passed"}
    assert (lines["a"]["error"], lines["a"]["partial"]) == ("ValueError: a wrong value", 1)
    assert "exit code -9" in lines["b"]["error"] and lines["c"]["speed"] == 3
    assert "some output" in results.log_path.read_text()
    assert sorted(os.listdir("out")) == ["failures.log", "results.jsonl"]
    assert results.exit_status() == 1


@pytest.mark.integration
def test_each_line_is_written_before_the_next_case_starts():
    count = {"path": str(Path("out/results.jsonl").absolute())}
    results, lines = run(toy("a", "succeed"), *(toy(x, "count_lines", count) for x in "bc"))
    assert [lines[name]["lines"] for name in "bc"] == [1, 2]
    assert results.exit_status() == 0


@pytest.mark.integration
def test_a_case_past_its_limit_is_killed_with_its_children():
    results, lines = run(toy("a", "hang_with_a_child", max_seconds=3), toy("b", "succeed"))
    assert statuses(lines) == {"a": "timed_out", "b": "passed"} and lines["a"]["partial"] == 2
    assert "most recent call first" in results.log_path.read_text()
    with open("lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # which a surviving child would hold
    assert results.exit_status() == 1


@pytest.mark.integration
def test_the_deadline_stops_a_case_and_the_rest_are_recorded():
    never_met = toy("a", "meet", {"own": "a", "other": "nobody"})
    results, lines = run(never_met, toy("b", "succeed", min_seconds=0.5), seconds=1.5)
    assert statuses(lines) == {"a": "stopped", "b": "not_run"}
    assert "--cases a b" in summary.report(results)
    assert results.exit_status() == 3


@pytest.mark.integration
def test_a_short_case_runs_where_a_long_one_no_longer_fits():
    _, lines = run(toy("long", "succeed", min_seconds=1000), toy("short", "succeed"))
    assert statuses(lines) == {"long": "not_run", "short": "passed"}


@pytest.mark.integration
def test_an_interrupt_still_gives_every_case_a_line():
    _, lines = run(toy("a", "interrupt_the_driver"), toy("b", "succeed"))
    assert statuses(lines) == {"a": "stopped", "b": "not_run"}


@pytest.mark.integration
def test_cases_share_the_machine_only_if_all_of_them_may():
    count = {"path": str(Path("out/results.jsonl").absolute())}
    _, lines = run(
        toy("a", "meet", {"own": "a", "other": "b"}, at_once=2),
        toy("b", "meet", {"own": "b", "other": "a"}, at_once=2),
        toy("alone", "count_lines", count),
        toy("after", "count_lines", count, at_once=2),
        workers=8,
    )
    assert set(statuses(lines).values()) == {"passed"}
    assert (lines["alone"]["lines"], lines["after"]["lines"]) == (2, 3)


@pytest.mark.integration
def test_every_line_repeats_what_the_setup_found():
    _, lines = run(toy("setup", "succeed", {"card": "X"}, is_setup=True), toy("a", "fail"))
    assert lines["a"]["card"] == "X"


@pytest.mark.integration
def test_nothing_runs_after_a_failed_setup():
    _, lines = run(toy("setup", "fail", is_setup=True), toy("a", "succeed"))
    assert statuses(lines) == {"setup": "failed", "a": "not_run"}


def test_speed_is_compared_with_each_baseline_at_its_fastest():
    results = Results(Path("out"), {"part": 2, "device": "cpu"})
    speeds = {"pretrainer": 120, "plain": 100, "trainer": 60, "trainer/whole-graph": 80}
    for name, speed in (speeds | {"pretrainer/muon": 90}).items():
        fields = {"side": name.partition("/")[0], "tokens_per_second": speed}
        results.add(f"1b/{name}", "passed", 1, fields)
    report = summary.report(results)
    assert "1.20x plain, 1.50x trainer" in report and "0.75x unchanged" in report


def test_cases_are_selected_by_pattern_and_keep_their_order():
    speed = cases.of_part(2, "cuda")
    selected = cases.select(speed, ["124m/plain", "1b/plain*"])
    assert [case.name for case in selected] == ["1b/plain/compile", "1b/plain", "124m/plain"]
    with pytest.raises(ValueError, match="matches '2b'"):
        cases.select(speed, ["2b"])


def write_wheel(folder, name, *requirements):
    with zipfile.ZipFile(path := folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        metadata = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Name: {name}\n{metadata}")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="wheels are packed for Linux")
def test_missing_dependencies_are_packed_and_installed_for_their_own_python_only(monkeypatch):
    needs = {
        "top": ["inner>=1", "There_Already", "old; python_version < '3'", "docs; extra == 'docs'"],
        "inner": [],
    }

    def download(requirement, folder, python, machine):
        name = requirement.partition(">")[0]
        return write_wheel(folder, name, *needs[name])

    monkeypatch.setattr(wheels, "_project_requirements", lambda: ["top"])
    monkeypatch.setattr(wheels, "_download", download)
    Path("installed.txt").write_text("# a comment\nthere.already==2.0\n")
    folder, installed = Path("wheels"), wheels.read_names(Path("installed.txt"))
    assert wheels.install(folder, Path("site")) == []
    wheels.pack(folder, "3.7", platform.machine(), installed)
    assert wheels.install(folder, Path("site")) == []
    wheels.pack(
        folder, ".".join(platform.python_version_tuple()[:2]), platform.machine(), installed
    )
    assert wheels.install(folder, Path("site")) == [Path("site")]
    assert sorted(path.name for path in Path("site").glob("*.py")) == ["inner.py", "top.py"]


def test_a_copy_without_git_takes_the_packed_commit_only_for_the_same_files(monkeypatch):
    monkeypatch.setattr(environment, "ROOT", Path.cwd())
    Path("src").mkdir()
    Path("src/a.py").write_text("x = 1")
    packed = environment.describe_source({}) | {"commit": "abc"}
    assert environment.describe_source(packed)["commit"] == "abc"
    Path("src/a.py").write_text("x = 2")
    assert environment.describe_source(packed)["commit"] is None


@pytest.mark.integration
def test_the_driver_needs_only_the_standard_library():
    """`-S` hides every installed package. With no time, every case is recorded as not run."""
    script = environment.ROOT / "benchmarks" / "gpu.py"
    command = [sys.executable, "-S", script, "--part", "3", "--seconds", "0", "--out", "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")
    assert "--cases llama-7b llama-70b kill-and-resume" in done.stdout
