"""Tests how a sweep divides cores, memory, GPUs and Ray's nodes, and how it names its trials."""

import math
import os

import pytest
import torch

from pretrainer import UserError
from pretrainer.core.processes import cgroup_cpu_limit
from pretrainer.training.load_config import load_config
from pretrainer.training.sweep import checks, placement
from pretrainer.training.sweep.placement import Machine, Needs, Slot, capacity, divide
from pretrainer.training.sweep.ray_workers import cluster_slot
from pretrainer.training.sweep.trial import trial_name

GB = 2**30
FOUR_GPUS = Machine(32, 512 * GB, ("0", "1", "2", "3"))


def needs(device="cpu", processes=1, gigabytes=1, is_timed=False):
    return Needs(device, processes, gigabytes * GB, is_timed)


@pytest.mark.parametrize(
    ("machine", "trial", "at_once"),
    [
        (Machine(16), needs(), 16),
        (Machine(16), needs(processes=4), 4),
        (Machine(16, threads=8), needs(), 2),
        (Machine(2), needs(processes=4), 1),
        (Machine(16, 10 * GB), needs(gigabytes=3), 3),
        (Machine(16, 2 * GB), needs(gigabytes=3), 1),
        (Machine(16), needs(is_timed=True), 1),
        (Machine(16), needs("mps"), 1),
        (FOUR_GPUS, needs("cuda", is_timed=True), 4),
        (FOUR_GPUS, needs("cuda", processes=3), 1),
        (FOUR_GPUS, needs("cuda", gigabytes=200), 2),
    ],
)
def test_as_many_trials_run_as_fit(machine, trial, at_once):
    assert capacity(machine, trial) == at_once


def test_slots_are_equal_and_share_no_gpu_until_they_must():
    assert divide(Machine(16), needs(), 3) == [Slot(5)] * 3
    assert divide(Machine(16), needs(processes=2), 2) == [Slot(4, 2)] * 2
    pairs = divide(FOUR_GPUS, needs("cuda", processes=2), 3)
    assert [slot.gpus for slot in pairs] == [("0", "1"), ("2", "3"), ("0", "1")]
    with pytest.raises(UserError, match=r"parallel\.processes: a trial needs 8 GPUs"):
        divide(FOUR_GPUS, needs("cuda", processes=8), 1)


def test_only_visible_gpus_that_no_other_program_fills_are_used(monkeypatch):
    def memory(index):
        if index == 3:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
        return [79, 20, 78][index], 80

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 2, GPU-5f3c,1")
    assert placement.this_machine(checks._free_gpus()).gpus == ("7", "GPU-5f3c")


def test_a_ray_task_asks_for_what_a_node_can_give():
    nodes = [Machine(8), Machine(6), FOUR_GPUS]
    assert cluster_slot(nodes[:2], needs(), 2) == Slot(6)
    assert cluster_slot(nodes[:2], needs(), 4) == Slot(3)
    slot = cluster_slot(nodes, needs("cuda", processes=2), 9)
    assert (slot.threads, slot.processes, len(slot.gpus)) == (8, 2, 2)
    with pytest.raises(UserError, match="needs 1 CPU and 1 GPU on one node"):
        cluster_slot(nodes[:2], needs("cuda"), 1)


@pytest.mark.parametrize(
    ("keys", "is_timed"),
    [("", True), ("train.minutes=1", True), ("train.tokens=9", False), ("objective=ner", False)],
)
def test_the_default_budget_of_pretraining_counts_as_timed(keys, is_timed):
    assert placement.is_timed(load_config(None, keys.split(), data=False)) == is_timed


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_a_containers_cpu_quota_is_seen(tmp_path, line, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_cpu_limit(tmp_path) == cores


def test_any_value_gives_a_folder_of_its_own():
    assert trial_name({"optim.lr": "3e-5", "train.seed": 1}) == "optim.lr=3e-5,train.seed=1"
    assert trial_name({"optim.lr": 1e30}).startswith("optim.lr=1e30-")
    assert trial_name({"a": "1E+30", "b": ".5", "c": -1}).startswith("a=1e30,b=.5,c=-1-")
    values = ["../a", "..", "a", "A", "a.", "a b", "a/b", "a:b", "", "語料", "文本", "x" * 300]
    values += ["x" * 301, [1, 2], [12], [{"until": 0.8, "weights": [3, 1]}], None, True]
    values.append("https://me:hunter2@host/a.txt")
    names = [trial_name({"data.train": value}) for value in values]
    for name in names:
        os.mkdir(name.lower())  # which fails for a name that is taken, too long or has a slash
        assert not set(name) & set('\\:*?"<>|%[]{} ') and name[-1] != "." and "hunter2" not in name
    assert len(os.listdir()) == len(values)
