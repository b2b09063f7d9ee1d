"""Tests the throughput, MFU and memory metrics, and the profiler."""

import gzip
import json
import re
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from pretrainer.models.costs import Workload, count_block_parameters, count_flops
from pretrainer.nn.config import Kernels
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.training.load_config import load_config
from pretrainer.training.planning import device_profile
from pretrainer.training.planning.gpu_specs import datasheet_flops
from pretrainer.training.planning.kernel_choice import is_deterministic
from pretrainer.training.planning.speed import auto_workers
from pretrainer.training.run_dir.directory import read_manifest

from support import (
    assert_same_run,
    command,
    random_model,
    refused,
    step_lines,
    train,
    train_args,
)


@pytest.mark.integration
def test_each_step_has_its_speed_mfu_and_memory(corpus):
    log = command(*train_args(corpus, "run", "train.steps=4", "model.family=llama")).err
    lines, arch = step_lines(Path("run")), read_manifest(Path("run")).architecture
    # PaLM's count: 6 FLOPs for each weight that multiplies a token, and attention in full.
    weights = count_block_parameters(arch) + arch.vocab_size * arch.hidden_size
    flops = 6 * weights + 12 * arch.layers * arch.hidden_size * 32
    peak = device_profile.profile(torch.device("cpu")).flops["fp32"]
    for line in lines:
        assert line["mfu"] == pytest.approx(line["tokens_per_second"] * flops / peak, rel=1e-3)
        assert line["peak_memory_bytes"] > psutil.Process().memory_info().rss / 2
    assert lines[0]["tokens_per_second"] * lines[0]["seconds"] == pytest.approx(4 * 32, rel=0.1)
    first = f"lr {lines[0]['lr']:.3g}  grad norm {lines[0]['grad_norm']:.3g}"
    assert re.search(rf"step 1/4  loss \S+  {first}", log)
    report = Path("run/report.html").read_text()
    assert "<dt>MFU, of measured peak</dt>" in report and "waiting for data" in report


def test_the_flops_are_those_that_pytorch_counts():
    model = random_model("llama")
    model.set_kernels(Kernels(attention="eager"))
    tokens = torch.zeros(1, 48, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model({"inputs": tokens, "labels": tokens})["lm"].loss.backward()
    assert (
        count_flops(model.arch, Workload(48, 0, 48), full_attention=True)
        == counter.get_total_flops()
    )


@pytest.mark.integration
def test_a_slow_loader_shows_in_the_step_that_it_delays(corpus, monkeypatch):
    load = BatchSampler.load

    def slow(self, step, *args):
        time.sleep(0.25 if step == 2 else 0)
        return load(self, step, *args)

    monkeypatch.setattr(BatchSampler, "load", slow)
    result = train(corpus, "run", "train.steps=4", "train.stop_at=3")
    waits = [line["data_wait_seconds"] for line in step_lines(Path("run"))]
    assert waits[1] >= 0.25
    assert sum(waits) == pytest.approx(result["seconds_waiting_for_data"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-40GB", "fp16", 312),
        ("NVIDIA GeForce RTX 4090", "bf16", 165),
        ("Tesla V100-SXM2-32GB", "fp16", 125),
        ("Tesla V100-SXM2-32GB", "bf16", None),
        ("NVIDIA H100 80GB HBM3", "fp32", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA A10", "bf16", None),
    ],
)
def test_datasheet_flops_are_given_only_for_known_gpus_and_precisions(name, precision, teraflops):
    assert datasheet_flops(name, precision) == (teraflops and teraflops * 1e12)


def traced_steps(name):
    events = json.loads(gzip.decompress(Path("run/profile", name).read_bytes()))["traceEvents"]
    names = {event["name"] for event in events}
    assert {"optimizer", "load data"} <= names and any(x.startswith("aten::") for x in names)
    return sorted(name for name in names if re.fullmatch(r"step \d+", name))


@pytest.mark.integration
def test_the_profiler_records_its_steps_across_a_resume_and_changes_nothing(corpus):
    args = ["train.steps=6", "model.dropout=0.1"]
    train(corpus, "run", *args, "log.profile=[2,5]", "train.stop_at=3")
    train(corpus, "run", *args, "log.profile=[2,5]")
    assert traced_steps("steps-2-3-rank-00000.json.gz") == ["step 2", "step 3"]
    assert traced_steps("steps-4-5-rank-00000.json.gz") == ["step 4", "step 5"]
    assert len(list(Path("run/profile").iterdir())) == 2
    train(corpus, "plain", *args)
    assert_same_run(Path("run"), Path("plain"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("true", "as in log.profile=[10,12]"),
        ("[1,2,3]", "as in log.profile=[10,12]"),
        ("0", "a step from 1 on"),
        ("[3,2]", "write [2,3]"),
        ("9", "the run ends at step 4"),
    ],
)
def test_steps_that_cannot_be_profiled_are_refused(value, expected, corpus):
    assert expected in refused(*train_args(corpus, "run", "train.steps=4", f"log.profile={value}"))


@pytest.mark.integration
def test_determinism_is_off_on_cuda_unless_asked_for_or_kept_by_a_resume(trained, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H200")
    cuda, manifest = torch.device("cuda"), read_manifest(trained)
    default, asked = (load_config(None, x, data=False) for x in ([], ["train.deterministic=true"]))
    assert yaml.safe_load((trained / "config.yaml").read_text())["train"]["deterministic"] is True
    assert not is_deterministic(default, cuda, None) and is_deterministic(asked, cuda, None)
    assert not is_deterministic(default, cuda, manifest)  # which began on a CPU
    assert is_deterministic(default, cuda, manifest.replace(device="NVIDIA H200; 8 shards"))


def test_a_gpu_never_loads_on_the_training_thread():
    assert auto_workers("cuda", local_ranks=1024, decodes_media=False) == 1
    assert auto_workers("cpu", local_ranks=1, decodes_media=False) == 0
