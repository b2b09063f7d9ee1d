"""A run on Python objects equals the run on files, and resumes in every way that one does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import pretrainer
from pretrainer import UserError

from support import assert_same_run, random_hf_model, refused, stories, succeed, write_jsonl

pytestmark = pytest.mark.integration
datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
TEXTS = stories(80)
KEYS = ["data.seq_len=32", "train.batch_size=4", "train.device=cpu", "train.steps=4"]


@pytest.fixture(scope="module")
def files(tokenizer, tmp_path_factory):
    """A folder with a model, a corpus and a finished run on them."""
    folder = tmp_path_factory.mktemp("files")
    random_hf_model("llama", folder / "base", tokenizer)
    write_jsonl(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    config = {"model.path": folder / "base", "data.train": folder / "texts.jsonl"}
    pretrainer.train(config | {"out": folder / "run"}, *KEYS)
    return folder


def objects(files, out="run"):
    model = transformers.AutoModelForCausalLM.from_pretrained(files / "base")
    data = datasets.Dataset.from_dict({"text": TEXTS})
    return {"model.path": model, "data.train": data, "out": out}


def test_a_run_resumes_with_equal_objects_and_refuses_changed_ones(files, empty_cache):
    pretrainer.train(objects(files), *KEYS, "train.stop_at=2")
    shutil.rmtree(empty_cache)
    with pytest.raises(UserError, match=r"the text of python://\w+/list has changed"):
        pretrainer.train(objects(files) | {"data.train": TEXTS[1:]}, *KEYS)
    changed = objects(files)
    changed["model.path"].lm_head.weight.data[0, 0] += 1
    with pytest.raises(UserError, match=r"model\.path is a model with other weights"):
        pretrainer.train(changed, *KEYS)
    equal = objects(files) | {"data.train": pandas.DataFrame({"text": TEXTS})}
    torch.set_default_dtype(torch.bfloat16)  # as an earlier cell may have
    try:
        with torch.no_grad():
            assert pretrainer.train(equal, *KEYS)["resumed_from"] == 2
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run(Path("run"), files / "run")
    training = json.loads(Path("run/model/pretrainer.json").read_text())["training"]
    assert (training["base"], training["data"][0]["name"]) == ("base", "DataFrame")
    for path in (*Path("run/model").iterdir(), Path("run/report.html")):
        assert b"python://" not in path.read_bytes()
        assert str(files).encode() not in path.read_bytes()


def test_the_command_resumes_a_moved_run_after_the_cache_was_pruned(files, empty_cache):
    pretrainer.train(objects(files), *KEYS, "train.stop_at=2")
    shutil.copy("run/config.yaml", "copy.yaml")
    Path("run").rename("moved")
    pretrainer.prune_cache(everything=True, include_stopped=True)
    assert not list(empty_cache.glob("objects/*"))
    assert "Pass the object from Python again" in refused("train", "copy.yaml")
    assert succeed("train", "moved/config.yaml")["resumed_from"] == 2
    assert_same_run(Path("moved"), files / "run")
    assert os.name == "nt" or not any(
        x.stat().st_mode & 0o077 for x in Path("moved/objects").iterdir()
    )
    Path("moved/notes.txt").write_text("The user's own file.\n")
    assert succeed("prepare", "data.train=moved")["records"] == 1


@pytest.mark.thorough
def test_an_adapter_finds_its_base_in_the_run(files, empty_cache):
    peft = pytest.importorskip("peft")
    pretrainer.train(objects(files), *KEYS, "model.lora.rank=2", "optim.lr=0.01")
    shutil.rmtree(empty_cache)
    pretrainer.export("run", "adapter", adapter=True)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokens = torch.arange(2, 14)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
def test_a_grid_and_predict_take_objects(tokenizer):
    model = random_hf_model("bert", "base", tokenizer, "MaskedLM")
    rows = [(text, "wet" if "tide" in text else "dry") for text in TEXTS]
    config = {"tokenizer.path": pretrainer.load_tokenizer("base"), "data.valid": rows[60:]}
    grid = {"model.path": [model], "data.train": [rows[:30], rows[:60]]}
    config |= {"out": "grid", "data.train": rows}
    assert len(pretrainer.finetune("classifier", config, *KEYS, grid=grid)["trials"]) == 2
    file = write_jsonl("new.jsonl", [{"text": text} for text in TEXTS[:5]])
    ours, expected = (pretrainer.predict("grid", x, logits=True) for x in (TEXTS[:5], file))
    assert ours["text"] == expected["text"]


@pytest.mark.thorough
def test_a_run_on_an_object_store_resumes_and_uploads_no_data(files, empty_cache, s3):
    pretrainer.train(objects(files, "s3://bucket/run"), *KEYS, "train.stop_at=2")
    assert not [name for name in s3.find("bucket") if "objects" in name]
    pretrainer.prune_cache(everything=True)
    s3.get("bucket/run/config.yaml", "config.yaml")
    assert succeed("train", "config.yaml")["resumed_from"] == 2
    s3.get("bucket/run", "run", recursive=True)
    assert_same_run(Path("run"), files / "run")


PROGRAM = """
import json, sys, pretrainer, transformers
base, texts, *keys = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base)
data = [json.loads(line)["text"] for line in open(texts)]
pretrainer.train({"model.path": model, "data.train": data, "out": "run"}, *keys)
"""


@pytest.mark.thorough
def test_two_ranks_start_without_a_script_and_resume_under_torchrun(files, empty_cache):
    base, texts = files / "base", files / "texts.jsonl"
    two = "parallel.processes=2"
    succeed("train", f"model.path={base}", f"data.train={texts}", "out=expected", *KEYS, two)
    command = [sys.executable, "-c", PROGRAM, base, texts, *KEYS, two, "train.stop_at=2"]
    subprocess.run(command, check=True, timeout=300)
    shutil.rmtree(empty_cache)
    Path("train.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "train.py", base, texts, *KEYS], check=True, timeout=300)
    assert_same_run(Path("run"), Path("expected"))
