"""The examples of CONTRIBUTING.md, applied to a copy of the source."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pretrainer

from support import stories

pytestmark = pytest.mark.integration

RUNNER = """
import sys
from pretrainer.cli.main import main

for line in sys.argv[1:]:
    assert main([*line.split()[1:], "--json"]) == 0
"""


def apply(kind, block):
    heading, _, body = block.partition("\n")
    path = Path(re.fullmatch(r"# (\S+\.py)(, at its end)?", heading)[1])
    assert path.exists() == (kind == "diff" or heading.endswith("end"))
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if kind == "diff":
        kept, added = (line[1:] for line in body.splitlines(keepends=True))
        assert text.count(kept) == 1
        text, body = text.replace(kept, kept + added), ""
    path.write_text(text + body, encoding="utf-8")


@pytest.mark.thorough
def test_the_examples_run(request):
    page = (request.config.rootpath / "CONTRIBUTING.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.partition("## Adding to")[2], re.S)
    shutil.copytree(Path(pretrainer.__file__).parent, "src/pretrainer")
    for kind, block in blocks:
        if kind != "sh":
            apply(kind, block)
    Path("books.txt").write_text("\n".join(stories(120)) + "\n", encoding="utf-8")
    rows = "".join(f"{len(text) / 50}\t{text}\n" for text in stories(60))
    Path("scores.tsv").write_text(f"label\ttext\n{rows}", encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, *(block for kind, block in blocks if kind == "sh")],
        env=os.environ | {"PYTHONPATH": "src"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    backwards, arcee, median = map(json.loads, done.stdout.splitlines())
    assert backwards["finished"] and 0 <= median["valid"]["close"] <= 1
    config = json.loads(Path(arcee["model"], "config.json").read_text())
    assert config["architectures"] == ["ArceeForCausalLM"]
    assert json.loads(Path("runs/arcee/run.json").read_text())["architecture"]["foreign"] is None
