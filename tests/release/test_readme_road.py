"""The README's lines from a folder to a chat in llama.cpp work as they are written."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from llama_cpp_server import program
from support import stories, succeed

README = Path(__file__).parents[2] / "README.md"
REPLY = "The ferry crosses the harbour."


def readme_lines():
    section = README.read_text(encoding="utf-8").partition("## From a folder to a chat")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def write_inputs():
    """Write Markdown files, web pages, a copy of one page, and chats that have one reply."""
    folder, texts = Path("documents"), stories(600)
    folder.mkdir()
    for number in range(60):
        paragraphs = texts[number::60]
        if number % 2:
            (folder / f"{number}.md").write_text("\n\n".join(paragraphs), encoding="utf-8")
        else:
            body = "".join(f"<p>{text}</p>" for text in paragraphs)
            page = f"<!doctype html><meta charset=utf-8><body><article>{body}</article>"
            (folder / f"{number}.html").write_text(page, encoding="utf-8")
    (folder / "copy.html").write_bytes((folder / "0.html").read_bytes())
    questions = [text.partition(". ")[0] + "." for text in texts]
    chats = [json.dumps({"prompt": question, "completion": REPLY}) for question in questions]
    Path("chats.jsonl").write_text("\n".join(chats), encoding="utf-8")


@pytest.mark.integration
def test_a_folder_becomes_a_model_that_chats_in_llama_cpp():
    *steps, (client, *options) = readme_lines()
    client = program(client)
    write_inputs()
    curated, *_, exported = [succeed(*argv[1:]) for argv in steps]
    assert (curated["read"], curated["kept"]) == (61, 60)
    assert exported["notes"] == [] and Path("Modelfile").exists()

    # The reply is sampled, so choose the likeliest token to make it certain.
    options += ["--offline", "--threads", "1", "--temp", "0"]
    typed = "No. 7000: A heron counts the tide.\n/exit\n"
    chat = subprocess.run(
        [client, *options], input=typed, capture_output=True, text=True, timeout=120, check=True
    )
    assert re.search(rf"(?m)^\W*{re.escape(REPLY)}$", chat.stdout), chat.stdout
