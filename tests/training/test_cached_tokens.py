"""Pruning the cache spares the data of a run that may still resume."""

import shutil
from pathlib import Path

import pytest

from support import stories, succeed, train_args


@pytest.mark.integration
def test_a_stopped_run_keeps_its_tokens_until_it_finishes_or_is_deleted():
    def kept(*flags):
        entries = succeed("cache", "prune", "--all", "--dry-run", *flags)["kept"]
        runs = [run for x in entries if x["kind"] == "tokens" for run in x["stopped_runs"]]
        return {Path(run).name for run in runs if Path(run).parent == Path.cwd()}

    Path("a.txt").write_text("\n".join(stories(40)))
    keys = ["train.steps=2", "checkpoint.export=false"]
    for out in ("first", "second"):
        succeed(*train_args("a.txt", out, *keys, "train.stop_at=1"))
    assert kept() == {"first", "second"}
    assert kept("--include-stopped") == set()
    shutil.rmtree("second")
    assert kept() == {"first"}
    assert succeed(*train_args("a.txt", "first", *keys))["finished"]
    assert kept() == set()
