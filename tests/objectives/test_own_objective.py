"""Runs the code of the manual's page on custom objectives."""

import json
import math
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from support import spawn

pytestmark = pytest.mark.integration


def test_the_custom_objective_guide_runs(request):
    page = (request.config.rootpath / "docs/guides/custom-objective.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.S))
    assert blocks["python"].count("\n") <= 40
    Path("fim.py").write_text(blocks["python"])
    done = subprocess.run([sys.executable, "fim.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    model = AutoModelForCausalLM.from_pretrained("runs/fim/model")
    assert float(done.stdout) < 0.9 * math.log(model.config.vocab_size)

    ((group, entries),) = tomllib.loads(blocks["toml"])["project"]["entry-points"].items()
    Path("fim-1.dist-info").mkdir()
    Path("fim-1.dist-info/METADATA").write_text("Name: fim\nVersion: 1\n")
    Path("fim-1.dist-info/entry_points.txt").write_text(f"[{group}]\nfim = {entries['fim']}\n")
    args = [*blocks["sh"].split()[1:], "--json"]
    out, log = spawn(*args, env=os.environ | {"PYTHONPATH": "."}).communicate()
    texts = [example["text"] for example in json.loads(out).get("examples", [])]
    assert texts and all(re.search("<extra_id_0>.*<extra_id_1>", x, re.S) for x in texts), log
