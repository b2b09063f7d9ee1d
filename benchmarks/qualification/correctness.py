"""The cases of part 1: the tests in tests/gpu, and `pretrainer doctor`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from qualification.environment import ROOT
from qualification.worker import Job


class _Recorder:
    """A pytest plugin that keeps one shard of the tests, and records each outcome at once."""

    def __init__(self, job: Job, shard: int, shards: int) -> None:
        self.job = job
        self.shard = shard
        self.shards = shards
        self.counts = {"passed": 0, "failed": 0, "skipped": 0, "not_run": 0}
        self.failures: dict[str, str] = {}
        self.skip_reasons: set[str] = set()

    @pytest.hookimpl(trylast=True)  # after `-k` has made its selection
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.shard :: self.shards]
        self.counts["not_run"] = len(items)
        self.job.record(tests=self.counts)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, flush=True)
        if report.skipped:
            self.skip_reasons.add(report.longrepr[2].removeprefix("Skipped: "))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        self.counts[report.outcome] += 1
        if report.when != "teardown":
            self.counts["not_run"] -= 1
        if report.skipped:
            self.skip_reasons.add(report.longrepr[2].removeprefix("Skipped: "))
        if report.failed:
            # pytest prints failures only at its end, which a case that is killed never reaches.
            print(f"\n{report.longreprtext}\n{report.capstderr[-3000:]}", flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            self.failures[report.nodeid] = crash.message[:300] if crash else ""
            first = next(iter(self.failures)).rpartition("::")[2]
            self.job.record(failures=self.failures, error=f"The first failure is {first}.")
        self.job.record(tests=self.counts)


def run_tests(job: Job, file: str, keywords: str, shard: int, shards: int) -> None:
    os.environ["PRETRAINER_TEST_DEVICE"] = job.device
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whichever the node happens to have
    recorder = _Recorder(job, shard, shards)
    arguments = [str(ROOT / "tests" / "gpu" / file), "-m", "", "-k", keywords, "--verbose"]
    arguments += ["--tb=short", "--no-summary", "--capture=sys", "-p", "no:cacheprovider"]
    arguments += [f"--basetemp={Path('pytest').absolute()}"]
    status = pytest.main(arguments, plugins=[recorder])
    if recorder.failures:
        raise AssertionError(job.fields["error"])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        job.record(reason="; ".join(sorted(recorder.skip_reasons)) or "No test falls to this case.")
        return
    if status != pytest.ExitCode.OK:
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(status).name}.")
    if not recorder.counts["passed"]:
        job.record(reason="; ".join(sorted(recorder.skip_reasons)))


def run_doctor(job: Job) -> None:
    command = [sys.executable, "-m", "pretrainer", "doctor", f"train.device={job.device}", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    report = json.loads(done.stdout or "{}")
    job.record(checks=report.get("checks", []))
    if done.returncode or not report.get("ok"):
        failed = ", ".join(check["name"] for check in report.get("checks", []) if not check["ok"])
        raise RuntimeError(f"doctor ended with {done.returncode}: {failed or report.get('error')}")
