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

from qualification import cases, environment, summary, verdicts, wheels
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

def wait_for_import(job):
    while not Path(job.scratch, "imported").exists():
        time.sleep(0.01)
    job.record(next_has_run=Path(job.scratch, "ran").exists())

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


@pytest.mark.integration
def test_a_case_imports_while_the_one_before_it_runs_alone():
    Path("late.py").write_text(
        "import os, pathlib\n"
        "scratch = pathlib.Path(os.environ['TMPDIR'])\n"
        "(scratch / 'imported').touch()\n"
        "def run(job): (scratch / 'ran').touch()\n"
    )
    missing = Case("c", "not_installed:run", min_seconds=0)
    _, lines = run(toy("a", "wait_for_import"), Case("b", "late:run", min_seconds=0), missing)
    assert statuses(lines) == {"a": "passed", "b": "passed", "c": "failed"}
    assert not lines["a"]["next_has_run"] and Path("ran").exists()
    assert "No module named 'not_installed'" in lines["c"]["error"]


def line(case, speed=None, status="passed", **fields):
    facts = {"device": "cuda", "card": "H100", "source_digest": "new", "tokens_per_second": speed}
    return {"case": case, "status": status} | facts | fields


def settled(*lines):
    return [verdict.strip() for verdict in verdicts.of(lines)[1:]]


def test_the_verdicts_state_the_goals_and_the_ratios_to_the_peers():
    assert settled(
        line("1b/pretrainer", 120, mfu=0.53),
        line("1b/pretrainer/fp8", 144),
        line("1b/torchtitan", 100),
        line("1b/torchtitan/fp8", 200, "failed"),
        line("1b/trainer", 60),
        line("1b/trainer/whole-graph", 80),
        line("llama-7b/pretrainer", 10, mfu=0.519, ranks=8),
        line("llama-7b/pretrainer/fp8", 13),
    ) == [
        "1b: MFU 53.0% in bf16, which meets the goal of 52%.",
        "1b: fp8 is 1.200x bf16, which MISSES the goal of 1.25.",
        "1b: in bf16, Pretrainer is 1.20x torchtitan, 1.50x trainer.",
        "1b: in fp8, Pretrainer is unsettled against torchtitan (1b/torchtitan/fp8: failed).",
        "llama-7b: MFU 51.9% in bf16 without transfers, which MISSES the goal of 52%.",
        "llama-7b: fp8 is 1.300x bf16, which meets the goal of 1.25.",
    ]


def test_an_option_must_be_clearly_better_and_as_exact_to_beat_the_default():
    documents, causal, checkpointing, graphs, loss, chunk = settled(
        line("documents/auto", 100, attention_backends=["varlen"]),
        line("documents/flex", 110),
        line("documents/flex/compile"),
        line("documents/dense", status="not_run"),
        line("1b/default", 100, attention_backends=["sdpa"]),
        line("causal/flash", 90),
        line("causal/cudnn", status="failed"),
        line("checkpointing/selective", 101),
        line("cuda-graphs/true", 100),
        line("loss/pretrainer", loss_seconds=0.04, weight_grad_error=0.003),
        line("loss/liger", loss_seconds=0.05, weight_grad_error=0.003),
        line("loss/cut-cross-entropy", loss_seconds=0.02, weight_grad_error=0.05),
        line("loss-chunk/8192", loss_seconds=0.03, weight_grad_error=0.003),
    )
    assert documents.endswith(
        "flex BEATS the default, auto (varlen), at 100 tokens/s; flex 1.10x, dense not_run."
    )
    assert "the default leads so far, auto (sdpa)" in causal
    assert "keep the default, false" in checkpointing
    assert graphs.endswith("unsettled (124m/default: not_run).")
    assert "keep the default" in loss and "cut-cross-entropy 0.50x but inexact" in loss
    assert "8192 BEATS the default" in chunk


