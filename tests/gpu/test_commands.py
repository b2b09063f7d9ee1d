"""The commands around training give the same answers on the GPU as on the CPU."""

from pathlib import Path

import numpy as np
import pytest

from gpu_support import DEVICE, ON_DEVICE, SMALL_RUN, needs_gpu
from support import continued, corpus_for, losses, succeed, tiny, train
from task_files import task_args, task_file

pytestmark = needs_gpu


def on_both(*args):
    return (succeed(*args, "--device", device) for device in (DEVICE, "cpu"))


def test_generate(trained):
    on_gpu, on_cpu = on_both("generate", trained, "The ferry", "A", "--beams", 3)
    assert on_gpu == on_cpu


def test_chat(trained):
    keys = ["objective=sft", "data.seq_len=auto", "train.steps=30", ON_DEVICE]
    continued(trained / "model", corpus_for("sft"), "chat", *keys)
    on_gpu, on_cpu = on_both("chat", "chat", "The ferry", "--temperature", 0, "--max-new-tokens", 8)
    assert on_gpu == on_cpu


def test_eval(trained, corpus):
    on_gpu, on_cpu = on_both("eval", trained, "--data", corpus)
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], abs=0.01)


def test_fill_mask_and_embed(corpus):
    train(corpus, "run", "objective=mlm", "train.steps=100", ON_DEVICE)
    on_gpu, on_cpu = on_both("fill-mask", "run", "The ferry [MASK] the tide.", "--top-k", 1)
    (best,), (expected,) = on_gpu["masks"][0][0], on_cpu["masks"][0][0]
    assert best == expected | {"score": pytest.approx(expected["score"], abs=1e-3)}
    for name, device in (("gpu.npy", DEVICE), ("cpu.npy", "cpu")):
        succeed("embed", "run", "--lines", corpus, "--out", name, "--device", device)
    np.testing.assert_allclose(np.load("gpu.npy"), np.load("cpu.npy"), atol=1e-3)


@pytest.mark.parametrize("task", ["classifier", "ner"])
def test_predict(task):
    succeed(*task_args(task, "run", *tiny(ON_DEVICE)))
    data = task_file(task, "test")
    for name, device in (("gpu.tsv", DEVICE), ("cpu.tsv", "cpu")):
        succeed("predict", "run", "--data", data, "--out", name, "--device", device)
    assert Path("gpu.tsv").read_text() == Path("cpu.tsv").read_text()


def test_a_branch_with_no_changes_follows_its_parent(corpus):
    keys = [*SMALL_RUN, ON_DEVICE, "train.deterministic=true"]
    train(corpus, "run", *keys, "train.stop_at=6")
    succeed("branch", "run", "branch")
    train(corpus, "run", *keys)
    assert losses(Path("branch"))[-6:] == losses(Path("run"))[-6:]


def test_a_sweep_trains_what_single_runs_do(corpus):
    keys = [*SMALL_RUN, ON_DEVICE, "train.deterministic=true"]
    grid = ["--grid", "train.seed=[1, 2]"]
    succeed("sweep", f"data.train={corpus}", "out=grid", *tiny(*keys), *grid)
    train(corpus, "alone", *keys, "train.seed=2")
    assert losses(Path("grid/train.seed=2")) == pytest.approx(losses(Path("alone")), abs=1e-5)
