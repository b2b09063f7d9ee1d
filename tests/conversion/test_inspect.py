"""The report and the exit status of `inspect`."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pretrainer
from pretrainer.conversion import inspection

from pickled import archive, ops, saved
from support import command, succeed


def test_the_report_gives_a_command_that_works(sharded):
    folder = sharded.rename("-it's $(here)")
    report = command("inspect", "--", folder).out
    assert (
        "00002.bin (PyTorch zip archive, " in report and "4 files, 2 pickles: plain data" in report
    )
    args = shlex.split(report.rpartition("run: ")[2])
    assert command(*args[1:]).status == 0
    assert pretrainer.inspect(args[-1])["pickles"] == 0


def test_tensors_are_listed():
    torch.save({f"w{n}": torch.ones(2, n, dtype=torch.bfloat16) for n in range(20)}, "a.pt")
    assert "w3  bfloat16 [2, 3]" in (short := command("inspect", "a.pt").out) and "8 more" in short
    assert "w19  bfloat16 [2, 19]" in command("inspect", "a.pt", "--tensors").out
    pretrainer.convert("a.pt", "out")
    converted, original = (
        pretrainer.inspect(x)["files"][Path(x).name] for x in ("out/a.safetensors", "a.pt")
    )
    assert converted["format"] == "safetensors" and converted["tensors"] == original["tensors"]
    assert converted["elements"] == 380


def test_fail_on_sets_the_exit_status():
    files = {"plain": saved(1), "unknown": saved(argparse.Namespace()), "code": saved(os.getcwd)}
    statuses = {}
    for name, content in (files | {"cut": saved(1)[:-1]}).items():
        Path(name).write_bytes(content)
        gates = [[], *(["--fail-on", level] for level in ("code", "unknown", "pickle"))]
        statuses[name] = [command("inspect", name, *gate).status for gate in gates]
    assert list(statuses.values()) == [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1], [2, 2, 2, 2]]
    result = json.loads(command("inspect", "code", "--fail-on", "code", "--json").out)
    assert "is met by code" in result["error"] and result["files"]["code"]["imports"]


def test_names_in_a_file_cannot_forge_lines_or_drive_the_terminal():
    forged = "\x1b[2J\nforged: plain data\u202e"
    Path("a.pt").write_bytes(archive(ops("x") + ops(forged) + b"\x93"))
    report = command("inspect", "a.pt").out
    assert r"x.\x1b[2J\nforged: plain data\u202e (unknown)" in report


def test_large_files_are_checksummed_only_when_asked(monkeypatch):
    monkeypatch.setattr(inspection, "ALWAYS_VERIFIED", 100)
    Path("a.pt").write_bytes(saved(torch.ones(4)).replace(b"\x80?" + b"\0\0\x80?" * 3, b"x" * 14))
    assert succeed("inspect", "a.pt")["files"]["a.pt"]["checksums"] == "unchecked"
    assert "bytes were not read" in command("inspect", "a.pt").out
    assert "fails its checksum" in command("inspect", "a.pt", "--verify").err


@pytest.mark.integration
def test_a_pretrainer_run_is_summarised_and_verified(trained):
    result = succeed("inspect", trained, "--fail-on", "pickle")
    assert (result["run"]["objective"], result["run"]["steps"]) == ("lm", 150)
    assert [saved["step"] for saved in result["run"]["checkpoints"]] == [100, 150]
    weights = load_file(trained / "model" / "model.safetensors")
    assert result["files"]["model/model.safetensors"]["tensors"].keys() == weights.keys()
    shutil.copytree(trained / "checkpoints" / "step-100", "step")
    content = Path("step/model.safetensors").read_bytes()
    Path("step/model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    damaged = command("inspect", "step")
    assert damaged.status == 2 and "does not match its recorded" in damaged.out


@pytest.mark.integration
@pytest.mark.parametrize("args", [["inspect", "source"], ["convert", "source", "out"]])
def test_no_heavy_library_is_loaded_and_nothing_is_unpickled(sharded, args):
    program = (
        "import sys; events = []; sys.addaudithook(lambda event, args: events.append(event));"
        f"from pretrainer.cli.main import main; assert main({args}) == 0;"
        "assert not {'torch', 'transformers', 'pydantic'} & sys.modules.keys();"
        "assert 'open' in events and 'pickle.find_class' not in events"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.integration
def test_the_linter_bans_pickles_in_the_source():
    root, calls = Path(__file__).parents[2], "import pickle\nimport torch\ntorch.load\ntorch.save\n"
    line = [sys.executable, "-m", "ruff", "check", "--stdin-filename", "src/pretrainer/new.py"]
    done = subprocess.run(line, cwd=root, input=calls, capture_output=True, text=True)
    assert done.stdout.count("is banned") == 3
