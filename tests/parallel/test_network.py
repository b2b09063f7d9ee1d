"""Tests the choice of gloo's network interface, rank discovery and the limit on open files."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import astuple

import pytest
import torch

from pretrainer.core.errors import UserError
from pretrainer.parallel import network
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.parallel.network import Route, choose_interface
from pretrainer.parallel.process_group import infer_local_ranks

from support import COMMAND, command, train_args

MACHINE = {"lo": ["127.0.0.1", "::1"], "docker0": ["172.17.0.1"], "ib0": ["10.1.0.7", "fd00::7"]}


@pytest.mark.parametrize(
    ("route", "store_address", "expected"),
    [
        (Route("10.1.0.7", "10.1.0.2"), "10.1.0.2", "ib0"),
        (Route("fd00::7", "fd00::2"), "fd00::2", "ib0"),
        # The store's own machine, whose name resolves to loopback there.
        (Route("127.0.0.1", "127.0.1.1"), "10.1.0.7", "ib0"),
        (Route("127.0.0.1", "127.0.1.1"), None, "lo"),  # all ranks are on one machine
        (Route("127.0.0.1", "127.0.1.1"), "203.0.113.9", None),  # behind address translation
        (None, None, None),
    ],
)
def test_the_interface_is_the_one_that_reaches_the_store(route, store_address, expected):
    assert choose_interface(route, store_address, MACHINE) == expected


def test_this_machine_reaches_itself_through_loopback():
    name = choose_interface(network.route_to("127.0.0.1", 1), None, network.interfaces())
    assert name.startswith("lo") and socket.if_nametoindex(name)


@pytest.mark.parametrize("user_value", [None, "eth7"])
def test_the_users_gloo_interface_wins_and_an_automatic_one_is_unset_afterwards(
    user_value, monkeypatch
):
    monkeypatch.setattr(os, "environ", {network.GLOO_INTERFACE: user_value} if user_value else {})
    with network.gloo_interface("ib0"):
        assert os.environ[network.GLOO_INTERFACE] == (user_value or "ib0")
    assert os.environ.get(network.GLOO_INTERFACE) == user_value


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", list(MACHINE)), ("ib,eth", ["ib0"]), ("^lo,docker", ["ib0"]), ("=ib", []), ("eth0", [])],
)
def test_nccl_socket_ifname_is_parsed_like_nccl_does(setting, expected):
    assert network.nccl_interfaces(setting, list(MACHINE)) == expected


@pytest.mark.integration
def test_a_wrong_interface_is_named_with_its_variable(corpus, monkeypatch):
    monkeypatch.setenv(network.GLOO_INTERFACE, "absent0")
    result = command(*train_args(corpus, "run", "parallel.processes=2"))
    assert result.status == 1 and result.err.count("Error: ") == 1
    assert "network interface absent0" in result.err and "Set GLOO_SOCKET_IFNAME" in result.err
    assert "resumes" not in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits")
def test_the_soft_limit_is_raised_to_the_hard_one():
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (before[1] // 2, before[1]))
        assert network.raise_open_file_limit() == before[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def two_machines():
    """Yield the command prefixes of two network namespaces, joined by a virtual cable."""
    names = [f"pretrainer-{os.getpid()}-{number}" for number in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    lines = [f"netns add {names[1]}"]
    lines += [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
    for number, name in enumerate(names, 1):
        lines += [f"-n {name} addr add 10.99.0.{number}/24 dev cable"]
        lines += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    try:
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["train", "doctor"])
def test_two_machines_connect_when_the_master_address_resolves_to_loopback(
    job, two_machines, corpus
):
    args = train_args(corpus, "run", "train.steps=3", "parallel.shard=true", "train.compile=false")
    shared = {x: y for x, y in os.environ.items() if x != network.GLOO_INTERFACE}
    shared |= {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "MASTER_PORT": "29511",
    }
    ranks = [
        subprocess.Popen(
            [*prefix, *COMMAND, job, *args[1:], "--json"],
            env=shared | {"RANK": str(rank), "MASTER_ADDR": address},
            stdout=subprocess.PIPE,
        )
        for rank, (prefix, address) in enumerate(
            zip(two_machines, ["127.0.1.1", "10.99.0.1"], strict=True)
        )
    ]
    try:
        printed = [process.communicate(timeout=240)[0].decode() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0] and not printed[1]
    assert json.loads(printed[0])["ranks"] == 2
    assert job == "train" or "through cable (10.99.0.1)" in printed[0]


def test_local_ranks_are_inferred_if_the_launcher_gives_none(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "3", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    store = torch.distributed.HashStore()
    store.multi_set(["host/0", "host/1"], ["first", "second"])
    rank_info = infer_local_ranks(find_rank_info(), store, "second")
    assert (rank_info.rank, rank_info.local_rank, rank_info.local_size) == (2, 1, 2)


def test_the_ranks_of_mpirun_are_seen(monkeypatch):
    for name, value in {"RANK": 5, "SIZE": 8, "LOCAL_RANK": 1, "LOCAL_SIZE": 4}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    with pytest.raises(UserError, match="MASTER_ADDR"):
        find_rank_info()
    monkeypatch.setenv("MASTER_ADDR", "first")
    assert astuple(find_rank_info())[:5] == (5, 8, 1, 4, "first")
