"""The watchdog names the rank that has died or whose GPU hangs, even if it is not a monitor."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pretrainer.parallel.hangs import DeviceProgress, mark_blocks, thread_stack
from pretrainer.parallel.watchdog import Heartbeat, describe_hang

from support import random_model, train_args


def test_the_stack_of_another_thread_is_the_one_that_python_reports():
    def wait_for_stack(pool):
        return pool.submit(thread_stack, threading.get_ident()).result(), sys._getframe().f_lineno

    with ThreadPoolExecutor(1) as pool:
        stack, line = wait_for_stack(pool)
    assert (__file__, str(line), "wait_for_stack") in stack
    assert "thread_stack" not in [function for _, _, function in stack]


def test_device_progress_stops_at_the_first_unfinished_event(monkeypatch):
    events = []

    def event():
        events.append(SimpleNamespace(done=False, record=lambda: None))
        events[-1].query = lambda own=events[-1]: own.done
        return events[-1]

    monkeypatch.setattr(torch.cpu, "Event", event)
    progress = DeviceProgress(torch.device("cpu"))
    for step in (None, 7, None, 8):
        progress.mark(step)
    seen = [progress.poll()]
    for each in events:
        each.done = True
        seen.append(progress.poll())
    assert seen == [(0, 0), (1, 0), (2, 7), (3, 7), (4, 8)]


def test_blocks_mark_progress_in_forward_and_backward_only_when_training():
    model, marks, tokens = random_model("llama"), [], torch.zeros(1, 4, dtype=torch.long)
    mark_blocks(model.blocks().values(), lambda: marks.append(1))
    with torch.no_grad():
        model({"inputs": tokens, "labels": tokens})
    loss = model({"inputs": tokens, "labels": tokens})["lm"].loss
    assert len(marks) == 2
    loss.backward()
    assert len(marks) == 4


def beats(marks):
    """As on GPUs, every host has queued its step and waits at the same line."""
    return {
        rank: Heartbeat(
            1, count, 41, False, 90, False, "_report at loop.py:1", f"process 1 on n{rank}"
        )
        for rank, count in enumerate(marks)
    }


def test_the_gpu_that_is_behind_is_named_though_all_hosts_look_alike():
    message = describe_hang(beats([500, 500, 499, 500]), 600)
    assert message.startswith("Rank 2 (process 1 on n2) made no progress for 600 seconds")
    assert "last finished step 41" in message
    assert "none lags" in describe_hang(beats([500] * 4), 600)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals")
@pytest.mark.parametrize("fault", ["kill", "freeze", "hang"])
def test_the_monitoring_ranks_report_a_failed_rank_once(fault, corpus):
    """The ranks are started as under Slurm, where no launcher says which of them has died."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "4"}
    keys = ["objective=faulty", "train.steps=30", "parallel.timeout=15"]
    line = [
        sys.executable,
        Path(__file__).with_name("faults.py"),
        *train_args(corpus, "run", *keys),
    ]
    environment = os.environ | shared | {"FAULT": f"2:3:{fault}"}
    ranks = [
        subprocess.Popen(
            line, env=environment | {"RANK": str(n)}, stderr=subprocess.PIPE, text=True
        )
        for n in range(4)
    ]
    try:
        log = "".join(ranks[n].communicate(timeout=180)[1] for n in (0, 1, 3))
    finally:
        for process in ranks:
            process.kill()
    assert log.count("Error: ") == 1 and "Error: Rank 2 (process " in log, log
    assert [ranks[n].returncode for n in (0, 1, 3)] == [1, 1, 1]
