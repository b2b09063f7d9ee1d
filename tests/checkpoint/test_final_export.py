"""The export reads each weight once, and ranks with nothing left to do do not wait for it."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from socket import create_server

import pytest

from pretrainer.core import storage
from pretrainer.core.errors import PretrainerError
from pretrainer.model_io.mapping.state_dict import Link
from pretrainer.model_io.save.export import export_model
from pretrainer.models.build import build_on_meta
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.train import TEMPLATE_ROLES, train_tokenizer

from support import (
    ENCODERS,
    FAMILIES,
    SEQ2SEQ,
    command,
    random_model,
    stories,
    thorough,
    train,
    train_args,
)

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def tokenizer_with_cls():
    return train_tokenizer(stories(50), "bpe", 300, ["mask", *TEMPLATE_ROLES])


def export_once(model, tokenizer):
    reads = Counter()

    def read(name):
        reads[name] += 1
        return model.weights()[name]

    meta = build_on_meta(model.arch)
    difference = export_model(
        meta, Processor(tokenizer), Path("out"), {}, read=read, read_once=True
    )
    return difference, reads


@pytest.mark.parametrize(
    "family", ["llama", *thorough("bloom", *FAMILIES[::2], *ENCODERS, *SEQ2SEQ)]
)
def test_the_logit_check_reads_no_weight_again(family, tokenizer_with_cls):
    model = random_model(family, vocab_size=300)
    difference, reads = export_once(model, tokenizer_with_cls)
    assert difference < 1e-3 and reads.keys() == model.weights().keys()
    assert all(count == 1 for name, count in reads.items() if not name.endswith("bias"))


def test_it_still_notices_a_wrong_conversion(tokenizer_with_cls, monkeypatch):
    to_hf = Link.to_hf
    monkeypatch.setattr(Link, "to_hf", lambda *args: to_hf(*args).flip(0))
    with pytest.raises(PretrainerError, match="differs from the trained one"):
        export_once(random_model("llama", vocab_size=300), tokenizer_with_cls)
    assert not Path("out").exists()


# Rank 0 records whether rank 1 is still alive during the export, which then fails if told to.
SCRIPT = """
import os, pathlib, sys, time
import pretrainer
from pretrainer.cli.main import main
from pretrainer.core import storage
from pretrainer.core.errors import PretrainerError
from pretrainer.training import finish

rank, export = os.environ["RANK"], finish.export_run

def watched_export(*args):
    deadline = time.monotonic() + float(os.environ["PATIENCE"])
    while not os.path.exists("returned-1") and time.monotonic() < deadline:
        time.sleep(0.05)
    pathlib.Path("left").write_text(str(os.path.exists("returned-1")))
    if os.environ["MODE"] == "fail":
        raise PretrainerError("The export broke.")
    export(*args)

finish.export_run = watched_export
status = 0
if os.environ["MODE"] == "api":
    assert os.path.exists(pretrainer.train(None, *sys.argv[2:])["model"])
else:
    status = main([*sys.argv[1:], "--json"])
pathlib.Path(f"returned-{rank}").touch()
sys.exit(status)
"""


@pytest.mark.thorough
def test_ranks_leave_unless_they_need_the_export_or_repeat_it(corpus):
    def launch(out, mode, patience):
        Path("returned-1").unlink(missing_ok=True)
        with create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env |= {"MODE": mode, "PATIENCE": str(patience), "GLOO_SOCKET_IFNAME": "lo"}
        args = train_args(corpus, out, "train.steps=2", "parallel.shard=true")
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", SCRIPT, *args], env=env | {"RANK": x}, stdout=subprocess.PIPE
            )
            for x in "01"
        ]
        output, _ = (rank.communicate(timeout=200)[0] for rank in ranks)
        return [rank.returncode for rank in ranks], Path("left").read_text() == "True", output

    statuses, left, output = launch("run", "fail", 60)
    assert (statuses, left) == ([1, 0], True) and "The export broke" in json.loads(output)["error"]
    statuses, left, output = launch("run", "command", 1)
    assert (statuses, left) == ([0, 0], False) and json.loads(output)["resumed_from"] == 2
    assert Path("run/model/model.safetensors").exists()
    assert launch("script", "api", 1)[:2] == ([0, 0], False)


@pytest.mark.thorough
def test_a_remote_checkpoint_is_verified_after_its_only_download(corpus, monkeypatch):
    url = f"memory://{Path.cwd().name}/run"
    train(corpus, url, "train.steps=3", "checkpoint.every=1", "train.stop_at=2")
    newest = storage.locate(url) / "checkpoints/step-2/model.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4] + b"rot!")
    monkeypatch.delattr(storage, "_read_range")  # nothing else reads from the store
    result = command("export", url, "out", "--json")
    assert json.loads(result.out)["step"] == 1 and f"{newest} does not match" in result.err
