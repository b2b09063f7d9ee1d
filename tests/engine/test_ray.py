"""`curate` and `prepare` on a real Ray cluster of two nodes, with an S3 server for the files."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ray_nodes
from curated import contents, remote_contents, write_dirty_corpus
from support import refused, spawn, succeed

pytestmark = pytest.mark.integration
pytest.importorskip("ray")

# On Ray, this notes the node that it runs on, and then follows the orders in the folder.
FILTER = """
import os, signal, time
from pathlib import Path

HERE = Path(__file__).parent

def keep(document):
    if "RAY_RAYLET_PID" in os.environ and document.fields["number"] % 100 == 50:
        (HERE / f"node-{os.environ['RAY_RAYLET_PID']}").touch()
        while len(list(HERE.glob("node-*"))) < 2 or (HERE / "wait").exists():
            time.sleep(0.05)
        if (HERE / "kill").exists() and document.fields["number"] == 950:
            (HERE / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    return document.fields["number"] % 7 != 3
"""
# Runs commands over one connection, since each new one starts new workers, which takes seconds.
DRIVER = """
import json, sys, ray
from pretrainer.cli.main import main

ray.shutdown = lambda: None
for args in json.loads(sys.argv[1]):
    assert main([*args, "--json"]) == 0
"""


@pytest.fixture
def cluster(s3, monkeypatch):
    """Yield the cluster's address and its process. The nodes have the S3 server's credentials."""
    with ray_nodes.running_cluster(monkeypatch) as started:
        yield started


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out), err


@pytest.fixture
def job(s3):
    """Return the arguments of a job, whose result from one local worker is in `local`."""
    write_dirty_corpus("crawl")
    s3.put("crawl", "bucket/crawl", recursive=True)
    Path("filters.py").write_text(FILTER)
    arguments = ["curate", "data.train=s3://bucket/crawl", "curate.filters=filters.py:keep"]
    arguments.append("curate.identify_language=false")  # each new worker would load its model
    succeed(*arguments, "out=local", "engine.workers=1")
    return arguments


def test_a_cluster_gives_the_bytes_of_one_worker_although_a_worker_is_killed(cluster, job, s3):
    address = f"engine.ray={cluster[0]}"
    Path("kill").touch()
    prepare = ["prepare", "data.train=s3://bucket/out", "tokenizer.vocab_size=300"]
    commands = [
        [*job, "out=s3://bucket/out", address],
        [*prepare, address, "--save", "s3://bucket/tokens"],
    ]
    driver = [sys.executable, "-c", DRIVER, json.dumps(commands)]
    done = subprocess.run(driver, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Ray: 2 nodes") == len(commands)
    assert all(map(json.loads, done.stdout.splitlines()))
    assert not Path("kill").exists() and len(list(Path().glob("node-*"))) == 2
    assert remote_contents(s3, "bucket/out") == contents("local")
    succeed(*prepare, "engine.workers=1", "--save", "tokens")
    assert remote_contents(s3, "bucket/tokens") == contents("tokens")


@pytest.mark.thorough
def test_a_job_outlives_a_whole_node(cluster, job):
    address, nodes = cluster
    Path("wait").touch()
    process = spawn(*job, "out=out", f"engine.ray={address}", "--json")
    while len(list(Path().glob("node-*"))) < 2 and process.poll() is None:
        time.sleep(0.05)
    print(file=nodes.stdin, flush=True)
    time.sleep(3)
    Path("wait").unlink()
    finish(process)
    assert contents("out") == contents("local")


def test_a_cluster_that_does_not_answer_is_reported_at_once(corpus):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        message = refused("curate", f"data.train={corpus}", "out=out", f"engine.ray={address}")
    assert f"no cluster answers at {address}" in message
