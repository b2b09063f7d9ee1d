"""`doctor` passes on this machine, and names each fault that is planted, with its fix."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pretrainer
from pretrainer.diagnostics import cluster, compute, disks
from pretrainer.diagnostics.results import Context, Finding, merge_findings, run_check
from pretrainer.parallel import network, process_group
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training.load_config import load_config

from support import command, succeed

NAMES = ["devices", "precision", "attention", "compilation", "network", "collectives"]
NAMES += ["bandwidth", "ranks", "open_files", "cache", "out"]
QUICK = ["doctor", "train.compile=false", "train.device=cpu"]


def finding(check, *keys):
    return run_check(
        check, Context(load_config(None, keys, data=False), torch.device("cpu"), SINGLE_PROCESS)
    )


def failures(result):
    return {check["name"]: check for check in result["checks"] if not check["ok"]}


@pytest.mark.integration
def test_two_processes_pass_and_leave_nothing_behind():
    result = succeed(*QUICK, "parallel.processes=2", "out=runs/first")
    assert result["ok"] and result["ranks"] == 2 and not os.listdir()
    assert [check["name"] for check in result["checks"]] == NAMES
    assert [check["name"] for check in result["checks"] if check["skipped"]] == ["compilation"]


@pytest.mark.integration
def test_a_failure_is_printed_with_its_fix_and_exits_with_1():
    Path("file").touch()
    result = command(*QUICK, "out=file/run")
    assert result.status == 1 and "Error: 1 check failed: out." in result.err
    assert "FAILED  out " in result.out and "Fix: Set `out` to" in result.out
    assert list(failures(pretrainer.doctor(None, *QUICK[1:], "out=file/run"))) == ["out"]


@pytest.mark.integration
def test_a_cache_that_is_a_file_fails_only_the_cache_check(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PRETRAINER_CACHE", "file")
    assert list(failures(pretrainer.doctor(None, *QUICK[1:]))) == ["cache"]


class SecondRank(Comm):
    """Rank 0 has written the file `probe` into the folder above its `out`."""

    rank, size = 1, 2

    def __init__(self):
        self._sent = iter(["probe", 1])

    def broadcast_object(self, make):
        return next(self._sent)


@pytest.mark.parametrize(("out", "ok"), [("shared/run", True), ("own/run", False)])
def test_each_rank_checks_that_out_is_on_a_shared_disk(out, ok, monkeypatch):
    monkeypatch.setattr(disks, "SECONDS_TO_APPEAR", 0)
    for name in ("shared", "own"):
        Path(name).mkdir()
    Path("shared/probe").touch()
    config = load_config(None, [f"out={out}"], data=False)
    _, fix, _ = run_check(disks.OUT, Context(config, torch.device("cpu"), SecondRank()))
    assert fix is None if ok else "all machines share" in fix


@pytest.mark.integration
def test_a_rank_that_cannot_reach_rank_0_reports_the_address(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    for name, value in {"WORLD_SIZE": 2, "RANK": 1, "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(process_group, "MIN_JOIN_SECONDS", 0)
    result = command(*QUICK, "parallel.timeout=1", "--json")
    ((name, check),) = failures(json.loads(result.out)).items()
    assert name == "network" and f"127.0.0.1:{port}" in check["detail"] and result.status == 1
    assert "MASTER_ADDR" in check["fix"] and "a job of 2 ranks" in result.out


@pytest.mark.integration
def test_ranks_that_cannot_connect_still_get_the_other_checks(monkeypatch):
    monkeypatch.setenv(network.GLOO_INTERFACE, "absent0")
    result = command(*QUICK, "parallel.processes=2", "--json")
    ((name, check),) = failures(json.loads(result.out)).items()
    assert (result.status, name) == (1, "network") and "GLOO_SOCKET_IFNAME" in check["fix"]


@pytest.mark.thorough
def test_under_torchrun_one_rank_prints_and_compilation_is_tried():
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    line += ["--local-addr=127.0.0.1", "-m", "pretrainer", "doctor", "train.device=cpu", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["ranks"] == 2, done.stderr
    assert [check["name"] for check in result["checks"] if check["skipped"]] == ["out"]


@pytest.mark.integration
def test_a_compiler_that_fails_is_named(monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    detail, fix, _ = finding(compute.COMPILATION)
    assert detail == "no working C++ compiler" and "train.compile=false" in fix


@pytest.mark.parametrize("wrong", [lambda x: 1.1 * x, lambda x: x * torch.nan])
def test_a_kernel_with_wrong_results_is_found(wrong, monkeypatch):
    sdpa = compute.F.scaled_dot_product_attention
    monkeypatch.setattr(
        compute.F, "scaled_dot_product_attention", lambda *x, **y: wrong(sdpa(*x, **y))
    )
    detail, fix, _ = finding(compute.ATTENTION)
    assert "Attention by PyTorch's default is wrong" in detail and fix


@pytest.mark.integration
@pytest.mark.skipif(torch.cuda.is_available() or os.name == "nt", reason="needs a CPU alone")
def test_a_gpu_that_pytorch_cannot_use_is_found(monkeypatch):
    assert "finds no cuda device" in finding(compute.DEVICES, "train.device=cuda").detail
    Path("nvidia-smi").write_text("#!/bin/sh\necho NVIDIA H200\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    detail, fix, _ = finding(compute.DEVICES)
    assert "The driver lists NVIDIA H200" in detail and "CUDA build" in fix
    assert finding(compute.DEVICES, "train.device=cpu").fix is None


def test_a_low_limit_on_open_files_is_found(monkeypatch):
    monkeypatch.setattr(network, "raise_open_file_limit", lambda: 64)
    assert "ulimit -Hn" in finding(cluster.OPEN_FILES).fix


@pytest.mark.parametrize(
    ("check", "out", "expected"),
    [
        (disks.CACHE, "run", "PRETRAINER_CACHE"),
        (disks.OUT, "run", "`out`"),
        (disks.OUT, "memory://bucket/run", "TMPDIR"),
    ],
)
def test_a_full_disk_is_found(check, out, expected, monkeypatch):
    assert finding(check, f"out={out}").fix is None
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    detail, fix, _ = finding(check, f"out={out}")
    assert "1 MB free" in detail and expected in fix


def test_the_ranks_that_fail_are_named_with_their_machines():
    findings = [Finding("fine"), Finding("slow", "Mend it."), Finding("fine")]
    result = merge_findings("ranks", findings, ["a", "b", "c"])
    assert (result["ok"], result["failed_ranks"]) == (False, [1])
    assert (result["detail"], result["fix"]) == ("slow (rank 1 on b)", "Mend it.")