def test_a_rerun_is_compared_with_earlier_results_of_the_same_source_only():
    earlier = [line("1b/pretrainer", 120, mfu=0.5), line("1b/plain", 10, source_digest="old")]
    rerun = [line("1b/pretrainer", status="not_run"), line("1b/torchtitan", 100)]
    assert settled(*earlier, *rerun)[1:] == ["1b: in bf16, Pretrainer is 1.20x torchtitan."]


@pytest.mark.parametrize("part", [2, 3, 4])
def test_every_measurement_counts_in_a_verdict(part):
    names = [case.name for case in cases.of_part(part, "cuda")]
    assert len(set(names)) == len(names)
    fields = dict.fromkeys(("mfu", "loss_seconds", "save_stall_seconds", "peak_memory_bytes"), 1)
    fields |= {"attention_backends": [], "workload": {"seq_len": 1}}
    fields["resolved"] = dict.fromkeys(("keep_gathered", "defer_reduce", "micro_batch_size"))
    lines = {name: line(name, 100, **fields) for name in names}
    everything = settled(*lines.values())
    assert not [verdict for verdict in everything if "unsettled" in verdict]
    for name in {x for x in names if not x.endswith("/compile")} - {"llama-70b", "kill-and-resume"}:
        faster = lines[name] | {"tokens_per_second": 200} | dict.fromkeys(list(fields)[:4], 2)
        assert settled(*(lines | {name: faster}).values()) != everything, name


def test_part_1_finds_every_file_of_gpu_tests(monkeypatch):
    def files():
        return {case.arguments.get("file") for case in cases.of_part(1, "cuda")} - {None}

    assert files() == {path.name for path in cases.GPU_TESTS.glob("test_*.py")}
    monkeypatch.setattr(cases, "GPU_TESTS", Path.cwd())
    Path("test_new_kernel.py").touch()
    assert "test_new_kernel.py" in files()


def test_cases_are_selected_by_pattern_and_keep_their_order():
    speed = cases.of_part(2, "cuda")
    selected = cases.select(speed, ["124m/plain", "1b/plain*"])
    assert [case.name for case in selected] == ["1b/plain/compile", "124m/plain", "1b/plain"]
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
    monkeypatch.setattr(wheels, "PEERS", ())
    monkeypatch.setattr(wheels, "_download", download)
    Path("installed.txt").write_text("# a comment\nthere.already==2.0\n")
    folder, installed = Path("wheels"), wheels.read_names(Path("installed.txt"))
    assert wheels.install(folder, Path("site")) == []
    wheels.pack(folder, wheels.Target("3.7", platform.machine()), installed, 1e6)
    assert wheels.install(folder, Path("site")) == []
    here = wheels.Target(".".join(platform.python_version_tuple()[:2]), platform.machine())
    wheels.pack(folder, here, installed, 1e6)
    assert wheels.install(folder, Path("site")) == [Path("site")]
    assert sorted(path.name for path in Path("site").glob("*.py")) == ["inner.py", "top.py"]


def test_a_peer_that_cannot_be_packed_is_left_out_with_its_dependencies(monkeypatch, capsys):
    needs = {"broken": ["its-own", "absent"], "large": ["x" * 9999], "torchtitan": ["datasets"]}

    def download(name, folder, python, machine):
        if name == "absent":
            raise wheels.CannotPack("There is no such wheel.")
        return write_wheel(folder, name, *needs.get(name, []))

    monkeypatch.setattr(wheels, "_project_requirements", list)
    monkeypatch.setattr(wheels, "PEERS", ("broken", "large", "torchtitan"))
    monkeypatch.setattr(wheels, "_download", download)
    wheels.pack(Path("wheels"), wheels.Target("3.12", "x86_64"), {"x" * 9999}, max_bytes=5000)
    packed = sorted(path.name for path in Path("wheels").glob("*.whl"))
    assert [name.partition("-")[0] for name in packed] == ["torchdata", "torchtitan", "tyro"]
    assert sorted(wheels.read_manifest(Path("wheels"))["wheels"]) == packed
    output = capsys.readouterr().out
    assert "There is no such wheel." in output and "It does not fit." in output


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
    assert " llama-70b kill-and-resume" in done.stdout.partition("--cases")[2]
