"""Frozen weights are stored once, and yet never lost or stale."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

import pretrainer
from pretrainer.checkpoint import store
from pretrainer.checkpoint.frozen import fingerprint
from pretrainer.core import storage
from pretrainer.core.files import DamagedFile
from pretrainer.parallel.shard_spec import ShardSpec
from pretrainer.training import checkpointer
from pretrainer.training.checkpointer import open_shards

from support import (
    assert_same_run,
    continue_args,
    continued,
    final_weights,
    random_hf_model,
    refused,
    succeed,
)

FROZEN = "model-frozen.safetensors"
LORA = ["model.lora=2", "train.steps=4", "checkpoint.every=1", "optim.lr=0.02"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 8), (4, 3), (5,), (2, 3, 2)])
def test_a_fingerprint_changes_with_any_bit_or_the_order_of_rows(shape, dtype):
    def of(values):
        return fingerprint({"x": ShardSpec.whole(shape).local_shard(values)})

    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    unaligned = torch.cat([values.new_zeros(1), values.flatten()])[1:].view(shape)
    nudged = values.clone()
    nudged.view(-1).view(torch.uint8)[-dtype.itemsize] ^= 1
    assert of(values) == of(values.clone()) and of(unaligned) != of(unaligned.add_(1))
    assert len({of(x) for x in (values, nudged, values.flip(0), -values, values.double())}) == 5


@pytest.fixture
def written(tokenizer, monkeypatch):
    """Make a base model, and list the names of the tensor files that this process writes."""
    random_hf_model("llama", "base", tokenizer)
    names, save = [], checkpointer.save_shards
    monkeypatch.setattr(
        checkpointer, "save_shards", lambda x, path: names.append(path.name) or save(x, path)
    )
    return names


def assert_exports(checkpoint, run):
    out = Path(f"export-{len(os.listdir())}")
    succeed("export", checkpoint, out / "model")
    torch.testing.assert_close(final_weights(out), final_weights(Path(run)), rtol=0, atol=0)


@pytest.mark.integration
def test_on_a_disk_they_are_written_once_and_every_checkpoint_is_complete(written, corpus):
    keys = [*LORA, "checkpoint.keep_weights=true", "checkpoint.background=true"]
    continued("base", corpus, "run", *keys, "train.stop_at=2")
    shutil.move("base", "moved")
    continued("base", corpus, "run", *keys)
    assert written.count(FROZEN) == 1 and written.count("model.safetensors") == 4
    copies = list(Path("run").rglob(FROZEN))
    assert len(copies) == 2 + 4 and len({path.stat().st_ino for path in copies}) == 1
    shutil.copytree("run/checkpoints/step-4", "elsewhere")
    shutil.rmtree("run/checkpoints")
    assert_exports("elsewhere", "run")


@pytest.mark.integration
def test_on_a_store_they_are_uploaded_once_and_kept_while_a_checkpoint_needs_them(written, corpus):
    class ChangesAFrozenWeight(pretrainer.Callback):
        def after_optimizer_step(self, run, step):
            if step == 4:
                run.model.get_parameter("encoder.norm.weight").data[0] = 7

    url = f"memory://{Path.cwd().name}/run"
    folder = storage.locate(url) / "checkpoints"
    args = continue_args("base", corpus, url, *LORA, "train.steps=5")[1:]
    pretrainer.train(None, *args, "train.stop_at=2")
    (first,) = storage.list_names(folder / "frozen")
    (folder / "frozen" / f"{'0' * 64}.safetensors").write_bytes(b"of a save that was killed")
    pretrainer.train(None, *args, "train.stop_at=3")
    assert written.count(FROZEN) == 1 and storage.list_names(folder / "frozen") == [first]
    assert not any(FROZEN in name for name in storage.list_files(folder))

    pretrainer.train(None, *args, "train.stop_at=4", callbacks=[ChangesAFrozenWeight()])
    assert len(storage.list_names(folder / "frozen")) == 2
    norms = [open_shards(folder / f"step-{n}", "model")["encoder.norm.weight"][0] for n in (3, 4)]
    assert norms[0] != 7 == norms[1]
    folder.fs.get(folder.parent.path, "downloaded", recursive=True)
    pretrainer.train(None, *args)
    (last,) = storage.list_names(folder / "frozen")
    assert last != first

    continued("base", corpus, "downloaded", *LORA, "train.steps=5")
    assert written.count(FROZEN) == 2 and Path("downloaded/checkpoints/step-5", FROZEN).exists()
    assert_exports(folder / "step-5", "downloaded")
    store.verify(
        store.link_weights(Path("downloaded/checkpoints/step-4"), Path("kept")), weights_only=True
    )
    shutil.copytree("downloaded/checkpoints/step-4", "alone")
    with pytest.raises(DamagedFile, match="needs its run's checkpoints/frozen folder beside it"):
        store.verify(Path("alone"))


@pytest.mark.integration
@pytest.mark.thorough
def test_a_damaged_file_is_refused_and_can_be_made_again(written, corpus):
    continued("base", corpus, "run", *LORA, "train.stop_at=2")
    path = Path("run/checkpoints/step-2", FROZEN)
    path.write_bytes(path.read_bytes()[:-4] + b"rot!")
    assert "train.stop_at=1, and copy" in refused(*continue_args("base", corpus, "run", *LORA))
    continued("base", corpus, "again", *LORA, "train.stop_at=1")
    shutil.copyfile(Path("again/checkpoints/step-1", FROZEN), path)
    assert continued("base", corpus, "run", *LORA)["resumed_from"] == 2
    continued("base", corpus, "again", *LORA)
    assert_same_run(Path("run"), Path("again"))


@pytest.mark.integration
@pytest.mark.thorough
def test_they_survive_deleted_checkpoints_and_a_disk_without_links(written, corpus, monkeypatch):
    class DeletesACheckpoint(pretrainer.Callback):
        def on_checkpoint(self, run, step, path):
            if step == 2:
                shutil.rmtree(path)

    def no_link(*args):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", no_link)
    args = continue_args("base", corpus, "run", *LORA)[1:]
    pretrainer.train(None, *args, callbacks=[DeletesACheckpoint()])
    assert written.count(FROZEN) == 2
    assert_exports("run/checkpoints/step-4", "run")


@pytest.mark.integration
@pytest.mark.thorough
@pytest.mark.parametrize("remote", [False, True])
def test_they_resume_under_other_layouts(remote, written, corpus, request):
    out = "s3://bucket/run" if remote else "run"
    if remote:
        request.getfixturevalue("s3")
    keys = [*LORA, "train.steps=6"]
    sharded = "parallel={processes: 2, shard: true}"
    continued("base", corpus, out, *keys, sharded, "train.stop_at=2")
    continued("base", corpus, out, *keys, "train.stop_at=3")
    continued("base", corpus, out, *keys, sharded)
    files = storage.list_files(storage.locate(out) / "checkpoints")
    assert sum("frozen" in name for name in files) == (2 if remote else 4)
    continued("base", corpus, "whole", *keys)
    succeed("export", out, "copy/model")
    weights = final_weights(Path("copy")), final_weights(Path("whole"))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
    succeed("export", out, "adapter", "--adapter")


@pytest.mark.integration
@pytest.mark.thorough
def test_a_resume_needs_no_room_for_them(written, corpus, monkeypatch):
    continued("base", corpus, "run", *LORA, "train.stop_at=1")
    usage = shutil.disk_usage(".")._replace(
        free=Path("run/checkpoints/step-1", FROZEN).stat().st_size // 2
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "one checkpoint needs" in refused(*continue_args("base", corpus, "new", *LORA))
    assert continued("base", corpus, "run", *LORA)["finished"]
