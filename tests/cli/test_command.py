"""The command's start-up, help, usage errors and progress output."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

import pretrainer
from pretrainer.cli.parser import build_parser

from support import COMMAND, refused, spawn, train_args

REPORT_HEAVY_IMPORTS = """
import sys
from pretrainer.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print("loaded:", sorted({"torch", "transformers"} & sys.modules.keys()))
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    "args",
    [
        ["--help"],
        ["train", "--help"],
        ["train", "data.train=a", "out=b", "train.stepz=1"],
        ["train", "data.train=missing.txt", "out=b"],
        ["prepare", "demo"],
    ],
    ids=" ".join,
)
def test_help_usage_errors_and_prepare_do_not_import_torch(args):
    done = subprocess.run(
        [sys.executable, "-c", REPORT_HEAVY_IMPORTS, *args], capture_output=True, text=True
    )
    assert done.stdout.endswith("loaded: []\n") and "Traceback" not in done.stderr


@pytest.mark.integration
def test_two_keys_are_enough_and_the_log_is_plain(corpus):
    process = spawn("train", "--json", f"data.train={corpus}", "out=run")
    out, log = process.communicate()
    assert process.returncode == 0, log
    result = json.loads(out)
    assert result["tokens_per_second"] == pytest.approx(result["tokens"] / result["seconds"])
    assert result["valid"].keys() >= {"loss", "perplexity", "bits_per_byte"}
    assert "tokens/s" in log and "\x1b" not in log and "Warning" not in log


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar(corpus):
    controller, terminal = os.openpty()
    args = train_args(corpus, "run", "train.steps=30", "train.stop_at=20")
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    process = subprocess.Popen([*COMMAND, *args], stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(controller, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "loss", "lr", "norm", "tokens/s", "left"))
    assert "…" not in shown.decode()  # nothing is cut off


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["trian"], "COMMAND: 'trian' is not a choice. Did you mean train?"),
        (["vocab", "biuld"], "Did you mean build?"),
        (
            ["embed", "run", "--device", "cdua"],
            "--device: 'cdua' is not a choice. Did you mean cuda?",
        ),
        (["train", "dem0"], "Did you mean demo?"),
        (["train", "demo", "--steps", "3"], "--steps"),
        (["eval", "run"], "--data"),
        (["generate", "./nowhere", "a"], "nowhere does not exist"),
        (["tokenizer", "train", "out", "--data", "a", "optim.lr=1"], "optim.lr"),
    ],
)
def test_a_wrong_command_line_gets_one_message(args, expected):
    assert expected in refused(*args)


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for inner in action.choices.values():
                yield from parsers(inner)


def test_every_argument_has_help():
    for parser in parsers(build_parser()):
        assert parser.format_help()
        for action in parser._actions:
            assert action.help or isinstance(action.choices, dict), (parser.prog, action.dest)


def test_every_public_name_resolves():
    assert all(callable(getattr(pretrainer, name)) for name in pretrainer.__all__)


def test_an_empty_folder_is_filled_and_not_replaced(corpus):
    before = os.stat(".").st_ino
    pretrainer.train_tokenizer(corpus, ".")
    assert os.stat(".").st_ino == before
    assert sorted(os.listdir(".")) == ["tokenizer.json", "tokenizer_config.json"]
